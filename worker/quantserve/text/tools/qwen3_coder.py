"""Calls written as `<function=NAME>` with a `<parameter=KEY>` for each argument: Qwen3-Coder and Qwen3.5."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from quantserve.text.lark import Rules, literal
from quantserve.text.reader import Reader, Step
from quantserve.text.tools.bare_rules import CLOSING_TAG, BareRules
from quantserve.text.tools.bare_values import BareValues
from quantserve.text.tools.format import Calls, Schema, Tools

_ESCAPE = re.compile(r"\\.")


class Qwen3Coder:
    opener = "<tool_call>"
    sign = "<parameter="

    def render(self, name: str, arguments: Mapping[str, Any]) -> str:
        parameters = (f"<parameter={key}>\n{_spell(value)}\n{CLOSING_TAG}\n" for key, value in arguments.items())
        return f"<tool_call>\n<function={name}>\n{''.join(parameters)}</function>\n</tool_call>"

    def grammar(self, rules: Rules, name: str, parameters: Schema) -> str:
        arguments = BareRules(rules, parameters).arguments()
        return rules.choice([literal(f"\n<function={name}>\n"), arguments, literal("</function>\n</tool_call>")])

    def read(self, reader: Reader, tools: Tools, calls: Calls) -> Step[bool]:
        name = (yield from reader.read_until(">")) if (yield from reader.accept_words("<function=")) else None
        if name is None or name not in tools:
            return False
        calls.begin_call(name)
        arguments = _Arguments(BareValues(tools[name]), calls)
        while (yield from reader.accept_words("<parameter=")):
            key = yield from reader.read_until(">")
            if key is None or not (yield from arguments.read(reader, key)):
                return True  # cut short: the arguments stay unfinished, so that nobody takes them for whole
        is_closed = yield from reader.accept_words("</function>")
        if (yield from reader.accept_words("</tool_call>")) or is_closed:
            arguments.close()
        return True


class _Arguments:
    """Passes a call's arguments on as JSON, each as soon as its type is sure."""

    def __init__(self, values: BareValues, calls: Calls) -> None:
        self._values = values
        self._calls = calls
        self._texts: list[tuple[str, str]] = []
        self._held: list[int] = []  # which of them wait for the end of the call
        self._separator = ""
        calls.add_arguments("{")

    def read(self, reader: Reader, key: str) -> Step[bool]:
        kinds = self._values.kinds(key)
        is_held = self._values.depends_on_others(key)
        if not is_held:
            self._add_key(key)
        yield from reader.accept("\n")
        if kinds == {"string"}:
            text = yield from self._stream_string(reader)
        else:
            text = yield from _read_text(reader, may_nest=not kinds.isdisjoint({"array", "object"}))
        if text is None:
            return False
        if is_held:
            self._held.append(len(self._texts))
        elif kinds != {"string"}:
            self._calls.add_arguments(self._values.as_json(key, text))
        self._texts.append((key, text))
        return True

    def close(self) -> None:
        if self._held:
            spelled = self._values.all_as_json(self._texts)
            for index in self._held:
                self._add_key(self._texts[index][0])
                self._calls.add_arguments(spelled[index])
        self._calls.add_arguments("}")

    def _add_key(self, key: str) -> None:
        self._calls.add_arguments(f"{self._separator}{json.dumps(key, ensure_ascii=False)}: ")
        self._separator = ", "

    def _stream_string(self, reader: Reader) -> Step[str | None]:
        pieces: list[str] = []

        def add(piece: str) -> None:
            # The last line break belongs to the closing tag, so each waits until more follows it.
            waiting = "\n" if pieces and pieces[-1].endswith("\n") else ""
            pieces.append(piece)
            self._calls.add_arguments(json.dumps(waiting + piece.removesuffix("\n"), ensure_ascii=False)[1:-1])

        self._calls.add_arguments('"')
        if not (yield from reader.until(CLOSING_TAG, add)):
            return None
        self._calls.add_arguments('"')
        return "".join(pieces).removesuffix("\n")


def _read_text(reader: Reader, *, may_nest: bool) -> Step[str | None]:
    """Up to the closing tag. One in a string of an array or an object is text, unless it opens a line."""
    is_json = may_nest and (yield from reader.peek()) in ("[", "{")
    pieces = []
    quotes = 0
    while (piece := (yield from reader.read_until(CLOSING_TAG))) is not None:
        pieces.append(piece)
        quotes += _ESCAPE.sub("", piece).count('"')
        if not is_json or quotes % 2 == 0 or piece.endswith("\n"):
            return CLOSING_TAG.join(pieces).removesuffix("\n")
    return None


def _spell(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
