"""Runs one reconcile at a time for each model: when woken, when it asked to be, or after a failure."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable

from quantserve.kube import API_FAILURES
from quantserve_operator.model import Key

log = logging.getLogger(__name__)

Reconcile = Callable[[Key], Awaitable[float | None]]  # returns the seconds until its next turn; None for never

_MAX_BACKOFF = 15


class WorkQueue:
    def __init__(self) -> None:
        self._queue: asyncio.Queue[Key] = asyncio.Queue()
        self._due: set[Key] = set()
        self._running: set[Key] = set()
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._failures: Counter[Key] = Counter()

    def wake(self, key: Key) -> None:
        if key not in self._due:
            self._due.add(key)
            if key not in self._running:
                self._queue.put_nowait(key)

    async def work(self, reconcile: Reconcile) -> None:
        """One worker. Run several."""
        while True:
            key = await self._queue.get()
            self._due.remove(key)
            self._running.add(key)
            if timer := self._timers.pop(key, None):
                timer.cancel()
            delay = await self._attempt(reconcile, key)
            self._running.remove(key)
            if key in self._due:
                self._queue.put_nowait(key)
            elif delay is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay, self.wake, key)

    async def _attempt(self, reconcile: Reconcile, key: Key) -> float | None:
        try:
            delay = await reconcile(key)
        except Exception as error:  # one model's trouble must not stop the others
            log.warning("%s: %r", key, error, exc_info=not isinstance(error, API_FAILURES))
            self._failures[key] += 1
            return min(_MAX_BACKOFF, 0.1 * 2 ** min(self._failures[key], 10))
        self._failures.pop(key, None)
        return delay
