"""Reads a keyword from all the subschemas that hold for one value, and checks its form."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from quantserve.text.lark import GrammarError

Schema = Mapping[str, Any]
Parts = Sequence[Schema]  # subschemas that all hold

_FORMS: dict[type, str] = {str: "a string", list: "an array", dict: "an object"}
_BEYOND_ANY_ANSWER = 2**30


def invalid(keyword: str, value: Any, expected: str) -> GrammarError:
    return GrammarError(f"{keyword} must be {expected}, but is {json.dumps(value)[:80]}.")


def values(parts: Parts, keyword: str, form: type) -> list[Any]:
    found = [part[keyword] for part in parts if keyword in part]
    for value in found:
        if not isinstance(value, form):
            raise invalid(keyword, value, _FORMS[form])
    return found


def names(keyword: str, value: Any) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise invalid(keyword, value, "an array of strings")
    return value


def size_range(parts: Parts, noun: str) -> tuple[int, int | None]:
    """The bounds that minLength and maxLength set, if `noun` is Length. Likewise for Items and Properties."""
    least = max(_sizes(parts, f"min{noun}"), default=0)
    most = min(_sizes(parts, f"max{noun}"), default=_BEYOND_ANY_ANSWER)
    if least >= _BEYOND_ANY_ANSWER:
        raise GrammarError(f"min{noun} is more than any answer can hold. Lower it.")
    if most >= _BEYOND_ANY_ANSWER:
        return least, None
    return least, most


def has_size(value: Any, parts: Parts, noun: str) -> bool:
    least, most = size_range(parts, noun)
    return least <= len(value) and (most is None or len(value) <= most)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _sizes(parts: Parts, keyword: str) -> list[int]:
    found = [part[keyword] for part in parts if keyword in part]
    for value in found:
        if not is_number(value) or value < 0 or value % 1 != 0:
            raise invalid(keyword, value, "a whole number, 0 or more")
    return [int(value) for value in found]
