"""All of a model's caches behind one interface, which counts in tokens."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from quantserve.engine.cache.full import FullGroup
from quantserve.engine.cache.group import CacheGroup
from quantserve.engine.cache.recurrent import RecurrentGroup
from quantserve.engine.cache.window import WindowGroup
from quantserve.engine.sequence import Sequence
from quantserve.engine.step import Chunk, NewBlocks, StateSlots
from quantserve.models.describe.caches import BLOCK_SIZE, blocks_for
from quantserve.plan.capacity import Capacity


class CacheManager:
    """Whatever it frees may be given out again at once: every rank runs the steps in the order they were written."""

    def __init__(self, capacity: Capacity, *, prefix_caching: bool) -> None:
        self.prefix_caching = prefix_caching
        self._max_model_len = capacity.max_model_len
        self._paged: list[FullGroup] = []
        self._recurrent: RecurrentGroup | None = None
        drafts = capacity.draft_tokens
        for kind, size in capacity.cache.items():
            if kind.recurrent:
                self._recurrent = RecurrentGroup(size, prefix_caching=prefix_caching, draft_tokens=drafts)
            elif kind.window:
                self._paged.append(WindowGroup(kind, size, prefix_caching=prefix_caching, draft_tokens=drafts))
            else:
                self._paged.append(FullGroup(kind, size, prefix_caching=prefix_caching))
        self._groups: list[CacheGroup] = list(self._paged)
        if self._recurrent is not None:
            self._groups.append(self._recurrent)

    @property
    def used_blocks(self) -> int:
        return sum(len(group.pool.holders) for group in self._paged)

    def can_spare(self, tokens: int) -> bool:
        """Whether half of it stays free if so many are reserved early. A window must free blocks as it passes them."""
        for group in self._paged:
            if group.kind.window or group.pool.available - blocks_for(tokens) < group.pool.total // 2:
                return False
        return True

    def cached_tokens(self, sequence: Sequence) -> int:
        """How much of a waiting sequence the prefix cache has, in every group."""
        if not self._could_hit(sequence, 0):
            return 0
        hit = (len(sequence.tokens) - 1) // BLOCK_SIZE
        while True:
            before = hit
            for group in self._groups:
                hit = group.longest_hit(sequence, hit)
            if hit == before or len(self._groups) == 1:
                return hit * BLOCK_SIZE

    def update_expected_hit(self, sequence: Sequence) -> None:
        """Add to a waiting sequence's estimate what has been cached since. That costs far less than a lookup."""
        if not self._paged:
            return
        while self._could_hit(sequence, sequence.expected_hit):
            if self._paged[0].pool.find(sequence.digests[sequence.expected_hit // BLOCK_SIZE]) is None:
                break
            sequence.expected_hit += BLOCK_SIZE

    def would_share(self, waiting: Sequence, running: Sequence, position: int) -> bool:
        """Whether a waiting sequence could hit what a running one computes at `position`."""
        block = position // BLOCK_SIZE
        if not self._could_hit(waiting, position) or (block + 1) * BLOCK_SIZE > len(running.tokens):
            return False
        return waiting.digests[block] == running.digests[block]

    def has_room(self, sequence: Sequence, *, spare_tokens: int = 0) -> bool:
        """Whether it can be admitted, and leave room for so many tokens."""
        spare = blocks_for(spare_tokens)
        if self._meets_claims(sequence, 0, spare):  # which spares the lookup: a hit never needs more
            return True
        sequence.expected_hit = self.cached_tokens(sequence)
        hit = sequence.expected_hit // BLOCK_SIZE
        return hit > 0 and self._meets_claims(sequence, hit, spare)

    def has_room_beside(self, sequence: Sequence, others: Iterable[Sequence]) -> bool:
        """Whether it could surely be admitted if only these ran."""
        others = list(others)
        for group in self._groups:
            held = sum(len(group.held(other)) for other in others)
            if held + group.claim(sequence, 0).new > group.pool.total:
                return False
        return True

    def admit(self, sequence: Sequence) -> None:
        """Give a sequence that `has_room` its cache. It goes on after its prefix hit."""
        sequence.scheduled = self.cached_tokens(sequence)
        hit = sequence.committed_blocks = sequence.scheduled // BLOCK_SIZE
        for group in self._groups:
            group.admit(sequence, hit, group.claim(sequence, hit))
        self._note_reserved(sequence)

    def reserve(self, sequence: Sequence, end: int) -> int:
        """Make room for the positions before `end`, as far as blocks are free. Returns how far that is."""
        if end > sequence.reserved:
            for group in self._paged:
                end = min(end, group.reserved(sequence) + group.pool.available * BLOCK_SIZE)
            for group in self._paged:
                group.reserve(sequence, end)
            self._note_reserved(sequence)
        return end

    def share_prefill(self, sequence: Sequence, end: int) -> None:
        """Let sequences in the same step hit these pages. That is safe, since a layer stores keys before it attends."""
        for group in self._paged:
            group.cache_blocks(sequence, end)

    def assign_states(self, sequences: Iterable[Sequence], chunks: Iterable[Chunk]) -> list[StateSlots]:
        """Each chunk's state slots; none if the model has no recurrent layers."""
        if self._recurrent is None:
            return []
        return list(map(self._recurrent.assign, sequences, chunks))

    def state_slot(self, sequence: Sequence) -> int:
        """Of one that has sampled, and gets no drafts: each further row reads and writes it. -1 if there is none."""
        if self._recurrent is None:
            return -1
        return self._recurrent.current(sequence)

    def take_new_blocks(self) -> list[NewBlocks]:
        """What the ranks must add to their page tables, in order."""
        new_blocks = []
        for group in self._paged:
            new_blocks += group.new_blocks
            group.new_blocks = []
        return new_blocks

    def commit(self, sequences: Iterable[Sequence]) -> None:
        """Call it once a step is written. Any sooner, what it frees could be overwritten in the step that reads it."""
        for sequence in sequences:
            if self._recurrent is not None:
                self._recurrent.commit(sequence)
            if sequence.scheduled // BLOCK_SIZE > sequence.committed_blocks:
                sequence.committed_blocks = sequence.settled // BLOCK_SIZE
                for group in self._paged:
                    group.commit(sequence)

    def accept_drafts(self, sequence: Sequence, accepted: int) -> None:
        if self._recurrent is not None:
            self._recurrent.accept_drafts(sequence, accepted)

    def release(self, sequence: Sequence) -> None:
        for group in self._groups:
            group.release(sequence)

    def audit(self, running: Iterable[Sequence]) -> None:
        """Raise unless every block is free, or held by exactly the sequences that have it."""
        running = list(running)
        for group in self._groups:
            held = Counter(block for sequence in running for block in group.held(sequence))
            if held != group.pool.holders or len(held) + group.pool.available != group.pool.total:
                raise AssertionError("the KV cache's blocks do not add up")

    def _could_hit(self, sequence: Sequence, position: int) -> bool:
        """Whether the block at `position` would be of use to it. Its last token is always computed, for the logits."""
        ends_before_last = (position // BLOCK_SIZE + 1) * BLOCK_SIZE < len(sequence.tokens)
        return ends_before_last and self.prefix_caching and not sequence.must_read_prompt

    def _meets_claims(self, sequence: Sequence, hit: int, spare_blocks: int) -> bool:
        for group in self._groups:
            spare = 0 if group is self._recurrent else spare_blocks
            if group.pool.left_after(group.claim(sequence, hit)) < spare:
                return False
        return True

    def _note_reserved(self, sequence: Sequence) -> None:
        ends = (group.reserved(sequence) for group in self._paged)
        sequence.reserved = min(ends, default=self._max_model_len)
