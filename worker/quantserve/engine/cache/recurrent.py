"""State slots for recurrent layers.

A state cannot be cut back to an earlier token, so a prefix hit needs a checkpoint: the state as it was at the end of
one of the prompt's blocks. Checkpoints live in the slots that no request is using.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from quantserve.engine.cache.pool import BlockPool, Claim
from quantserve.engine.sequence import Sequence
from quantserve.engine.step import Chunk, StateSlots
from quantserve.models.describe.caches import BLOCK_SIZE
from quantserve.plan.capacity import CHECKPOINT_TOKENS

_ZERO_STATE = -1


@dataclass(slots=True, kw_only=True)
class _Slots:
    own: list[int]  # one for the next token, and one for each draft, since any of them may be the last accepted
    current: int  # what the next chunk starts from
    borrowed: list[int]  # checkpoints that a step reads or writes
    checkpoints: list[tuple[int, bytes]] = field(default_factory=list)  # that this step writes, with their digests


def checkpoint_positions(start: int, end: int, length: int) -> list[int]:
    """Where to keep the state, after `start` and up to `end`, in a prompt of `length` tokens.

    The last block's end serves a prompt that is repeated or continued. The others thin out along the prompt, so that
    a long one evicts few checkpoints and a hit loses at most a fifth of a long shared prefix.
    """
    last = (length - 1) // BLOCK_SIZE * BLOCK_SIZE
    positions = []
    position = start
    while position < last:
        power_of_two = 1 << position.bit_length()
        stride = max(CHECKPOINT_TOKENS, power_of_two // 8)
        position = min((position // stride + 1) * stride, last)
        if position > end:
            break
        positions.append(position)
    return positions


class RecurrentGroup:
    def __init__(self, slots: int, *, prefix_caching: bool, draft_tokens: int) -> None:
        self.pool = BlockPool(slots)
        self._prefix_caching = prefix_caching
        self._own_slots = draft_tokens + 1
        self._slots: dict[Sequence, _Slots] = {}

    def longest_hit(self, sequence: Sequence, most: int) -> int:
        if self.pool.available <= self._own_slots:  # its own slots would evict the checkpoint
            return 0
        for hit in range(most, 0, -1):
            if self.pool.find(sequence.digests[hit - 1]) is not None:
                return hit
        return 0

    def claim(self, sequence: Sequence, hit: int) -> Claim:
        checkpoint = self.pool.find(sequence.digests[hit - 1]) if hit else None
        if checkpoint is None:
            return Claim([], new=self._own_slots)
        return Claim([checkpoint], new=self._own_slots)

    def admit(self, sequence: Sequence, hit: int, claim: Claim) -> None:
        self.pool.share(claim.shared)
        self._slots[sequence] = _Slots(
            own=self.pool.allocate(claim.new),
            current=claim.shared[0] if hit else _ZERO_STATE,
            borrowed=list(claim.shared),
        )

    def held(self, sequence: Sequence) -> list[int]:
        slots = self._slots[sequence]
        return slots.own + slots.borrowed

    def assign(self, sequence: Sequence, chunk: Chunk) -> StateSlots:
        """The slot that a chunk starts from, and those that keep its states."""
        slots = self._slots[sequence]
        rows = chunk.end - chunk.start
        first_kept = rows - max(chunk.samples, 1)
        writes = dict(zip(range(first_kept, rows), slots.own, strict=False))
        if self._prefix_caching and chunk.start + 1 < len(sequence.tokens):
            writes |= self._add_checkpoints(sequence, chunk)
        assigned = StateSlots(slots.current, writes)
        slots.current = writes[first_kept]
        return assigned

    def current(self, sequence: Sequence) -> int:
        return self._slots[sequence].current

    def accept_drafts(self, sequence: Sequence, accepted: int) -> None:
        slots = self._slots[sequence]
        slots.current = slots.own[accepted]

    def commit(self, sequence: Sequence) -> None:
        """Unlike a page, a checkpoint cannot be read in the step that writes it, so it is cached only now."""
        slots = self._slots[sequence]
        if not slots.borrowed:
            return
        for slot, digest in slots.checkpoints:
            self.pool.cache(slot, digest)
        slots.checkpoints.clear()
        for slot in slots.borrowed.copy():
            if slot != slots.current:
                slots.borrowed.remove(slot)
                self.pool.release([slot])

    def release(self, sequence: Sequence) -> None:
        self.pool.release(self.held(sequence))
        del self._slots[sequence]

    def _add_checkpoints(self, sequence: Sequence, chunk: Chunk) -> dict[int, int]:
        """Free slots for the chunk's checkpoints, by row. If there are too few, the later checkpoints get them."""
        slots = self._slots[sequence]
        writes = {}
        for position in reversed(checkpoint_positions(chunk.start, chunk.end, len(sequence.tokens))):
            digest = sequence.digests[position // BLOCK_SIZE - 1]
            if self.pool.available and self.pool.find(digest) is None:
                (slot,) = self.pool.allocate(1)
                slots.borrowed.insert(0, slot)  # so that the earlier ones are evicted first
                slots.checkpoints.append((slot, digest))
                writes[position - 1 - chunk.start] = slot
        return writes
