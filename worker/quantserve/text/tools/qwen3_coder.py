"""Calls written as `<function=NAME>` with a `<parameter=KEY>` for each argument: Qwen3-Coder and Qwen3.5.

Strings stand bare, so only a tool's schema tells the string "1" from the number.
"""

from __future__ import annotations

import ast
import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

from quantserve.errors import InvalidRequest
from quantserve.text.lark import Rules, either, literal
from quantserve.text.reader import Reader, Step
from quantserve.text.tools.format import Calls, Schema, Tools

_END = "\n</parameter>"
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_MOST_ALTERNATIVES = 256
_IN_GRAMMAR = {"/": r"\/", "\n": r"\n", r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}  # a schema's classes are ASCII


class Qwen3Coder:
    opener = "<tool_call>"
    sign = "<parameter="

    def render(self, name: str, arguments: Mapping[str, Any]) -> str:
        parameters = "".join(f"<parameter={key}>\n{_spell(value)}{_END}\n" for key, value in arguments.items())
        return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"

    def grammar(self, rules: Rules, name: str, parameters: Schema) -> str:
        parts = [literal(f"\n<function={name}>\n")]
        required = parameters.get("required") or []
        is_plain = isinstance(required, list) and all(isinstance(key, str) for key in required)
        if not is_plain or parameters.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
            raise InvalidRequest(f"The parameters of {name} must be plain properties and a required list.", "tools")
        for key, schema in (dict.fromkeys(required, True) | _properties(parameters)).items():
            values = [_value_grammar(rules, each, parameters) for each in _alternatives(schema, parameters)]
            parameter = " ".join([literal(f"<parameter={key}>\n"), either(values), literal("\n")])
            parts.append(parameter if key in required else f"({parameter})?")
        if len(parts) == 1 and parameters.get("additionalProperties") is True:
            parts.append(f'("<parameter=" /[^<>\\n]+/ ">\\n" {_value_grammar(rules, {}, parameters)} "\\n")*')
        return " ".join([*parts, literal("</function>\n</tool_call>")])

    def read(self, reader: Reader, tools: Tools, calls: Calls) -> Step[bool]:
        name = (yield from reader.read_until(">")) if (yield from reader.accept_words("<function=")) else None
        if name is None or name not in tools:
            return False
        calls.begin_call(name)
        calls.add_arguments("{")
        separator = ""
        while (yield from reader.accept_words("<parameter=")) and (key := (yield from reader.read_until(">"))):
            calls.add_arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            separator = ", "
            alternatives = _alternatives(_properties(tools[name]).get(key), tools[name])
            yield from reader.accept("\n")
            if not (yield from _read_value(reader, {_type_of(each) for each in alternatives}, calls)):
                return True  # cut short: the arguments stay unfinished, so that nobody takes them for whole
        is_closed = yield from reader.accept_words("</function>")
        if (yield from reader.accept_words("</tool_call>")) or is_closed:
            calls.add_arguments("}")
        return True


def _read_value(reader: Reader, types: set[str | None], calls: Calls) -> Step[bool]:
    if types != {"string"}:
        text = yield from reader.read_until(_END.strip())
        if text is not None:
            calls.add_arguments(_as_json(text.removesuffix("\n"), types))
        return text is not None
    held = ""

    def add(piece: str) -> None:
        nonlocal held
        text = held + piece
        held = "\n" if text.endswith("\n") else ""  # the last newline belongs to the closing tag
        calls.add_arguments(json.dumps(text.removesuffix("\n"), ensure_ascii=False)[1:-1])

    calls.add_arguments('"')
    if closed := (yield from reader.until(_END.strip(), add)):
        calls.add_arguments('"')
    return closed


def _as_json(text: str, types: set[str | None]) -> str:
    for parse in (json.loads, ast.literal_eval):  # some of the templates print values as Python does
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(text.strip())
            kind = _TYPES.get(type(value), "null")
            fits = "string" not in types or kind in types or (kind == "integer" and "number" in types)
            if fits and kind != "string":
                return json.dumps(value, allow_nan=False)
    return json.dumps(text, ensure_ascii=False)


def _spell(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _properties(parameters: Schema) -> dict[str, Any]:
    properties = parameters.get("properties")
    return properties if isinstance(properties, dict) else {}


def _type_of(schema: Schema) -> str | None:
    if "const" in schema:
        return _TYPES.get(type(schema["const"]), "null")
    return schema["type"] if isinstance(schema.get("type"), str) else None


def _alternatives(schema: Any, root: Schema) -> list[Schema]:
    """A parameter's schema as a choice among constants and schemas of one type each."""
    found: list[Schema] = []
    pending = [schema]
    for _ in range(_MOST_ALTERNATIVES):  # references can form a loop
        if not pending:
            return found
        schema = pending.pop(0)
        if not isinstance(schema, dict):
            found.append({})
        elif isinstance(schema.get("$ref"), str):
            pending.append(_follow(schema["$ref"], root))
        elif isinstance(parts := schema.get("allOf"), list) and len(parts) == 1:
            pending += parts
        elif isinstance(schema.get("enum"), list):
            found += [{"const": value} for value in schema["enum"]]
        elif isinstance(choices := schema.get("anyOf") or schema.get("oneOf"), list):
            pending += choices
        elif isinstance(schema.get("type"), list):
            pending += [{**schema, "type": kind} for kind in schema["type"]]
        elif "type" not in schema and schema.keys() & {"properties", "items"}:
            found.append({**schema, "type": "object" if "properties" in schema else "array"})
        else:
            found.append(schema)
    return found or [{}]


def _follow(reference: str, root: Schema) -> Any:
    target: Any = root
    for key in reference.split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _value_grammar(rules: Rules, schema: Schema, root: Schema) -> str:
    if "const" in schema:
        return literal(_spell(schema["const"]) + _END)
    if _type_of(schema) not in ("string", None):
        definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
        return f"{rules.json({**schema, **definitions})} {literal(_END)}"
    if "allOf" in schema:
        raise InvalidRequest("A tool has a parameter with an allOf of several schemas. Merge them.", "tools")
    shortest, longest, pattern = schema.get("minLength", 0), schema.get("maxLength", ""), schema.get("pattern", "")
    if not f"{shortest}{longest}".isdigit() or not isinstance(pattern, str):
        raise InvalidRequest("A tool has a string with an invalid minLength, maxLength or pattern.", "tools")
    text = [f"/(?s:.{{{shortest},{longest}}})/", r"~/(?s:.*)<\/parameter>(?s:.*)/"]
    if pattern:
        body = re.sub(r"\\.|[/\n]", lambda piece: _IN_GRAMMAR.get(piece[0], piece[0]), pattern)
        before, after = ("" if anchored else "(?s:.*)" for anchored in (body.startswith("^"), body.endswith("$")))
        text.append(f"/{before}({body.removeprefix('^').removesuffix('$')}){after}/")
    return rules.through(_END, f"({' & '.join(text)})")
