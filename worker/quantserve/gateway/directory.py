"""Which name leads to which model."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from quantserve.api.backend import Caller
from quantserve.api.errors import ApiError, model_not_found
from quantserve.gateway.discovery import Endpoint, Listing
from quantserve.gateway.metrics import Metrics
from quantserve.gateway.pool import Pool
from quantserve.gateway.replica import Replica
from quantserve_proto import inference_pb2 as pb

UNCLAIMED_SECONDS = 30  # between taking a name from one model and giving it to another


class Directory:
    def __init__(self, metrics: Metrics, heartbeat_timeout: float, spawn: Callable[..., object]) -> None:
        """`spawn` runs a coroutine in the background, for as long as the gateway runs."""
        self.synced = asyncio.Event()
        self._metrics = metrics
        self._heartbeat_timeout = heartbeat_timeout
        self._spawn = spawn
        self._pools: dict[str, Pool] = {}
        self._claims: dict[str, list[Pool]] = {}
        self._holders: dict[str, Pool] = {}
        # Where another namespace holds a name, no status says which model answers to it here, so we keep track.
        self._answering: dict[tuple[str, str], Pool] = {}  # by name and namespace
        self._lingering: dict[tuple[str, Pool], float] = {}  # until when a model answers to a name that it gave up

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

        claims = self._claims
        self._claims = _claims_of(list(self._pools.values()))
        self._bridge_hand_overs()
        self._holders = self._holders_of(self._claims)
        for name, pools in claims.items():
            if pools != self._claims.get(name):
                for pool in pools:
                    pool.wake()  # so that its held requests follow the name
        self.synced.set()

    def find(self, name: str, caller: Caller) -> Pool:
        if not name:
            raise ApiError(400, "Name a model. /v1/models lists them.", param="model")
        pool = self.look_up(name, caller)
        if pool is None:  # a key learns nothing of other namespaces
            raise model_not_found(name)
        return pool

    def look_up(self, name: str, caller: Caller) -> Pool | None:
        if pool := self._pools.get(name):
            return pool if _may_use(caller, pool) else None
        bare, at, namespace = name.partition("@")
        if not at and caller.namespaces is None:
            return self._holders.get(name)
        for pool in self._claims.get(bare, ()):
            is_current = time.monotonic() < self._lingering.get((bare, pool), math.inf)
            if is_current and _may_use(caller, pool) and (not at or pool.listing.namespace == namespace):
                return pool
        return None

    def models(self, caller: Caller) -> list[pb.Model]:
        """Every model that the caller may use, asleep or not: by the bare names that lead to it, or else by its id."""
        models = []
        for pool in self._pools.values():
            if not _may_use(caller, pool):
                continue
            held = [name for name in _bare_names(pool.listing) if self.look_up(name, caller) is pool]
            bases = [name for name in held if name not in pool.listing.adapters] or [pool.listing.id]
            models += [_described(pool, name) for name in bases]
            for name, adapter in pool.listing.adapters.items():
                reachable = name if name in held else f"{name}@{pool.listing.namespace}"
                is_served = not adapter.refusal or any(replica.model(name) for replica in pool.answering())
                if is_served and self.look_up(reachable, caller) is pool:
                    models.append(_described(pool, reachable, adapter=name, parent=bases[0]))
        return models

    def demand(self) -> dict[str, dict[str, float]]:
        """What the operator scales on, for each model that was ever asked for."""
        now = time.monotonic()
        return {
            f"{pool.listing.namespace}/{pool.listing.name}": {
                "active": pool.active,
                "idle_seconds": 0 if pool.active else now - (pool.last_used or now),
                **pool.revisions.report(),
            }
            for pool in self._pools.values()
            if pool.active or pool.last_used
        }

    def _bridge_hand_overs(self) -> None:
        """A model that gave up such a name answers to it until an heir can serve, or briefly if there is none."""
        before, self._lingering = self._lingering, {}
        now = time.monotonic()
        for (name, namespace), pool in self._answering.items():
            heirs = [each for each in self._claims.get(name, ()) if each.listing.namespace == namespace]
            is_serving = self._pools.get(pool.listing.id) is pool and pool.listing.can_serve
            if not is_serving or any(heir.listing.can_serve or name in heir.listing.names for heir in heirs):
                continue
            until = before.get((name, pool), math.inf)
            if now < until:
                self._lingering[name, pool] = math.inf if heirs else min(until, now + UNCLAIMED_SECONDS)
                self._claims.setdefault(name, []).append(pool)
                self._claims[name].sort(key=partial(_weakness, name))
        best = {(name, pool.listing.namespace): pool for name, pools in self._claims.items() for pool in pools[::-1]}
        self._answering = {
            (name, namespace): pool
            for (name, namespace), pool in best.items()
            if name not in pool.listing.names and name not in pool.listing.adapters  # that would lead to the base
        }

    def _holders_of(self, claims: dict[str, list[Pool]]) -> dict[str, Pool]:
        """Between a holder's end and the operator's choice of an heir, a name stays within the holder's namespace."""
        holders = {}
        for name, claimants in claims.items():
            holding = [pool for pool in claimants if name in pool.listing.names]
            if not holding and name in self._holders:
                holding = [
                    pool for pool in claimants if pool.listing.namespace == self._holders[name].listing.namespace
                ]
            if holding:
                holders[name] = holding[0]
        return holders

    def _connect(
        self, endpoint: Endpoint, on_answering: Callable[[], None], on_refused_key: Callable[[], None]
    ) -> Replica:
        replica = Replica(endpoint, self._heartbeat_timeout, on_answering, on_refused_key)
        self._spawn(replica.watch())
        return replica


def adapter_named(name: str, pool: Pool) -> str:
    """Of a name that leads to the pool. Empty if it means the base."""
    bare = name.partition("@")[0]
    return bare if bare in pool.listing.adapters else ""


def _described(pool: Pool, name: str, *, adapter: str = "", parent: str = "") -> pb.Model:
    model = pb.Model()
    if held := [found for replica in pool.answering() if (found := replica.model(adapter))]:
        model.CopyFrom(held[0])
        model.features[:] = sorted({feature for each in held for feature in each.features})
    model.name = name
    model.parent = parent
    model.created = pool.listing.created
    return model


def _may_use(caller: Caller, pool: Pool) -> bool:
    return caller.namespaces is None or pool.listing.namespace in caller.namespaces


def _bare_names(listing: Listing) -> list[str]:
    """A name with an @ could pose as another namespace's model."""
    return [name for name in dict.fromkeys((*listing.names, *listing.local_names)) if "@" not in name]


def _claims_of(pools: Sequence[Pool]) -> dict[str, list[Pool]]:
    """The models that hold or ask for each name, the best claim first. `pools` has the oldest first."""
    claims: dict[str, list[Pool]] = {}
    for pool in pools:
        for name in _bare_names(pool.listing):
            claims.setdefault(name, []).append(pool)
    for name, claimants in claims.items():
        claimants.sort(key=partial(_weakness, name))
    return claims


def _weakness(name: str, pool: Pool) -> tuple[bool, bool]:
    """A holder comes before a model that only asks. Of two holders, one is handing the name over to the other."""
    listing = pool.listing
    if name in listing.names:
        return False, name not in listing.local_names
    return True, not listing.can_serve
