"""What a step has left for prompts once its decode rows are in."""

from __future__ import annotations

import math

from quantserve.engine.allowances import Allowances
from quantserve.engine.cache.manager import CacheManager
from quantserve.engine.sequence import Sequence

_FIRST_SHARE = 0.25  # of the tokens, kept for the first in order while shorter prompts pass it


class PrefillBudget:
    """Adds prefills to `rows`. A share of the tokens and one place are kept until `first` has its turn.

    An image that cannot be cut may overdraw the tokens. The `overdraft` is always enough for one of the first's.
    """

    def __init__(
        self,
        rows: dict[Sequence, int],
        cache: CacheManager,
        allowances: Allowances,
        *,
        first: Sequence | None,
        tokens: int,
        overdraft: int,
        places: int,
    ) -> None:
        self.rows = rows
        self._cache = cache
        self._allowances = allowances
        self._first = first
        self._tokens = tokens
        self._overdraft = overdraft
        self._places = places
        self._kept_tokens = 0
        if first is not None:
            share = max(math.ceil(tokens * _FIRST_SHARE), first.fewest_rows)
            self._kept_tokens = first.chunk_end(first.scheduled + share) - first.scheduled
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
        sure_tokens = 0
        if sequence is self._first:
            sure_tokens = self._kept_tokens
            self._first = None
            self._tokens += self._kept_tokens
            self._places += 1
        elif not self.has_spare or sequence.fewest_rows > self._tokens + self._overdraft:
            return
        if not self._allowances.is_spent(sequence):
            self._give(sequence, max(self._tokens, sure_tokens))

    def _give(self, sequence: Sequence, tokens: int) -> None:
        start = sequence.scheduled
        affordable = self._allowances.affordable(sequence, min(tokens, len(sequence.tokens) - start))
        wanted = sequence.chunk_end(start + max(affordable, sequence.fewest_rows))
        end = sequence.chunk_end(self._cache.reserve(sequence, wanted))
        self._cache.share_prefill(sequence, end)
        self._allowances.take_prefill(sequence, end - start)
        self.rows[sequence] = end - start
        self._tokens -= end - start
        self._places -= 1
