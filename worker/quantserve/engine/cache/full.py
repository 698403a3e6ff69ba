"""Pages for layers that attend to the whole context."""

from __future__ import annotations

from dataclasses import dataclass

from quantserve.engine.cache.pool import BlockPool, Claim
from quantserve.engine.sequence import Sequence
from quantserve.engine.step import NewBlocks
from quantserve.models.describe.caches import BLOCK_SIZE, CacheKind, blocks_for


@dataclass(slots=True, kw_only=True)
class PageTable:
    first: int  # the place in the sequence of `blocks[0]`
    blocks: list[int]
    cached: int  # the prefix cache has been told of the blocks before this place

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)


class FullGroup:
    def __init__(self, kind: CacheKind, blocks: int, *, prefix_caching: bool) -> None:
        self.kind = kind
        self.pool = BlockPool(blocks)
        self.new_blocks: list[NewBlocks] = []  # that the ranks have not heard of
        self._prefix_caching = prefix_caching
        self._tables: dict[Sequence, PageTable] = {}

    def longest_hit(self, sequence: Sequence, most: int) -> int:
        for block in range(most):
            if self.pool.find(sequence.digests[block]) is None:
                return block
        return most

    def claim(self, sequence: Sequence, hit: int) -> Claim:
        """The whole prompt's blocks, so that a prefill that has begun can end."""
        shared = self._cached_blocks(sequence, range(hit))
        return Claim(shared, new=blocks_for(len(sequence.tokens)) - hit)

    def admit(self, sequence: Sequence, hit: int, claim: Claim) -> None:
        self.pool.share(claim.shared)
        blocks = [*claim.shared, *self.pool.allocate(claim.new)]
        first = hit - len(claim.shared)
        self._tables[sequence] = PageTable(first=first, blocks=blocks, cached=hit)
        self.new_blocks.append(NewBlocks(self.kind, sequence.index, first, blocks.copy()))

    def held(self, sequence: Sequence) -> list[int]:
        return self._tables[sequence].blocks

    def reserved(self, sequence: Sequence) -> int:
        """The position at which its blocks end."""
        return self._tables[sequence].end * BLOCK_SIZE

    def reserve(self, sequence: Sequence, end: int) -> None:
        table = self._tables[sequence]
        missing = blocks_for(end) - table.end
        if missing > 0:
            blocks = self.pool.allocate(missing)
            self.new_blocks.append(NewBlocks(self.kind, sequence.index, table.end, blocks))
            table.blocks += blocks

    def cache_blocks(self, sequence: Sequence, end: int) -> None:
        """Offer the full blocks before position `end` to other sequences."""
        if not self._prefix_caching:
            return
        table = self._tables[sequence]
        for digest in sequence.digests.span(table.cached, end // BLOCK_SIZE):
            self.pool.cache(table.blocks[table.cached - table.first], digest)
            table.cached += 1

    def commit(self, sequence: Sequence) -> None:
        self.cache_blocks(sequence, sequence.settled)

    def release(self, sequence: Sequence) -> None:
        self.pool.release(self._tables.pop(sequence).blocks)

    def _cached_blocks(self, sequence: Sequence, places: range) -> list[int]:
        found = (self.pool.find(sequence.digests[place]) for place in places)
        return [block for block in found if block is not None]
