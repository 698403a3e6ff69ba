"""One model: its replicas, and the requests that use them or wait for them."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from quantserve.api.errors import ApiError
from quantserve.gateway.discovery import Endpoint, Listing
from quantserve.gateway.metrics import RESULTS, Metrics, result_of
from quantserve.gateway.replica import Replica

Connect = Callable[[Endpoint, Callable[[], None]], Replica]


class Pool:
    def __init__(self, listing: Listing, connect: Connect, metrics: Metrics) -> None:
        self.listing = listing
        self.replicas: dict[Endpoint, Replica] = {}
        self.active = 0
        self.held = 0
        self.last_used: float | None = None  # time.monotonic()
        self._connect = connect
        self._changed = asyncio.Event()
        self._results = {result: metrics.requests.labels(listing.id, result) for result in RESULTS}
        self.resumes = metrics.resumes.labels(listing.id)
        self.first_token = metrics.first_token.labels(listing.id)
        metrics.active.labels(listing.id).set_function(lambda: self.active)
        metrics.held.labels(listing.id).set_function(lambda: self.held)
        metrics.replicas.labels(listing.id).set_function(lambda: len(self.answering()))
        self.update(listing)

    def update(self, listing: Listing) -> None:
        self.listing = listing
        before = self.replicas
        self.replicas = {
            endpoint: before.get(endpoint) or self._connect(endpoint, self._wake) for endpoint in listing.endpoints
        }
        for endpoint in before.keys() - self.replicas.keys():
            before[endpoint].listed = False
        self._wake()

    def answering(self) -> list[Replica]:
        return [replica for replica in self.replicas.values() if replica.answering]

    async def wait(self, seconds: float) -> None:
        """Return when the replicas have changed, or after `seconds`."""
        self.held += 1
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._changed.wait()
        finally:
            self.held -= 1

    @contextmanager
    def request(self) -> Iterator[None]:
        """Count a request as demand while it lasts, and by its result when it ends."""
        self.active += 1
        result = "cancelled"
        try:
            yield
            result = "ok"
        except Exception as error:
            result = result_of(error.status if isinstance(error, ApiError) else 500)
            raise
        finally:
            self.active -= 1
            self.last_used = time.monotonic()
            self._results[result].inc()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
