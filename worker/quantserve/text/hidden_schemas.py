"""Templates that write a tool's parameters in a notation of their own pass over some of JSON Schema.

gpt-oss's shows a `$ref`, an `anyOf` and a list of objects as `any`, so the model would have to guess their fields.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

Json = dict[str, Any]

_NULL = {"type": "null"}
_UNIONS = ("anyOf", "oneOf", "allOf")


def _object(keyword: str) -> Json:
    """With several fields, since gpt-oss's template shows a list's object only if it is very short."""
    names = (_probe(keyword), "another", "a_third")
    return {"type": "object", "properties": {name: {"type": "string", "description": "A field"} for name in names}}


def _probe(keyword: str) -> str:
    return f"a_field_under_{keyword}"


def find_hidden_keywords(render: Callable[[Json], str]) -> frozenset[str]:
    """Those under which a field does not reach the prompt. `render` takes a tool's parameters."""
    samples = {
        "properties": _object("properties"),
        "$ref": {"$ref": "#/$defs/Target"},
        "items": {"type": "array", "items": _object("items")},
        "type": _object("type") | {"type": ["object", "null"]},
        **{keyword: {keyword: [_object(keyword)]} for keyword in _UNIONS},
    }
    properties = {f"p{place}": sample for place, sample in enumerate(samples.values())}
    rendered = render({"type": "object", "properties": properties, "$defs": {"Target": _object("$ref")}})
    if not rendered:
        return frozenset()
    return frozenset(keyword for keyword in samples if _probe(keyword) not in rendered)


def with_schema_shown(function: Json, hidden: frozenset[str]) -> Json:
    """If the template would hide a part of the parameters, the description gives them whole."""
    parameters = function.get("parameters")
    if not isinstance(parameters, dict):
        return function
    shown = parameters
    if "anyOf" in hidden and isinstance(properties := parameters.get("properties"), dict):
        shown = {**parameters, "properties": {name: _as_nullable(each) for name, each in properties.items()}}
    if not (_hides_itself(shown, hidden - {"properties"}) or _hides_within(shown, hidden)):
        return {**function, "parameters": shown}
    whole = json.dumps(parameters, ensure_ascii=False)
    description = f"{function.get('description', '')} The JSON schema of its arguments: {whole}".lstrip()
    return {**function, "description": description, "parameters": shown}


def _as_nullable(schema: Any) -> Any:
    """Pydantic writes an optional value as a union with null. These templates know OpenAPI's `nullable`."""
    options = schema.get("anyOf") if isinstance(schema, dict) else None
    if not (isinstance(options, list) and len(options) == 2 and _NULL in options):
        return schema
    value = options[1] if options[0] == _NULL else options[0]
    if not isinstance(value, dict):
        return schema
    # gpt-oss's template fails on an enum whose default is null.
    others = {key: each for key, each in schema.items() if key != "anyOf" and each is not None}
    return {**value, **others, "nullable": True}


def _hides_within(schema: Json, hidden: frozenset[str]) -> bool:
    properties = schema.get("properties")
    inner = [*(properties.values() if isinstance(properties, dict) else ()), schema.get("items")]
    return any(_hides_itself(each, hidden) or _hides_within(each, hidden) for each in inner if isinstance(each, dict))


def _hides_itself(schema: Json, hidden: frozenset[str]) -> bool:
    used = schema.keys() & {"properties", "$ref", *_UNIONS}
    items = schema.get("items")
    if isinstance(items, dict) and "properties" in items:
        used.add("items")
    if isinstance(schema.get("type"), list) and schema.keys() & {"properties", "items", "enum"}:
        used.add("type")
    return not hidden.isdisjoint(used)
