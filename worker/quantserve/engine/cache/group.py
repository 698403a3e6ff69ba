"""What the cache manager asks of every kind of cache."""

from __future__ import annotations

from typing import Protocol

from quantserve.engine.cache.pool import BlockPool, Claim
from quantserve.engine.sequence import Sequence


class CacheGroup(Protocol):
    """The layers that keep one kind of cache. A `hit` is a prefix's length in blocks."""

    pool: BlockPool

    def longest_hit(self, sequence: Sequence, most: int) -> int:
        """The longest prefix, of `most` blocks or fewer, after which these layers could go on from their cache."""

    def claim(self, sequence: Sequence, hit: int) -> Claim: ...

    def admit(self, sequence: Sequence, hit: int, claim: Claim) -> None: ...

    def held(self, sequence: Sequence) -> list[int]: ...

    def commit(self, sequence: Sequence) -> None:
        """The step is written: cache what it computes, and free what only it still reads."""

    def release(self, sequence: Sequence) -> None: ...
