"""Pages for sliding-window layers, which free the blocks that the window has passed."""

from __future__ import annotations

from quantserve.engine.cache.full import FullGroup
from quantserve.engine.cache.pool import Claim
from quantserve.engine.sequence import Sequence
from quantserve.models.describe.caches import BLOCK_SIZE, CacheKind, blocks_for
from quantserve.plan.capacity import window_blocks


class WindowGroup(FullGroup):
    def __init__(self, kind: CacheKind, blocks: int, *, prefix_caching: bool, draft_tokens: int) -> None:
        super().__init__(kind, blocks, prefix_caching=prefix_caching)
        assert kind.window is not None
        self._window = kind.window
        self._draft_tokens = draft_tokens

    def longest_hit(self, sequence: Sequence, most: int) -> int:
        """Only the window before a hit's end has to be cached."""
        hit = most
        for block in reversed(range(most)):
            if block < self._first_needed(hit * BLOCK_SIZE):
                break
            if self.pool.find(sequence.digests[block]) is None:
                hit = block
        return hit

    def claim(self, sequence: Sequence, hit: int) -> Claim:
        """For one window and its largest image. A prefill borrows more for each chunk, when they are free."""
        image_tokens = max((image.length for image in sequence.whole_images), default=0)
        span = window_blocks(self._window, max(self._draft_tokens, image_tokens))
        first = self._first_needed(hit * BLOCK_SIZE)
        end = min(blocks_for(len(sequence.tokens)), first + span)
        return Claim(self._cached_blocks(sequence, range(first, hit)), new=end - hit)

    def commit(self, sequence: Sequence) -> None:
        super().commit(sequence)
        table = self._tables[sequence]
        passed = self._first_needed(sequence.settled) - table.first
        if passed > 0:
            self.pool.release(table.blocks[:passed])
            del table.blocks[:passed]
            table.first += passed

    def _first_needed(self, position: int) -> int:
        """The oldest block that a token at `position` reads, or the one before it: an MTP head runs a token behind."""
        return max(position - self._window, 0) // BLOCK_SIZE
