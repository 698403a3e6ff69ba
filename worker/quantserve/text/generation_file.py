"""Typed reading of generation_config.json, which notes every bad value instead of stopping at the first."""

from __future__ import annotations

import json
import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quantserve.errors import Problem
from quantserve.sampling import Parameter
from quantserve.text.files import read_settings

_NAME = "generation_config.json"
_LARGEST_ID = 2**31 - 1


@dataclass(frozen=True)
class GenerationFile:
    """People edit this file by hand, so "7" and 7.0 are read as 7."""

    name: str
    values: Mapping[str, Any]
    problems: list[Problem]

    @classmethod
    def of_model_config(cls, config: Mapping[str, Any], problems: list[Problem]) -> GenerationFile:
        """Older checkpoints keep these settings in config.json, at its top or under `text_config`."""
        text = config.get("text_config")
        values = dict(text) if isinstance(text, dict) else {}
        values |= {key: value for key, value in config.items() if value is not None}
        return cls("config.json", values, problems)

    def without(self, keys: Container[str]) -> GenerationFile:
        return replace(self, values={key: value for key, value in self.values.items() if key not in keys})

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def asks_for(self, key: str, neutral: float | None) -> bool:
        """Whether a key is set to anything but the value at which it does nothing."""
        value = self.values.get(key)
        if value is None or value == [] or value == neutral:
            return False
        return _as_number(value) != neutral

    def flag(self, key: str, default: bool) -> bool:
        if not self.has(key):
            return default
        word = str(self.values[key]).lower()
        if word not in ("true", "false", "1", "0"):
            self._refuse_value(key, "true or false")
        return word in ("true", "1")

    def number(self, key: str, parameter: Parameter) -> float:
        number = _as_number(self.values[key])
        if parameter.saturates and math.isfinite(number):
            number = float(min(number, parameter.most))
        is_of_kind = parameter.kind is float or number.is_integer()
        if is_of_kind and parameter.least <= number <= parameter.most:
            return parameter.canonical(parameter.kind(number))
        if parameter.kind is int:
            self._refuse_value(key, f"a whole number, {parameter.least} or more")
        else:
            self._refuse_value(key, f"a number from {parameter.least:g} to {parameter.most:g}")
        return parameter.least

    def token_ids(self, key: str) -> frozenset[int]:
        value = self.values.get(key)
        items = value if isinstance(value, list) else [value]
        numbers = [_as_number(item) for item in items if item is not None]
        if all(number.is_integer() and number <= _LARGEST_ID for number in numbers):
            return frozenset(int(number) for number in numbers if number >= 0)  # -1 stands for none
        self._refuse_value(key, "a token id or a list of them")
        return frozenset()

    def refuse_unapplied(self, key: str) -> None:
        why = (
            "quantserve does not apply it, so answers would differ from the model's own. "
            "Remove the key, or pass --generation-config vllm to serve without the model's sampling defaults"
        )
        self.refuse(key, why, "unsupported_generation_config")

    def _refuse_value(self, key: str, what: str) -> None:
        self.refuse(key, f"it must be {what}. Correct it", "invalid_config")

    def refuse(self, key: str, why: str, code: str) -> None:
        problem = Problem(code, f"{self.name}: {key} is {json.dumps(self.values[key])[:80]}, but {why}.")
        if problem not in self.problems:
            self.problems.append(problem)


def read_generation_file(folder: Path) -> GenerationFile:
    """As in transformers, config.json stands in only if the file is absent."""
    if (folder / _NAME).is_file():
        return GenerationFile(_NAME, read_settings(folder / _NAME), [])
    return GenerationFile.of_model_config(read_settings(folder / "config.json"), [])


def _as_number(value: Any) -> float:
    """NaN for what is no number."""
    if isinstance(value, bool):
        return math.nan
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
