"""Settings that hold for only some modules, which they pick by name or by regular expression."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from quantserve.checkpoint import Checkpoint
from quantserve.errors import CheckpointError

Settings = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Rules:
    by_name: dict[str, Settings] = field(default_factory=dict)
    by_pattern: list[tuple[re.Pattern[str], Settings]] = field(default_factory=list)
    otherwise: Settings

    def settings_for(self, module: str) -> Settings:
        """A module's own name comes first, and then the first pattern that matches the start of it."""
        if module in self.by_name:
            return self.by_name[module]
        return next((settings for pattern, settings in self.by_pattern if pattern.match(module)), self.otherwise)


def once_a_checkpoint(read: Callable[[Checkpoint], Rules]) -> Callable[[Checkpoint], Rules]:
    """The settings may name each of 100,000 experts' matrices, so they cannot be read again for each."""
    known: WeakKeyDictionary[Checkpoint, Rules] = WeakKeyDictionary()

    def rules_of(checkpoint: Checkpoint) -> Rules:
        if checkpoint not in known:
            known[checkpoint] = read(checkpoint)
        return known[checkpoint]

    return rules_of


def compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        message = f"The quantization settings hold the invalid pattern {pattern!r} ({error}). Correct config.json."
        raise CheckpointError.of("invalid_config", message) from None
