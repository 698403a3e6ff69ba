"""Tells calls from a JSON answer, where a request has both tools and a response_format.

The answer may quote a call in a string, or have a tool's name under "name". No grammar held that to the tool's schema.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from quantserve.text.lark import GrammarError, Rules
from quantserve.text.reader import Reader, Step
from quantserve.text.schema.shapes import Document
from quantserve.text.schema.validator import Validator
from quantserve.text.tools.format import Calls, Schema, ToolFormat, Tools


@dataclass
class BesideJson:
    """A format that reads only the calls that its grammar admits."""

    format: ToolFormat
    enforced: Tools  # as the grammar has them

    def __post_init__(self) -> None:
        self.opener = self.format.opener
        self.sign = self.format.sign

    def render(self, name: str, arguments: Mapping[str, Any]) -> str:
        return self.format.render(name, arguments)

    def grammar(self, rules: Rules, name: str, parameters: Schema) -> str:
        return self.format.grammar(rules, name, parameters)

    def read(self, reader: Reader, tools: Tools, calls: Calls) -> Step[bool]:
        start = reader.position
        if self.opener:
            is_call = yield from reader.accept("\n")  # the JSON answer is on one line
        else:
            is_call = yield from self._is_bare_call(reader)
        reader.position = start
        return is_call and (yield from self.format.read(reader, tools, calls))

    def _is_bare_call(self, reader: Reader) -> Step[bool]:
        start = reader.position
        if not (yield from reader.accept('{"name": "')):
            return False
        name = yield from reader.read_until('"')
        if name is None or name not in self.enforced:
            return False
        reader.position = start
        head = self.format.render(name, {}).removesuffix("}}")
        if not (yield from reader.accept(head)):
            return False
        reader.position -= len("{")
        pieces: list[str] = []
        yield from reader.json_object(pieces.append)
        if not (yield from reader.accept("}")):
            return False
        parameters = self.enforced[name]
        try:
            return Validator(Document(parameters)).admits(json.loads("".join(pieces)), parameters)
        except (ValueError, RecursionError, GrammarError):
            return False
