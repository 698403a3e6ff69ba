"""The arguments of a call in a history. Templates need an object, but clients send back whatever a model wrote."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_BRACKET = re.compile(r"[][{}]")
_UNFINISHED_ESCAPE = re.compile(r"\\(u[dD][89abAB]\w\w\\?)?(u\w{0,3})?\Z")
_LONGEST_ESCAPE = len(r"\ud83e\udd8a")
_UNFINISHED_WORD = "truefalsnE.+-"


def read_arguments(text: str) -> dict[str, Any]:
    """Those that were cut short are closed. Any other text that is no object is shown whole, as one argument."""
    for candidate in _readings(text):
        value = _parse(candidate)
        if isinstance(value, str):  # encoded twice
            value = _parse(value)
        if isinstance(value, dict):
            return value
    return {} if text.strip() in ("", "null", "[]", '""') else {"arguments": text}


def _readings(text: str) -> Iterator[str]:
    yield text
    closers = []
    for bracket in _BRACKET.findall(_STRING.sub("", text)):
        if bracket in "[{":
            closers.append("]" if bracket == "[" else "}")
        elif closers:
            closers.pop()
    ending = "".join(reversed(closers))
    escape = _UNFINISHED_ESCAPE.search(text, max(len(text) - _LONGEST_ESCAPE, 0))
    before_escape = text[: escape.start()] if escape else text
    before_comma = text.rstrip(", \t\r\n")
    before_word = text.rstrip(_UNFINISHED_WORD)
    for start in (text + '"', before_escape + '"', before_comma, before_word):
        for missing in ("", "null", ": null"):
            yield start + missing + ending


def _parse(text: str) -> Any:
    try:
        value = json.loads(text, strict=False)
        json.dumps(value, ensure_ascii=False).encode()  # half a surrogate pair parses, but is not text
    except (ValueError, RecursionError):
        return None
    return value
