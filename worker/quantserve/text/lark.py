"""Pieces of the grammars that llguidance reads."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator, Mapping
from typing import Any

ANY_TEXT = "/(?s:.*)/"
# One spelling of white space: given the choice, a model can fill its whole answer with it.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_COMBINING = {"allOf", "oneOf", "not", "if", "minProperties", "dependentRequired", "dependentSchemas"}
_IDLE: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    "format": ("binary", "password", "path"),
}


class Rules:
    """Collects a grammar's rules, and names them."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def add(self, body: str, attribute: str = "") -> str:
        name = f"rule_{len(self._lines)}"
        self._lines.append(f"{name}{attribute}: {body}")
        return name

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.add("%json " + json.dumps({**_closed(_without_idle_keywords(schema)), "x-guidance": _JSON_STYLE}))

    def through(self, marker: str, text: str = ANY_TEXT) -> str:
        """Text up to and including the first `marker`."""
        return self.add(f"{text} {literal(marker)}", "[lazy]")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])


def _without_idle_keywords(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """Libraries such as zod and pydantic write some that forbid nothing, and that llguidance refuses all the same."""
    kept = copy.deepcopy(dict(schema))
    for node in list(_subschemas(kept)):
        for keyword in [keyword for keyword, values in _IDLE.items() if node.get(keyword) in values]:
            del node[keyword]
    return kept


def _closed(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """Forbid unlisted properties where a schema is silent on them. Models invent some, and nobody means to get any."""
    closed = copy.deepcopy(dict(schema))
    for node in list(_subschemas(closed)):
        listed, required = node.get("properties"), node.get("required", [])
        if node.keys() & _COMBINING or (node.keys() & {"$ref", "anyOf"} and (listed or required)):
            return schema  # one part may need a property that another would then forbid
        if listed and isinstance(listed, dict) and isinstance(required, list):
            node.setdefault("additionalProperties", any(str(name) not in listed for name in required))
    return closed


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for each in schema:
            yield from _subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in ("properties", "patternProperties", "$defs", "definitions") and isinstance(value, dict):
                yield from _subschemas(list(value.values()))
            elif key in ("items", "prefixItems", "allOf", "anyOf", "oneOf", "additionalProperties"):
                yield from _subschemas(value)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(options: list[str]) -> str:
    return f"({' | '.join(options)})"
