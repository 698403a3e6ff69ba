"""Scaling on requests in flight: up at once, down when a replica has been unneeded for `idleSeconds`."""

from __future__ import annotations

import asyncio
import logging
import math
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated

import aiohttp
from pydantic import Field, TypeAdapter

from quantserve_operator.decision.observed import CanaryCounts
from quantserve_operator.metrics import Metrics
from quantserve_operator.model import Key, Model
from quantserve_operator.spec import Autoscaling

log = logging.getLogger(__name__)

_DEMAND_PORT = 9090


@dataclass(frozen=True)
class Demand:
    active: Annotated[int, Field(ge=0, lt=2**31)]  # in flight, or held at the gateway
    idle_seconds: Annotated[float, Field(ge=0)]
    canary: CanaryCounts | None = None

    def __add__(self, other: Demand) -> Demand:
        return Demand(self.active + other.active, min(self.idle_seconds, other.idle_seconds))


NO_DEMAND = Demand(0, math.inf)
_DEMANDS = TypeAdapter(dict[str, Demand])

Answer = dict[str, Demand] | None  # of one gateway, by NAMESPACE/NAME; None if it gave none


class Scaler:
    """One model's arithmetic."""

    def __init__(self, policy: Autoscaling, replicas: int, now: float) -> None:
        self.policy = policy
        self._last_needed = {replicas: now}  # a number of replicas -> when that many were last needed

    def need(self, replicas: int, when: float) -> None:
        self._last_needed[replicas] = max(when, self._last_needed.get(replicas, when))

    def observe(self, demand: Demand, now: float) -> None:
        self.need(min(math.ceil(demand.active / self.policy.target_in_flight), self.policy.max_replicas), now)
        self.need(1, now - demand.idle_seconds)  # a request may come and go between two looks

    def replicas(self, now: float) -> int:
        recent = [count for count, when in self._last_needed.items() if now - when < self.policy.idle_seconds]
        return min(max([self.policy.min_replicas, *recent]), self.policy.max_replicas)


class Autoscaler:
    """Asks every gateway for its demand each second, and wakes the models whose size should change."""

    def __init__(
        self, http: aiohttp.ClientSession, demand_host: str, wake: Callable[[Key], None], metrics: Metrics
    ) -> None:
        self._metrics = metrics
        self._http = http
        self._demand_host = demand_host
        self._wake = wake
        self._scalers: dict[Key, Scaler] = {}
        self._granted: dict[Key, int] = {}

    def replicas(self, model: Model, proven: bool) -> int:
        """How many the model should have. One that has never been `proven` must start, to be verified."""
        if (policy := model.spec.autoscaling) is None:
            self.forget(model.key)
            return model.spec.replicas
        now = time.monotonic()
        # A new operator knows no history, so it takes the present size to have been needed until now.
        scaler = self._scalers.setdefault(model.key, Scaler(policy, model.status.desired_replicas, now))
        scaler.policy = policy
        if not proven:
            scaler.need(1, now)
        self._granted[model.key] = scaler.replicas(now)
        return self._granted[model.key]

    def forget(self, key: Key) -> None:
        self._scalers.pop(key, None)
        self._granted.pop(key, None)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(1)
            if self._scalers:
                self.observe(await self._ask_gateways(), time.monotonic())

    def observe(self, answers: Sequence[Answer], now: float) -> None:
        self._metrics.silent_gateways.set(answers.count(None))
        for key, scaler in self._scalers.items():
            name = f"{key.namespace}/{key.name}"
            scaler.observe(sum((answer[name] for answer in answers if answer and name in answer), NO_DEMAND), now)
            if None in answers:  # silence is no proof of idleness: that gateway may have all of the load
                scaler.need(self._granted[key], now)
            if scaler.replicas(now) != self._granted[key]:
                self._wake(key)

    async def canary_counts(self, key: Key) -> list[CanaryCounts | None]:
        """Of each gateway, or None if it is silent."""
        name = f"{key.namespace}/{key.name}"
        return [
            None if answer is None else answer.get(name, NO_DEMAND).canary or CanaryCounts()
            for answer in await self._ask_gateways()
        ]

    async def _ask_gateways(self) -> list[Answer]:
        try:
            found = await asyncio.get_running_loop().getaddrinfo(self._demand_host, None, type=socket.SOCK_STREAM)
        except OSError as error:
            log.warning("Found no gateway at %s: %s", self._demand_host, error)
            return [None]
        return await asyncio.gather(*(ask_demand(self._http, str(address[0]), _DEMAND_PORT) for *_, address in found))


async def ask_demand(http: aiohttp.ClientSession, host: str, port: int) -> Answer:
    try:
        async with http.get(pod_url(host, port, "/internal/demand")) as response:
            return _DEMANDS.validate_json(await response.read())
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        log.debug("The gateway at %s did not answer: %r", host, error)
        return None


def pod_url(host: str, port: int, path: str) -> str:
    return f"http://[{host}]:{port}{path}" if ":" in host else f"http://{host}:{port}{path}"
