"""Calls written as `{"name": ..., "arguments": {...}}`: Hermes and Qwen in tags, and Llama 3 bare."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from quantserve.text.lark import Rules, literal
from quantserve.text.reader import Reader, Step
from quantserve.text.tools.format import Calls, Schema, Tools

_ARGUMENT_KEYS = ("arguments", "parameters")  # models mix them up


@dataclass
class JsonCall:
    sign: str
    key: str
    opener: str = ""
    closer: str = ""

    def render(self, name: str, arguments: Mapping[str, Any]) -> str:
        call = json.dumps({"name": name, self.key: arguments}, ensure_ascii=False)
        return f"{self.opener}\n{call}\n{self.closer}".strip()

    def grammar(self, rules: Rules, name: str, parameters: Schema) -> str:
        gap = "\n" if self.opener else ""
        head = f'{gap}{{"name": "{name}", "{self.key}": '
        return f"{literal(head)} {rules.json(parameters)} {literal('}' + gap + self.closer)}"

    def read(self, reader: Reader, tools: Tools, calls: Calls) -> Step[bool]:
        yield from reader.skip()
        start = reader.position
        if not (yield from _read_name_first(reader, tools, calls)):
            reader.position = start
            if not (yield from _read_any_order(reader, tools, calls)):
                return False
        yield from reader.accept_words(self.closer)
        return True


def _read_name_first(reader: Reader, tools: Tools, calls: Calls) -> Step[bool]:
    """The usual order, in which the arguments can be passed on as they come."""
    if not (yield from reader.accept_words("{", '"name"', ":", '"')):
        return False
    name = yield from reader.read_until('"')
    if name is None or name not in tools:
        return False
    for key in _ARGUMENT_KEYS:
        if (yield from reader.accept_words(",", f'"{key}"', ":", "{")):
            reader.position -= 1
            calls.begin_call(name)
            yield from reader.json_object(calls.add_arguments)
            yield from reader.accept_words("}")
            return True
    return False


def _read_any_order(reader: Reader, tools: Tools, calls: Calls) -> Step[bool]:
    if (yield from reader.peek()) != "{":
        return False
    pieces: list[str] = []
    yield from reader.json_object(pieces.append)
    try:
        call = json.loads("".join(pieces))
        arguments: Any = next((call[key] for key in _ARGUMENT_KEYS if key in call), {})
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return False
    if not isinstance(call.get("name"), str) or call["name"] not in tools or not isinstance(arguments, dict):
        return False
    calls.begin_call(call["name"])
    calls.add_arguments(json.dumps(arguments))
    return True


HERMES = JsonCall(sign="<tool_call>", key="arguments", opener="<tool_call>", closer="</tool_call>")
LLAMA3_JSON = JsonCall(sign="<|start_header_id|>", key="parameters")
