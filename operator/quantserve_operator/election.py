"""Of several operators, the one that holds a Lease leads."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime

from quantserve.kube import API_FAILURES, Kube, Object
from quantserve_operator.kinds import LEASES
from quantserve_operator.model import Key

log = logging.getLogger(__name__)

_LEASE_SECONDS = 15
_RENEW_DEADLINE_SECONDS = 10  # a leader that cannot renew stops well before another may start
_RETRY_SECONDS = 2
_RELEASE_SECONDS = 3


class Election:
    def __init__(self, kube: Kube, lease: Key, identity: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._kube = kube
        self._lease = lease
        self._identity = identity
        self._clock = clock
        self._seen: Object = {}  # the Lease's spec
        self._changed_at = clock()  # by our own clock, since the holder's may differ
        self.heard_at: float | None = None

    async def run(self, lead: Callable[[], Coroutine[None, None, None]]) -> None:
        """Runs `lead` for as long as this operator holds the Lease, and again each time that it regains it."""
        try:
            while True:
                asked_at = self._clock()
                if await self.try_to_hold():
                    await self._serve_term(lead, asked_at)
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            await self.release()

    async def try_to_hold(self) -> bool:
        """Takes the Lease if it is free or has run out, and renews it if it is ours."""
        try:
            lease = await self._read()
            holder = self._seen.get("holderIdentity")
            if holder and holder != self._identity and self._clock() - self._changed_at < _LEASE_SECONDS:
                return False
            await self._write(lease, self._identity)
        except API_FAILURES as error:
            log.warning("Cannot hold the Lease %s: %r", self._lease, error)
            return False
        return True

    async def release(self) -> None:
        """Spares the next operator the wait."""
        with contextlib.suppress(*API_FAILURES):
            async with asyncio.timeout(_RELEASE_SECONDS):
                lease = await self._read()
                if self._seen.get("holderIdentity") == self._identity:
                    await self._write(lease, "")

    async def _serve_term(self, lead: Callable[[], Coroutine[None, None, None]], renewed_at: float) -> None:
        log.info("Leading, as %s", self._identity)
        async with asyncio.TaskGroup() as tasks:
            leading = tasks.create_task(lead())
            with contextlib.suppress(TimeoutError):
                while self._seen.get("holderIdentity") == self._identity:
                    async with asyncio.timeout(renewed_at + _RENEW_DEADLINE_SECONDS - self._clock()):
                        await asyncio.sleep(_RETRY_SECONDS)
                        asked_at = self._clock()
                        if await self.try_to_hold():
                            renewed_at = asked_at
            leading.cancel()
        log.warning("No longer leading")

    async def _read(self) -> Object | None:
        lease = await self._kube.get(LEASES, *self._lease)
        self.heard_at = self._clock()
        if lease and lease["spec"] != self._seen:
            self._seen, self._changed_at = lease["spec"], self._clock()
        return lease

    async def _write(self, lease: Object | None, holder: str) -> None:
        """Fails if another operator has written since `lease` was read."""
        now = datetime.now(UTC).isoformat(timespec="microseconds")
        spec = {"holderIdentity": holder, "leaseDurationSeconds": _LEASE_SECONDS, "renewTime": now}
        if lease is None:
            body = {"metadata": {"name": self._lease.name}, "spec": spec}
            written = await self._kube.call("POST", LEASES.path(self._lease.namespace), body)
        else:
            written = await self._kube.call("PUT", LEASES.path(*self._lease), lease | {"spec": spec})
        self._seen = written["spec"]
