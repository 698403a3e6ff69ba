"""The KV cache's blocks: who holds them, and which prefixes they still remember."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Sequence

BLOCK_SIZE = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


class BlockPool:
    def __init__(self, total: int) -> None:
        self.total = total
        self._holders = [0] * total
        # Taken from the front: blocks that remember nothing, then the least recently used.
        self._free: OrderedDict[int, None] = OrderedDict.fromkeys(range(total))
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free)

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The blocks of the longest prefix that is remembered."""
        found = []
        for digest in digests:
            if digest not in self._block_of:
                break
            found.append(self._block_of[digest])
        return found

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Hold the `shared` blocks and `count` new ones, or nothing if there are too few."""
        if count + sum(block in self._free for block in shared) > len(self._free):
            return None
        for block in shared:
            self._free.pop(block, None)
        blocks = list(shared)
        for _ in range(count):
            block, _ = self._free.popitem(last=False)
            if block in self._digest_of:
                del self._block_of[self._digest_of.pop(block)]
            blocks.append(block)
        for block in blocks:
            self._holders[block] += 1
        return blocks

    def remember(self, block: int, digest: bytes) -> None:
        if digest not in self._block_of:
            self._block_of[digest] = block
            self._digest_of[block] = digest

    def release(self, blocks: Sequence[int]) -> None:
        # The tail goes first, because it is of no use once the head is gone.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                self._free[block] = None
                if block not in self._digest_of:
                    self._free.move_to_end(block, last=False)
