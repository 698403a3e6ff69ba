"""The calls that a parser has read."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from quantserve.text.lark import GrammarError
from quantserve.text.reader import Reader, Step
from quantserve.text.schema.keywords import Schema
from quantserve.text.schema.shapes import Document
from quantserve.text.schema.validator import Validator

_NAME = re.compile(r"[\w.:/\\-]*")


@dataclass
class CallPiece:
    index: int
    name: str = ""  # in a call's first piece
    arguments: str = ""


@dataclass
class Call:
    name: str
    pieces: list[str] = field(default_factory=list)  # of its arguments' JSON

    def arguments(self) -> dict[str, Any] | None:
        """None unless they are whole."""
        try:
            value = json.loads("".join(self.pieces))
        except (ValueError, RecursionError):
            return None
        return value if isinstance(value, dict) else None

    def fits(self, parameters: Schema) -> bool:
        arguments = self.arguments()
        try:
            return arguments is not None and Validator(Document(parameters)).admits(arguments, parameters)
        except (RecursionError, GrammarError):
            return False


class Calls:
    def __init__(self, tools: Mapping[str, Schema], *, is_exact: bool) -> None:
        self.tools = tools
        self.is_exact = is_exact  # a grammar leaves no slips, so what looks like one is part of a value
        self.made: list[Call] = []
        self._news: list[CallPiece] = []

    def find_tool(self, written: str) -> str | None:
        """Models add OpenAI's namespace to a name, and Mixtral escapes underscores as Markdown does."""
        plain = written.strip().replace("\\_", "_")
        return next((name for name in (plain, plain.removeprefix("functions.")) if name in self.tools), None)

    def read_name(self, reader: Reader) -> Step[str | None]:
        """A tool's name, with or without quotes."""
        yield from reader.skip()
        quote = yield from reader.accept('"', "'")
        written = yield from reader.take(_NAME)
        if not (yield from reader.peek()):
            return None  # it may have gone on
        yield from reader.accept(quote)
        return self.find_tool(written)

    def begin_call(self, name: str) -> None:
        self._news.append(CallPiece(len(self.made), name))
        self.made.append(Call(name))

    def add_arguments(self, text: str) -> None:
        """Add a piece of the latest call's JSON."""
        if not text:
            return
        if not self._news:
            self._news.append(CallPiece(len(self.made) - 1))
        self._news[-1].arguments += text
        self.made[-1].pieces.append(text)

    def add(self, call: Call) -> None:
        self.begin_call(call.name)
        self.add_arguments("".join(call.pieces))

    def take_news(self) -> list[CallPiece]:
        news, self._news = self._news, []
        return news
