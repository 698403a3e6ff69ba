"""Calls written as `{"name": ..., "arguments": {...}}`: Hermes and Qwen in tags, and Llama 3 bare."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from quantserve.text.lark import Rules, literal
from quantserve.text.reader import Reader, Step
from quantserve.text.schema.json_rules import COMMA, JsonRules, json_key, spell
from quantserve.text.tools.format import Calls, Schema, Tools, argument_shapes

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
        values = JsonRules(rules, parameters)
        arguments = values.rule(argument_shapes(values.document))
        # In the same lexemes as a JSON answer, which may begin alike. The lexer would drop it for a longer one.
        named = [literal("{"), json_key("name"), literal(spell(name)), COMMA]
        call = [*named, json_key(self.key), arguments, literal("}")]
        if not self.opener:
            return rules.choice(call)
        return rules.choice([literal("\n"), *call, literal(f"\n{self.closer}")])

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
        members = _members("".join(pieces))
        name = json.loads(members.get("name", "null"))
        arguments = next((members[key] for key in _ARGUMENT_KEYS if key in members), "{}")
        if arguments.startswith('"'):  # JSON in a string, as the API itself sends it
            arguments = json.loads(arguments).encode(errors="backslashreplace").decode()  # a lone surrogate
        is_object = isinstance(json.loads(arguments), dict)
    except (ValueError, RecursionError):
        return False
    if not isinstance(name, str) or name not in tools or not is_object:
        return False
    calls.begin_call(name)
    calls.add_arguments(arguments)
    return True


def _members(text: str) -> dict[str, str]:
    """An object's values as they are written. Writing them anew would round numbers and drop repeated keys."""
    json.loads(text)  # from here on it is known to be valid
    decoder = json.JSONDecoder()
    members = {}
    position = _next_token(text, len("{"))
    while text[position] != "}":
        key, end = decoder.raw_decode(text, position)
        start = _next_token(text, end)
        _, end = decoder.raw_decode(text, start)
        members[key] = text[start:end]
        position = _next_token(text, end)
    return members


def _next_token(text: str, position: int) -> int:
    while text[position] in " \t\r\n:,":
        position += 1
    return position


HERMES = JsonCall(sign="<tool_call>", key="arguments", opener="<tool_call>", closer="</tool_call>")
LLAMA3_JSON = JsonCall(sign="<|start_header_id|>", key="parameters")
