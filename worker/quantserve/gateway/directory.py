"""Which name leads to which model."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from quantserve.api.backend import Caller
from quantserve.api.errors import ApiError, model_not_found
from quantserve.gateway.discovery import Endpoint, Listing
from quantserve.gateway.metrics import Metrics
from quantserve.gateway.pool import Pool
from quantserve.gateway.replica import Replica
from quantserve_proto import inference_pb2 as pb


class Directory:
    def __init__(self, metrics: Metrics, heartbeat_timeout: float, spawn: Callable[..., object]) -> None:
        """`spawn` runs a coroutine in the background, for as long as the gateway runs."""
        self.synced = asyncio.Event()
        self._metrics = metrics
        self._heartbeat_timeout = heartbeat_timeout
        self._spawn = spawn
        self._pools: dict[str, Pool] = {}
        self._names: dict[str, Pool] = {}

    def update(self, listings: Sequence[Listing]) -> None:
        gone, self._pools = self._pools, {}
        for listing in sorted(listings, key=lambda listing: (listing.created, listing.id)):
            pool = gone.pop(listing.id, None) or Pool(listing, self._connect, self._metrics)
            if pool.listing != listing:
                pool.update(listing)
            self._pools[listing.id] = pool
        for pool in gone.values():
            pool.update(replace(pool.listing, endpoints=(), state="it was deleted", hopeless=True))
            self._metrics.forget(pool.listing.id)

        self._names = dict(self._pools)
        for pool in self._pools.values():  # oldest first, so the oldest claimant wins
            listing = pool.listing
            for name in listing.local_names:
                self._names.setdefault(f"{name}@{listing.namespace}", pool)
            for name in listing.names:
                if "@" not in name:  # or it could pose as another namespace's model
                    self._names.setdefault(name, pool)
        self.synced.set()

    def find(self, name: str, caller: Caller) -> Pool:
        if not name:
            raise ApiError(400, "Name a model. /v1/models lists them.", param="model")
        pool = self._names.get(name)
        if pool is None or not _may_use(caller, pool):  # a key learns nothing of other namespaces
            raise model_not_found(name)
        return pool

    def models(self, caller: Caller) -> list[pb.Model]:
        """Every model that the caller may use, asleep or not: by the names it holds, or else by its id."""
        models = []
        for pool in self._pools.values():
            if not _may_use(caller, pool):
                continue
            held = [name for name in pool.listing.names if self._names.get(name) is pool]
            for name in held or [pool.listing.id]:
                model = pb.Model()
                for replica in pool.answering()[:1]:
                    model.CopyFrom(replica.info)
                    model.features[:] = sorted({name for each in pool.answering() for name in each.info.features})
                model.name, model.created = name, pool.listing.created
                models.append(model)
        return models

    def demand(self) -> dict[str, dict[str, float]]:
        """What the operator scales on, for each model that was ever asked for."""
        now = time.monotonic()
        return {
            f"{pool.listing.namespace}/{pool.listing.name}": {
                "active": pool.active,
                "idle_seconds": 0 if pool.active else now - (pool.last_used or now),
            }
            for pool in self._pools.values()
            if pool.active or pool.last_used
        }

    def _connect(self, endpoint: Endpoint, on_answering: Callable[[], None]) -> Replica:
        replica = Replica(endpoint, self._heartbeat_timeout, on_answering)
        self._spawn(replica.watch())
        return replica


def _may_use(caller: Caller, pool: Pool) -> bool:
    return caller.namespaces is None or pool.listing.namespace in caller.namespaces
