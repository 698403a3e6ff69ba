"""Tools as Kimi's tokenizer code hands them to its template: with sorted keys, and from K2.5 on as TypeScript."""

from __future__ import annotations

import json
from typing import Any

from quantserve.text.marks import Marks

Json = dict[str, Any]

SIGN = "tool_declare"  # the role under which Kimi's templates show tools

_INDENT = "  "
_ROOT = "parameters"  # the name of the whole schema, where it refers to itself
_SHOWN_LIMITS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}
_TYPES = {
    "string": "string",
    "number": "number",
    "integer": "number",
    "boolean": "boolean",
    "null": "null",
    "object": "{}",
    "array": "Array<any>",
}


def tool_variables(tools: list[Json], marks: Marks) -> Json:
    """`tools` are escaped. Where a schema has no TypeScript form, as with `oneOf`, the template shows all as JSON."""
    in_order = json.dumps(tools, sort_keys=True, ensure_ascii=False)
    variables = {"tools": json.loads(in_order)}
    try:
        declarations = [_Declaration(tool["function"]).write() for tool in json.loads(marks.unescape(in_order))]
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        return variables
    text = "\n".join(["# Tools", "", "## functions", "namespace functions {", *declarations, "}", ""])
    # It is escaped whole, since a name could make a mark with the brackets around it: Array<think>.
    return variables | {"tools_ts_str": marks.escape(text)}


class _Declaration:
    def __init__(self, function: Json) -> None:
        self._function = function
        self._parameters = function.get("parameters") or {}
        self._definitions = self._parameters.get("$defs") or {}
        self._names = {f"#/$defs/{name}": name for name in self._definitions} | {"#": _ROOT}
        self._is_recursive = False

    def write(self) -> str:
        lines = []
        argument = self._object(self._parameters, "")
        if self._is_recursive:
            members = self._object(self._parameters | {"additionalProperties": None}, "", required_first=False)
            lines.append(f"interface {_ROOT} {members}")
            argument = _ROOT
        for name, schema in self._definitions.items():
            lines.append(f"{_description(schema, '')}interface {name} {self._type(schema, '')}")
        lines.append(f"{_description(self._function, '')}type {self._function['name']} = (_: {argument}) => any;")
        return "\n".join(lines)

    def _type(self, schema: Json | bool, indent: str) -> str:
        if isinstance(schema, bool):
            return "any" if schema else "null"
        if schema == {}:
            return "any"
        if "$ref" in schema:
            self._is_recursive |= schema["$ref"] == "#"
            return self._names[schema["$ref"]]
        if "anyOf" in schema:
            return " | ".join(self._type(option, indent) for option in schema["anyOf"])
        if "enum" in schema:
            return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in schema["enum"])
        kind = schema["type"]
        if isinstance(kind, list):
            return " | ".join(_TYPES[each] for each in kind)
        if kind == "object":
            return self._object(schema, indent)
        if kind == "array":
            return self._array(schema.get("items") or {}, indent)
        return _TYPES[kind]

    def _array(self, items: Json | bool, indent: str) -> str:
        inner = indent + _INDENT
        if comments := _comments(items, inner):
            return f"Array<\n{comments}{inner}{self._type(items, inner)}\n{indent}>"
        return f"Array<{self._type(items, indent)}>"

    def _object(self, schema: Json, indent: str, *, required_first: bool = True) -> str:
        inner = indent + _INDENT
        properties = schema.get("properties", {})
        required = set(schema.get("required", ()))
        names = sorted(properties)
        if required_first:
            names.sort(key=lambda name: name not in required)
        members = []
        for name in names:
            value = properties[name]
            label = name if name in required else f"{name}?"
            comments = _comments(value, inner) + _default(value, inner)
            members.append(f"{comments}{inner}{label}: {self._type(value, inner)}")
        others = schema.get("additionalProperties")
        if others is False:
            members.append(f"{inner}[k: string]: never")
        elif others is not None:
            members.append(f"{inner}[k: string]: {self._type(others, inner)}")
        if not members:
            return "{}"
        return "{\n" + ",\n".join(members) + f"\n{indent}}}"


def _comments(schema: Json | bool, indent: str) -> str:
    if isinstance(schema, bool):
        return ""
    comments = _description(schema, indent)
    if not schema.keys() & {"$ref", "anyOf", "enum"}:
        keys = _SHOWN_LIMITS.get(str(schema.get("type")), ())
        if limits := ", ".join(f"{key}: {schema[key]}" for key in keys if key in schema):
            comments += f"{indent}// {limits}\n"
    return comments


def _description(schema: Json, indent: str) -> str:
    if not schema.get("description"):
        return ""
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in schema["description"].split("\n"))


def _default(schema: Json | bool, indent: str) -> str:
    value = None if isinstance(schema, bool) else schema.get("default")
    if value is None:
        return ""
    shown = value if isinstance(value, bool) else json.dumps(value, ensure_ascii=False)  # `True`, as in Kimi's prompts
    return f"{indent}// Default: {shown}\n"
