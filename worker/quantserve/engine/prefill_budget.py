"""What a step has left for prompts once its decode rows are in."""

from __future__ import annotations

import math

from quantserve.engine.cache.manager import CacheManager
from quantserve.engine.sequence import Sequence

_FIRST_SHARE = 0.25  # of the tokens, kept for the first in order while shorter prompts pass it


class PrefillBudget:
    """Adds prefills to `rows`. A share of the tokens and one place are kept until `first` has its turn."""

    def __init__(
        self, rows: dict[Sequence, int], cache: CacheManager, *, first: Sequence | None, tokens: int, places: int
    ) -> None:
        self.rows = rows
        self._cache = cache
        self._first = first
        self._tokens = tokens
        self._places = places
        self._kept_tokens = 0
        if first is not None:
            self._kept_tokens = min(len(first.tokens) - first.scheduled, math.ceil(tokens * _FIRST_SHARE))
            self._tokens -= self._kept_tokens
            self._places -= 1

    @property
    def has_spare(self) -> bool:
        """Whether any prompt but the first could get rows."""
        return self._tokens > 0 and self._places > 0

    def offer(self, sequence: Sequence) -> None:
        """Give a running prefill as many rows as it can have, unless it has had its turn."""
        if sequence in self.rows:
            return
        if sequence is self._first:
            self._tokens += self._kept_tokens
        elif self.has_spare:
            self._places -= 1
        else:
            return
        end = self._cache.reserve(sequence, min(len(sequence.tokens), sequence.scheduled + self._tokens))
        self._cache.share_prefill(sequence, end)
        self.rows[sequence] = end - sequence.scheduled
        self._tokens -= self.rows[sequence]
