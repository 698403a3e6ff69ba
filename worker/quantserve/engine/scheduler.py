"""Continuous batching with chunked prefill: which rows each step computes, and who is admitted or preempted.

`FairShare` keeps the requests in order. That order decides who has a right to the cache and to a place in the
batch. A later request may pass an earlier one, but only with what that one cannot use yet.
"""

from __future__ import annotations

import itertools
import math
import time
from bisect import insort
from collections import Counter

from quantserve.engine.allowances import Allowances
from quantserve.engine.cache.manager import CacheManager
from quantserve.engine.decode_batch import LONGEST_STAY, DecodeBatch
from quantserve.engine.fair_share import FairShare, goes_before, has_passed, own_order, shortest_first
from quantserve.engine.messages import EngineStats
from quantserve.engine.prefill_budget import PrefillBudget
from quantserve.engine.sequence import Sequence
from quantserve.engine.work import Work
from quantserve.models.describe.caches import BLOCK_SIZE
from quantserve.plan.capacity import Capacity

GRACE_STEPS = 32  # for requests that passed one to end by themselves, once only they keep it waiting

_GROWTH_TOKENS = 64
# These two bound the work of a step when the queue is long.
_MOST_CANDIDATES = 256
_MOST_REFUSALS = 8


class Scheduler:
    def __init__(
        self,
        capacity: Capacity,
        cache: CacheManager,
        stats: EngineStats,
        work: Work,
        *,
        uses_priority: bool = True,
        micro_batches: int = 1,
        runs_ahead: bool = False,
    ) -> None:
        """With `runs_ahead`, a sequence's next step may be scheduled while its last token is still being sampled."""
        self.capacity = capacity
        self.cache = cache
        self.work = work
        self._clock = itertools.count()
        self._share = FairShare(self._clock)
        self.waiting = self._share.waiting
        self.running = self._share.running
        self.batch = DecodeBatch(cache, capacity.max_requests, runs_ahead=runs_ahead)  # of those that run
        self._outgrown: list[Sequence] = []  # in order. They are running, but sit steps out until they restart
        self._free_indexes = list(reversed(range(capacity.max_requests)))
        self._group_sizes: Counter[int | None] = Counter()  # of those that run
        self._allowances = Allowances(work, capacity, self.running)
        self._stats = stats
        self._uses_priority = uses_priority
        self._micro_batches = micro_batches
        self._runs_ahead = runs_ahead

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._clock)
        sequence.tenant_priority = sequence.request.tenant_priority
        if self._uses_priority:
            sequence.priority = sequence.request.priority
        self._queue(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.index < 0:
            self._share.remove_waiting(sequence)
        else:
            self._vacate(sequence)

    def note_sampled(self, sequence: Sequence) -> None:
        """A chunk has given it a token, and it wants more."""
        if sequence.index >= 0 and sequence.batch_row < 0 and self._is_steady(sequence):
            self.batch.join(sequence)

    def note_outgrown(self, sequences: list[Sequence]) -> None:
        """Those of a step's sequences that have passed LongRoPE's short context will be recomputed."""
        for sequence in sequences:
            if not sequence.has_outgrown:
                continue
            sequence.become_long()
            if sequence.index < 0:  # it was preempted during that step
                sequence.expected_hit = self.cache.cached_tokens(sequence)
            else:
                sequence.scheduled = len(sequence.tokens)  # so that it has no row to compute
                sequence.expected_hit = 0
                insort(self._outgrown, sequence, key=own_order)

    def schedule(self) -> dict[Sequence, int]:
        """The next step: a row for each member of `batch`, and so many for each other sequence.

        Decoding comes first, and prompts get the rest.
        """
        # Each pipeline stage should have a micro-batch to work on.
        active = min(len(self.running) + len(self.waiting), self.capacity.max_requests)
        width = math.ceil(active / self._micro_batches)
        preemptions = self._stats.preemptions

        self._allowances.begin_step()
        self._review_batch()
        if self._outgrown:
            self._restart_outgrown()
        may_admit = self._make_way_for_first()
        rows, prefills = self._schedule_running(width)
        candidates = []
        if may_admit and self.waiting and self._free_indexes and self._stats.preemptions == preemptions:
            candidates = self._share.next_waiting(_MOST_CANDIDATES)
        if prefills or candidates:
            self._schedule_prefills(rows, prefills, candidates, width)
        return rows

    def _is_steady(self, sequence: Sequence) -> bool:
        """Whether its next row needs no decision but a block, and gives nothing but a token that is not its last."""
        if self._micro_batches > 1 or self.capacity.draft_tokens:
            return False
        if sequence.constraint is not None or sequence.scores is not None or self._has_siblings(sequence):
            return False
        return sequence.scheduled < sequence.last_position

    def _has_siblings(self, sequence: Sequence) -> bool:
        return sequence.group is not None and self._group_sizes[sequence.group] > 1

    def _review_batch(self) -> None:
        """Give blocks to the members that are due: several at once, while no other sequence could miss them.

        One that leaves is scheduled as any other is, so it may preempt for its block.
        """
        if not (due := self.batch.take_due()):
            return
        stay = LONGEST_STAY if self.cache.can_spare(LONGEST_STAY * self.capacity.max_requests) else BLOCK_SIZE
        for sequence in due:
            end = min(sequence.scheduled // BLOCK_SIZE * BLOCK_SIZE + stay, sequence.last_position)
            if self._is_steady(sequence) and self.cache.reserve(sequence, end) == end:
                self.batch.stay(sequence, until=end)
            else:
                self.batch.leave(sequence)

    def _restart_outgrown(self) -> None:
        """One whose prefix another is computing waits for it, so that a request's choices read their prompt once."""
        prefills = [each for each in self.running if each.tokens_left > 1]
        for sequence in self._outgrown.copy():
            if sequence.index < 0:  # an earlier one has preempted it
                continue
            self.cache.update_expected_hit(sequence)
            if self._prefill_ahead_of(sequence, prefills, rows={}) is None:
                self._restart(sequence)
                prefills.append(sequence)

    def _restart(self, sequence: Sequence) -> None:
        """It keeps its place. It may need more blocks than it frees, if it shared some, and gets them as any other."""
        self._share.sort_running()
        self._vacate(sequence)
        while not self.cache.has_room(sequence):
            if not self.running or goes_before(self.running[-1], sequence):
                self._queue(sequence)
                self._stats.preemptions += 1
                return
            self._preempt(self.running[-1])
        self._occupy(sequence)

    def _schedule_running(self, width: int) -> tuple[dict[Sequence, int], list[Sequence]]:
        """A row for each that decodes outside the batch. Also returns those in prefill, which have room to go on."""
        rows: dict[Sequence, int] = {}
        prefills: list[Sequence] = []
        if len(self.batch) == len(self.running):
            return rows, prefills
        self._share.sort_running()
        for sequence in self.running:  # preemption shortens it from the end
            if sequence.batch_row >= 0:
                continue
            if not sequence.samples_in_flight:
                ready = len(sequence.tokens) - sequence.scheduled
            elif self._runs_ahead and sequence.scheduled + 1 < sequence.pause_length:
                if sequence.constraint is not None and sequence.constraint.is_slow:  # no step may wait for its mask
                    continue
                ready = 1
            else:
                continue
            if ready == 0 or (ready == 1 and len(rows) == width):
                continue
            if ready == 1 and self._has_siblings(sequence) and not self._allowances.take_decode(sequence):
                continue
            needed = 1 if ready == 1 else sequence.fewest_rows
            if sequence.scheduled + needed > sequence.reserved and not self._reserve(sequence, needed):
                break
            if ready == 1:
                rows[sequence] = 1
            else:
                prefills.append(sequence)
        return rows, prefills

    def _reserve(self, sequence: Sequence, rows: int) -> bool:
        """Preempt the last in order until there is room. False if that came to the sequence itself."""
        end = sequence.scheduled + rows
        while self.cache.reserve(sequence, end) < end:
            victim = self.running[-1]
            self._preempt(victim)
            if victim is sequence:
                return False
        return True

    def _schedule_prefills(
        self, rows: dict[Sequence, int], prefills: list[Sequence], candidates: list[Sequence], width: int
    ) -> None:
        """Shortest first, within a tenant and a priority.

        A waiting candidate is admitted only when it gets rows, so that it hits all that was scheduled before it.
        """
        # One whose allowance has gone to its request's decoding gets no rows, so nobody may wait for it.
        prefills = [each for each in prefills if not self._allowances.is_spent(each)]
        candidates = [each for each in candidates if not self._allowances.is_spent(each)]
        for sequence in candidates:
            self.cache.update_expected_hit(sequence)
        contenders = shortest_first([*prefills, *candidates])
        decoding = len(self.batch) + len(rows)
        budget = PrefillBudget(
            rows,
            self.cache,
            self._allowances,
            first=self._first_prefill(prefills, candidates),
            tokens=self.capacity.step_tokens - decoding,
            overdraft=self.capacity.most_rows - self.capacity.step_tokens,
            places=max(width - decoding, 2),  # the first, and one that passes it
        )
        # A short prompt may take the place of one of its own tenant's, but not of another's.
        entitled = [each for each in candidates if each.index < 0][: len(self._free_indexes)]
        places = Counter(each.request.tenant for each in entitled)
        refusals = 0
        for sequence in contenders:
            if sequence.index >= 0:
                budget.offer(sequence)
                continue
            if not budget.has_spare or self._allowances.is_spent(sequence):
                continue
            if self._waits_for_prefix(sequence, prefills, budget):
                continue
            if not budget.has_spare or not places[sequence.request.tenant] or refusals == _MOST_REFUSALS:
                continue
            if self._has_room(sequence):
                self._admit(sequence)
                places[sequence.request.tenant] -= 1
                prefills.append(sequence)
                budget.offer(sequence)
            else:
                refusals += 1

    def _waits_for_prefix(self, waiting: Sequence, prefills: list[Sequence], budget: PrefillBudget) -> bool:
        """Give a waiting sequence's turn to a prefill that is computing its prefix. True if some of that is left."""
        source = self._prefill_ahead_of(waiting, prefills, budget.rows)
        if source is None:
            return False
        budget.offer(source)
        return self._prefill_ahead_of(waiting, prefills, budget.rows) is not None

    def _first_prefill(self, prefills: list[Sequence], candidates: list[Sequence]) -> Sequence | None:
        """The one that is sure of its share of the step. If it was waiting, it is admitted."""
        first = prefills[0] if prefills else None
        if not candidates or (first and goes_before(first, candidates[0])) or not self._has_room(candidates[0]):
            return first
        first = candidates[0]
        if source := self._prefill_ahead_of(first, prefills, rows={}):
            return source
        self._admit(first)
        prefills.append(first)
        return first

    def _prefill_ahead_of(
        self, waiting: Sequence, prefills: list[Sequence], rows: dict[Sequence, int]
    ) -> Sequence | None:
        """A running prefill that has more of a waiting sequence's prompt to compute, after its `rows` in this step."""
        for prefill in prefills:
            position = max(prefill.scheduled + rows.get(prefill, 0), waiting.expected_hit)
            if self.cache.would_share(waiting, prefill, position):
                return prefill
        return None

    def _make_way_for_first(self) -> bool:
        """Keep the first waiting sequence from starving. Returns whether others may be admitted.

        While earlier requests hold the room that it needs, others pass it freely. Once only those that passed it are
        in its way, nobody else is admitted, and after a grace they are preempted.
        """
        if not self.waiting or not self._free_indexes:
            return True
        self._share.sort_running()
        [first] = self._share.next_waiting(1)
        if not self._has_room(first):
            passers = [each for each in self.running if has_passed(each, first)]
            others = (each for each in self.running if not has_passed(each, first))
            if not passers or first.steps_in_flight or not self.cache.has_room_beside(first, others):
                return True
            first.steps_holding_queue += 1
            if first.steps_holding_queue <= GRACE_STEPS:
                return False
            while not self.cache.has_room(first):
                self._preempt(passers.pop())
        if first.steps_holding_queue:
            self._admit(first)  # at once, or a shorter prompt would take its room again
        return True

    def _has_room(self, sequence: Sequence) -> bool:
        if sequence.steps_in_flight:  # it was preempted, and does not know all of its tokens yet
            return False
        # One that passes others leaves the running ones room to grow, or it would soon be preempted.
        spare_tokens = 0 if self._share.is_its_tenants_next(sequence) else _GROWTH_TOKENS * len(self.running)
        return self.cache.has_room(sequence, spare_tokens=spare_tokens)

    def _admit(self, sequence: Sequence) -> None:
        self._share.remove_waiting(sequence)
        self._occupy(sequence)
        sequence.admitted_at = next(self._clock)
        sequence.steps_holding_queue = 0
        if not sequence.scheduled_at:
            self._count_first_admission(sequence)
        self._share.age_outranked(sequence)

    def _count_first_admission(self, sequence: Sequence) -> None:
        sequence.scheduled_at = time.monotonic()
        sequence.cached_tokens = min(sequence.scheduled, sequence.prompt_length)
        if self.cache.prefix_caching and not sequence.must_read_prompt:
            self._stats.prefix_queries += len(sequence.tokens)
            self._stats.prefix_hits += sequence.scheduled

    def _preempt(self, sequence: Sequence) -> None:
        """It is recomputed later. A step in flight still gives it its token."""
        self._vacate(sequence)
        self._queue(sequence)
        self._stats.preemptions += 1

    def _queue(self, sequence: Sequence) -> None:
        sequence.queued_at = next(self._clock)
        sequence.expected_hit = self.cache.cached_tokens(sequence)
        self._share.add_waiting(sequence)

    def _occupy(self, sequence: Sequence) -> None:
        self._share.add_running(sequence)
        self._group_sizes[sequence.group] += 1
        sequence.index = self._free_indexes.pop()
        sequence.is_announced = False
        self.cache.admit(sequence)

    def _vacate(self, sequence: Sequence) -> None:
        if sequence.batch_row >= 0:
            self.batch.leave(sequence)
        self._share.remove_running(sequence)
        self._group_sizes[sequence.group] -= 1
        if not self._group_sizes[sequence.group]:
            del self._group_sizes[sequence.group]
        if sequence in self._outgrown:
            self._outgrown.remove(sequence)
        self.cache.release(sequence)
        self._free_indexes.append(sequence.index)
        sequence.index = -1
