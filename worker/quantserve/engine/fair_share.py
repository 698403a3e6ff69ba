"""The order of requests, which gives each tenant a fair share of the batch and the cache.

A tenant's own requests are in order of priority, and then of arrival. Tenants of one priority take turns: each one's
first request, then each one's second, and so on, with those that run counted. So a free place goes to the tenant that
holds the fewest, the one that holds the most is preempted, and a request's priority moves it only within its tenant.
"""

from __future__ import annotations

import heapq
import math
from bisect import bisect, insort
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from operator import attrgetter

from quantserve.engine.sequence import Sequence

MOST_TIMES_OUTRANKED = 64  # by later arrivals of a higher priority; then the oldest such request goes first

own_order = attrgetter("tenant_priority", "priority", "arrival")
_order = attrgetter("order")


@dataclass(slots=True)
class _Tenant:
    waiting: list[Sequence] = field(default_factory=list)  # both in its own order
    running: list[Sequence] = field(default_factory=list)
    waits_since: int = 0  # the tick at which its last turn ended, or it began to wait


class FairShare:
    def __init__(self, clock: Iterator[int]) -> None:
        self.waiting: set[Sequence] = set()
        self.running: list[Sequence] = []  # in order after `sort_running`, and until one is added
        self._tenants: dict[bytes, _Tenant] = {}
        self._clock = clock
        self._is_sorted = True

    def add_waiting(self, sequence: Sequence) -> None:
        tenant = self._tenants.setdefault(sequence.request.tenant, _Tenant())
        if not tenant.waiting:
            tenant.waits_since = next(self._clock)
        insort(tenant.waiting, sequence, key=own_order)
        self.waiting.add(sequence)

    def remove_waiting(self, sequence: Sequence) -> None:
        tenant = self._tenants[sequence.request.tenant]
        if sequence is tenant.waiting[0]:
            tenant.waits_since = next(self._clock)
        tenant.waiting.remove(sequence)
        self.waiting.remove(sequence)
        self._left(sequence)

    def add_running(self, sequence: Sequence) -> None:
        tenant = self._tenants.setdefault(sequence.request.tenant, _Tenant())
        insort(tenant.running, sequence, key=own_order)
        self.running.append(sequence)
        self._is_sorted = False

    def remove_running(self, sequence: Sequence) -> None:
        self._tenants[sequence.request.tenant].running.remove(sequence)
        self.running.remove(sequence)
        self._is_sorted = False
        self._left(sequence)

    def sort_running(self) -> None:
        if self._is_sorted:
            return
        for tenant in self._tenants.values():
            for turn, sequence in enumerate(tenant.running):
                sequence.order = (sequence.tenant_priority, turn, sequence.arrival)
        self.running.sort(key=_order)
        self._is_sorted = True

    def is_its_tenants_next(self, waiting: Sequence) -> bool:
        return waiting is self._tenants[waiting.request.tenant].waiting[0]

    def next_waiting(self, most: int) -> list[Sequence]:
        return list(islice(heapq.merge(*map(_in_turns, self._tenants.values()), key=_order), most))

    def age_outranked(self, admitted: Sequence) -> None:
        """Keep low priorities from starving. Only the oldest ages, so a backlog never turns urgent all at once."""
        oldest = min(self._outranked_by(admitted), key=attrgetter("arrival"), default=None)
        if oldest is None:
            return
        oldest.times_outranked += 1
        if oldest.times_outranked < MOST_TIMES_OUTRANKED:
            return
        oldest.times_outranked = 0
        oldest.priority = -math.inf
        if oldest.tenant_priority > admitted.tenant_priority:
            oldest.tenant_priority = -math.inf
        tenant = self._tenants[oldest.request.tenant]
        tenant.waiting.sort(key=own_order)
        tenant.running.sort(key=own_order)
        self._is_sorted = False

    def _outranked_by(self, admitted: Sequence) -> Iterator[Sequence]:
        """Earlier arrivals of a lower priority, whose prompts have yet to be read."""
        for tenant in self._tenants.values():
            for queue in (tenant.waiting, tenant.running):
                for sequence in reversed(queue):
                    if not _outranks(admitted, sequence):
                        break
                    is_decoding = sequence.index >= 0 and sequence.tokens_left <= 1
                    if sequence.arrival < admitted.arrival and not is_decoding:
                        yield sequence

    def _left(self, sequence: Sequence) -> None:
        tenant = self._tenants[sequence.request.tenant]
        if not tenant.waiting and not tenant.running:
            del self._tenants[sequence.request.tenant]


def goes_before(one: Sequence, other: Sequence) -> bool:
    if one.request.tenant == other.request.tenant:
        return own_order(one) < own_order(other)
    return one.order < other.order


def has_passed(running: Sequence, waiting: Sequence) -> bool:
    return running.admitted_at > waiting.queued_at and goes_before(waiting, running)


def shortest_first(sequences: list[Sequence]) -> list[Sequence]:
    """The order in which prompts get rows: each tenant's shortest within a priority, then each one's next."""
    ordered = sorted(sequences, key=attrgetter("tenant_priority", "priority", "tokens_left"))
    if len({each.request.tenant for each in ordered}) > 1:
        turns: dict[bytes, Iterator[int]] = defaultdict(count)
        ordered.sort(key=lambda each: (each.tenant_priority, next(turns[each.request.tenant]), each.tokens_left))
    return ordered


def _in_turns(tenant: _Tenant) -> Iterator[Sequence]:
    """Its waiting sequences, each with its `order` set."""
    for turn, sequence in enumerate(tenant.waiting, start=len(tenant.running)):
        if sequence is tenant.waiting[0]:
            # Those that passed it do not count, or small requests could keep it from the front for ever.
            later = tenant.running[bisect(tenant.running, own_order(sequence), key=own_order) :]
            turn -= sum(1 for each in later if each.admitted_at > sequence.queued_at)
        sequence.order = (sequence.tenant_priority, turn, tenant.waits_since)
        yield sequence


def _outranks(one: Sequence, other: Sequence) -> bool:
    if one.request.tenant == other.request.tenant:
        return (one.tenant_priority, one.priority) < (other.tenant_priority, other.priority)
    return one.tenant_priority < other.tenant_priority
