"""One model: its replicas, and the requests that use them or wait for them."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from quantserve.gateway.discovery import Endpoint, Listing
from quantserve.gateway.metrics import RESULTS, Metrics
from quantserve.gateway.replica import Replica
from quantserve.gateway.revisions import Revisions

Connect = Callable[[Endpoint, Callable[[], None], Callable[[], None]], Replica]


class Pool:
    def __init__(self, listing: Listing, connect: Connect, metrics: Metrics) -> None:
        self.listing = listing
        self.replicas: dict[Endpoint, Replica] = {}
        self.active = 0
        self.held: Counter[bytes] = Counter()  # by tenant
        self.last_used: float | None = None  # time.monotonic()
        self._connect = connect
        self._changed = asyncio.Event()
        self._results = {result: metrics.requests.labels(listing.id, result) for result in RESULTS}
        self._key_refusals = metrics.key_refusals.labels(listing.id)
        self.resumes = metrics.resumes.labels(listing.id)
        self.first_token = metrics.first_token.labels(listing.id)
        metrics.active.labels(listing.id).set_function(lambda: self.active)
        metrics.held.labels(listing.id).set_function(self.held.total)
        metrics.replicas.labels(listing.id).set_function(lambda: len(self.answering()))
        self.revisions = Revisions(listing.id, metrics)
        self.update(listing)

    def update(self, listing: Listing) -> None:
        self.listing = listing
        self.revisions.update(listing)
        before = self.replicas
        self.replicas = {
            endpoint: before.get(endpoint) or self._connect(endpoint, self.wake, self._on_refused_key)
            for endpoint in listing.endpoints
        }
        for endpoint in before.keys() - self.replicas.keys():
            before[endpoint].listed = False
        self.wake()

    def answering(self) -> list[Replica]:
        return [replica for replica in self.replicas.values() if replica.answering]

    async def wait(self, seconds: float, tenant: bytes) -> None:
        """Return when the replicas have changed, or after `seconds`."""
        self.held[tenant] += 1
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._changed.wait()
        finally:
            self.held -= Counter([tenant])  # which drops a count of 0

    def enter(self) -> None:
        """A request is demand until it leaves."""
        self.active += 1

    def leave(self, result: str | None) -> None:
        """Without a result, the request goes on at another model."""
        self.active -= 1
        self.last_used = time.monotonic()
        if result is not None:
            self._results[result].inc()

    def wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _on_refused_key(self) -> None:
        self._key_refusals.inc()
        self.wake()  # held requests may have nothing left to wait for
