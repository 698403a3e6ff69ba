"""Pieces of the grammars that llguidance reads."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

ANY_TEXT = "/(?s:.*)/"
# One spelling of white space: given the choice, a model can fill its whole answer with it.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Rules:
    """Collects a grammar's rules, and names them."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def add(self, body: str, attribute: str = "") -> str:
        name = f"rule_{len(self._lines)}"
        self._lines.append(f"{name}{attribute}: {body}")
        return name

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.add("%json " + json.dumps({**schema, "x-guidance": _JSON_STYLE}))

    def through(self, marker: str, text: str = ANY_TEXT) -> str:
        """Text up to and including the first `marker`."""
        return self.add(f"{text} {literal(marker)}", "[lazy]")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(options: list[str]) -> str:
    return f"({' | '.join(options)})"
