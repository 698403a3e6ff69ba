"""Decides which rows each step computes: admission, chunking, prefix hits and preemption.

The oldest request always goes first, and only younger ones are preempted for it, so none starves.
"""

from __future__ import annotations

import time
from collections import deque

from quantserve.engine.blocks import BLOCK_SIZE, BlockPool, blocks_for
from quantserve.engine.messages import EngineStats
from quantserve.engine.sequence import Sequence
from quantserve.engine.step import Capacity, Work

Step = list[tuple[Sequence, Work]]


class Scheduler:
    def __init__(
        self, capacity: Capacity, stats: EngineStats, *, prefix_caching: bool, stages: int = 1, runs_ahead: bool = False
    ) -> None:
        """With `runs_ahead`, a sequence's next step may be scheduled while its last token is still being sampled."""
        self.capacity = capacity
        self.pool = BlockPool(capacity.blocks)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self._seats = list(reversed(range(capacity.seats)))
        self._stats = stats
        self._prefix_caching = prefix_caching
        self._stages = stages
        self._runs_ahead = runs_ahead

    def schedule(self) -> Step:
        step: Step = []
        budget = self.capacity.step_tokens
        # Each pipeline stage should have a micro-batch to work on.
        width = -(-min(len(self.running) + len(self.waiting), self.capacity.seats) // self._stages)
        crowded = False
        index = 0
        while budget and len(step) < width:
            if index == len(self.running) and (crowded or not self._admit()):
                break
            sequence = self.running[index]
            index += 1
            rows = min(self._rows_ready(sequence), budget)
            if not rows:
                continue
            while not self.reserve(sequence, sequence.scheduled + rows):
                crowded = True
                victim = self.running[-1]
                if victim.steps_in_flight:
                    return step
                self._preempt(victim)
                if victim is sequence:
                    return step
            step.append((sequence, sequence.take_rows(rows)))
            self._remember(sequence)
            budget -= rows
        return step

    def reserve(self, sequence: Sequence, length: int) -> bool:
        """Give a sequence blocks for `length` positions, if they are free."""
        if length > len(sequence.blocks) * BLOCK_SIZE:
            blocks = self.pool.take(blocks_for(length) - len(sequence.blocks))
            if blocks is None:
                return False
            sequence.blocks = sequence.blocks + blocks  # a new list: steps in flight hold the old one
        return True

    def remove(self, sequence: Sequence) -> None:
        """Safe with steps in flight: they reach each stage before any step that reuses the blocks."""
        sequence.ended = True
        if sequence.seat < 0:
            self.waiting.remove(sequence)
        else:
            self._vacate(sequence)

    def _rows_ready(self, sequence: Sequence) -> int:
        if not sequence.samples_in_flight:
            return len(sequence.tokens) - sequence.scheduled
        return int(self._runs_ahead and not sequence.needs_last_token and sequence.scheduled + 1 < sequence.max_length)

    def _admit(self) -> bool:
        if not self.waiting or not self._seats:
            return False
        sequence = self.waiting[0]
        looks_up = self._prefix_caching and not sequence.must_read_prompt
        # The last token is always computed, for its logits.
        full_blocks = (len(sequence.tokens) - 1) // BLOCK_SIZE if looks_up else 0
        shared = self.pool.find(map(sequence.digest, range(full_blocks)))
        blocks = self.pool.take(blocks_for(len(sequence.tokens)) - len(shared), shared)
        if blocks is None:
            return False
        self.running.append(self.waiting.popleft())
        sequence.seat, sequence.blocks = self._seats.pop(), blocks
        sequence.scheduled, sequence.remembered = len(shared) * BLOCK_SIZE, len(shared)
        if not sequence.scheduled_at:
            sequence.scheduled_at = time.monotonic()
            sequence.cached_tokens = min(sequence.scheduled, sequence.prompt_length)
            if looks_up:
                self._stats.prefix_queries += len(sequence.tokens)
                self._stats.prefix_hits += sequence.scheduled
        return True

    def _remember(self, sequence: Sequence) -> None:
        """Blocks can be shared as soon as they are scheduled, since a layer stores keys before it attends."""
        if self._prefix_caching:
            while (sequence.remembered + 1) * BLOCK_SIZE <= min(sequence.scheduled, len(sequence.tokens)):
                self.pool.remember(sequence.blocks[sequence.remembered], sequence.digest(sequence.remembered))
                sequence.remembered += 1

    def _preempt(self, sequence: Sequence) -> None:
        self._vacate(sequence)
        self.waiting.appendleft(sequence)
        self._stats.preemptions += 1

    def _vacate(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.blocks)
        self._seats.append(sequence.seat)
        sequence.seat, sequence.blocks, sequence.drafted = -1, [], 0
