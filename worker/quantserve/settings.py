"""Dataclasses whose fields are settings: declared once, checked the same way from Python and from flags."""

from __future__ import annotations

import difflib
import functools
import json
import math
import re
import types
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from quantserve.errors import OptionError

Settings = TypeVar("Settings")

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)
_COUNT = re.compile(r"(\d+(?:\.\d+)?)([kmg]?)", re.IGNORECASE)
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_MOST_LISTED = 40
_KINDS = {int: "a whole number", float: "a number", str: "text", bool: "True or False"}


@dataclass(frozen=True)
class Rules:
    help: str
    choices: tuple[str, ...] = ()
    synonyms: Mapping[str, str] = field(default_factory=dict)
    minimum: float | None = None
    maximum: float | None = None
    parse: Callable[[Any], Any] | None = None  # takes text or a Python value; may raise ValueError
    short: str | None = None


def option(default: Any, help: str, **rules: Any) -> Any:
    return field(default=default, metadata={"rules": Rules(help, **rules)})


_hints_of: Callable[[type], dict[str, Any]] = functools.cache(get_type_hints)


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def build(kind: type[Settings], values: Mapping[str, Any], spell: Callable[[str], str] = flag_name) -> Settings:
    """An instance of a settings class from checked values. None stands for the default."""
    known = {each.name: each for each in fields(kind)}  # type: ignore[arg-type]
    hints = _hints_of(kind)
    checked = {}
    for name, value in values.items():
        if name not in known:
            raise unknown_option(name, list(known), spell)
        if value is None:
            continue
        rules = known[name].metadata.get("rules", Rules(""))
        try:
            checked[name] = _check(value, hints[name], rules)
        except (TypeError, ValueError) as error:
            raise OptionError(f"{spell(name)} {error}, not {value!r:.200}.") from None
    return kind(**checked)


def unknown_option(name: str, known: list[str], spell: Callable[[str], str]) -> OptionError:
    if close := difflib.get_close_matches(name, known, 1):
        remedy = f"Did you mean {spell(close[0])}?"
    elif len(known) > _MOST_LISTED:
        remedy = "`quantserve serve --help` lists them."
    else:
        remedy = f"Choose from {', '.join(map(spell, known))}."
    return OptionError(f"There is no option {spell(name)}. {remedy}")


def parse_size(value: int | str) -> int:
    """Bytes, from a number or from text such as 4Gi or 500M."""
    if not (match := _SIZE.fullmatch(str(value).strip())):
        raise ValueError("must be a size such as 4Gi, 500M or a number of bytes")
    number, prefix, binary = match.groups(default="")
    base = 1024 if binary else 1000
    return int(float(number) * base ** _POWERS[prefix.lower()])


def parse_count(value: int | str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    match = _COUNT.fullmatch(str(value).strip())
    if not match or ("." in match[1] and not match[2]):
        raise ValueError("must be a whole number, such as 8 or 32k")
    number, prefix = match.groups()
    base = 1024 if prefix.isupper() else 1000
    return round(float(number) * base ** _POWERS[prefix.lower()])


def parse_object(value: Any) -> dict[str, Any]:
    """A new dict, from a mapping or from JSON text."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"must be a JSON object ({error})") from None
    if not isinstance(parsed, Mapping):
        raise ValueError("must be a JSON object")
    return dict(parsed)


def _check(value: Any, hint: Any, rules: Rules) -> Any:
    if isinstance(hint, types.UnionType):
        hint = get_args(hint)[0]
    if rules.parse is not None:
        value = rules.parse(value)
        if value is None:
            return None
    elif get_origin(hint) is tuple:
        item = get_args(hint)[0]
        items = value if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
        return tuple(_check(each, item, rules) for each in items)
    elif hint in _KINDS and type(value) is not hint and (hint, type(value)) != (float, int):
        raise ValueError(f"must be {_KINDS[hint]}")
    if rules.choices:
        value = rules.synonyms.get(value.lower(), value.lower())
        if value not in rules.choices:
            raise ValueError(f"must be one of {', '.join(rules.choices)}")
    if isinstance(value, float) and math.isnan(value):
        raise ValueError("must be a number")
    if rules.minimum is not None and value < rules.minimum:
        raise ValueError(f"must be at least {rules.minimum}")
    if rules.maximum is not None and value > rules.maximum:
        raise ValueError(f"must be at most {rules.maximum}")
    return value
