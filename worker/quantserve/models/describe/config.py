"""Typed reading of config.json, which notes every bad value instead of stopping at the first."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from quantserve.errors import Problem

_LARGEST_SIZE = 1 << 26


@dataclass(frozen=True)
class Config:
    """A bad value reads as a harmless one, so nothing built from a config with `problems` may be used."""

    values: Mapping[str, Any]
    source: str = "config.json"
    path: str = ""
    problems: list[Problem] = field(default_factory=list)

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def with_defaults(self, **defaults: Any) -> Config:
        """For keys that are absent or null."""
        unset = {key: value for key, value in defaults.items() if not self.has(key)}
        return replace(self, values={**self.values, **unset})

    def if_absent(self, **defaults: Any) -> Config:
        """Defaults for keys whose null means something, such as "no sliding window"."""
        return replace(self, values={**defaults, **self.values})

    def without(self, *keys: str) -> Config:
        return replace(self, values={name: value for name, value in self.values.items() if name not in keys})

    def with_values(self, **values: Any) -> Config:
        """In place of any that it has."""
        return replace(self, values={**self.values, **values})

    def section(self, key: str) -> Config:
        values = self._get(key, {}, lambda value: isinstance(value, dict), "an object", {})
        return replace(self, values=values, path=f"{self.path}{key}.")

    def size(self, key: str, default: int | None = None, *, least: int = 1, most: int = _LARGEST_SIZE) -> int:
        def valid(value: Any) -> bool:
            return type(value) in (int, float) and least <= value <= most and value == int(value)

        return int(self._get(key, default, valid, f"a whole number from {least} to {most}", 1))

    def number(self, key: str, default: float | None = None, *, above: float = 1e-30, most: float = 1e15) -> float:
        def valid(value: Any) -> bool:
            return type(value) in (int, float) and above < value <= most

        return float(self._get(key, default, valid, f"a number above {above:g} and at most {most:g}", most))

    def flag(self, key: str, default: bool = False) -> bool:
        return self._get(key, default, lambda value: isinstance(value, bool), "true or false", default)

    def items(self, key: str, kind: type | tuple[type, ...], default: list[Any] | None = None) -> list[Any]:
        def valid(value: Any) -> bool:
            return isinstance(value, list | tuple) and all(isinstance(item, kind) for item in value)

        return list(self._get(key, default, valid, "a list of names" if kind is str else "a list of numbers", []))

    def choice(self, key: str, supported: tuple[str, ...], code: str) -> str:
        """One of `supported`, whose first is the default."""
        value = self.values[key] if self.has(key) else supported[0]
        if isinstance(value, str) and value.lower() in supported:
            return value.lower()
        self.refuse(key, f"quantserve computes only {', '.join(supported)}. Choose another model", code)
        return supported[0]

    def refuse(self, key: str, why: str, code: str = "invalid_config") -> None:
        found = json.dumps(self.values[key])[:80] if key in self.values else "missing"
        problem = Problem(code, f"{self.source}: {self.path}{key} is {found}, but {why}.")
        if problem not in self.problems:
            self.problems.append(problem)

    def require(self, holds: bool, key: str, what: str) -> None:
        """A rule over several values. It says nothing once one of them may be a stand-in."""
        if not holds and not self.problems:
            self._refuse_value(key, what)

    def _get(self, key: str, default: Any, valid: Callable[[Any], bool], what: str, stand_in: Any) -> Any:
        value = self.values[key] if self.has(key) else default
        if valid(value):
            return value
        self._refuse_value(key, what)
        return stand_in

    def _refuse_value(self, key: str, what: str) -> None:
        self.refuse(key, f"it must be {what}. Restore the file from the model's source")
