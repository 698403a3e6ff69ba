"""A group's blocks: who holds them, and which prefixes they cache. A recurrent group's blocks are state slots."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple


class Claim(NamedTuple):
    """What admitting a sequence would take from a pool."""

    shared: Sequence[int]  # cached blocks that it reads
    new: int


class BlockPool:
    def __init__(self, total: int) -> None:
        self.total = total
        self.holders: dict[int, int] = {}  # how many sequences hold each block that is not free
        # Taken from the front: blocks that cache nothing, then the least recently used.
        self._free: OrderedDict[int, None] = OrderedDict.fromkeys(range(total))
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free)

    def find(self, digest: bytes) -> int | None:
        return self._block_of.get(digest)

    def left_after(self, claim: Claim) -> int:
        """The blocks that would stay free. Negative if the claim cannot be met."""
        revived = [block for block in claim.shared if block in self._free]
        return len(self._free) - len(revived) - claim.new

    def share(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._free.pop(block, None)
            self.holders[block] = self.holders.get(block, 0) + 1

    def allocate(self, count: int) -> list[int]:
        blocks = []
        for _ in range(count):
            block, _ = self._free.popitem(last=False)
            if block in self._digest_of:
                del self._block_of[self._digest_of.pop(block)]
            self.holders[block] = 1
            blocks.append(block)
        return blocks

    def cache(self, block: int, digest: bytes) -> None:
        if digest not in self._block_of:
            self._block_of[digest] = block
            self._digest_of[block] = digest

    def release(self, blocks: Sequence[int]) -> None:
        # The tail is evicted first, because it is of no use once the head is gone.
        for block in reversed(blocks):
            self.holders[block] -= 1
            if self.holders[block] == 0:
                del self.holders[block]
                self._free[block] = None
                if block not in self._digest_of:
                    self._free.move_to_end(block, last=False)
