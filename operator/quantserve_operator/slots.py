"""Lets only so many inspect Jobs run at once, and wakes the models that wait for one."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable
from datetime import datetime

from quantserve.kube import Object
from quantserve_operator.decision.inspection import START_TIME, holds_a_slot
from quantserve_operator.model import Key


class InspectionSlots:
    def __init__(self, count: int, unfinished_jobs: Callable[[], list[Object]], wake: Callable[[Key], None]) -> None:
        self._count = count
        self._unfinished_jobs = unfinished_jobs
        self._wake = wake
        self._taken: dict[Key, datetime] = {}  # by Jobs that the watch has not shown yet
        self._readers: defaultdict[Key, set[Key]] = defaultdict(set)  # a Job -> the models that await its verdict
        self._queue: dict[Key, None] = {}  # models, in the order that they asked

    def is_free(self, now: datetime) -> bool:
        self._taken = {job: when for job, when in self._taken.items() if now - when < START_TIME}
        busy = {Key.of(job) for job in self._unfinished_jobs() if holds_a_slot(job, now)}
        return len(busy | self._taken.keys()) < self._count

    def take(self, job: Key, model: Key, now: datetime) -> bool:
        if job in self._taken or self.is_free(now):
            self._taken[job] = now
            self._queue.pop(model, None)
            return True
        self._queue[model] = None
        return False

    def give_back(self, job: Key) -> None:
        self._taken.pop(job, None)

    def await_verdict(self, job: Key, model: Key) -> None:
        self._readers[job].add(model)

    def saw(self, job: Key, *, ended: bool) -> None:
        self.give_back(job)
        if not ended:
            return
        first = list(itertools.islice(self._queue, self._count))
        for model in [*self._readers.pop(job, ()), *first]:
            self._queue.pop(model, None)
            self._wake(model)
