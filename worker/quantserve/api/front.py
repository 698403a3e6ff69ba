"""What HTTP and gRPC share: who gets in, what is in flight, and one log line and count for each request."""

from __future__ import annotations

import asyncio
import dataclasses
import logging
import re
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from typing import Protocol

from prometheus_client import CollectorRegistry, Counter, Histogram

from quantserve.api.backend import Backend, Caller, Events
from quantserve.api.errors import ApiError
from quantserve.api.keys import KeyCheck
from quantserve.api.options import ServerOptions

log = logging.getLogger(__name__)

CLIENT_LEFT = 499
UPLOAD_SECONDS = 120
_REQUEST_ID = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_SECONDS = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


def choose_request_id(offered: str) -> str:
    return offered if _REQUEST_ID.fullmatch(offered) else f"req_{secrets.token_hex(12)}"


@asynccontextmanager
async def upload_deadline() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            yield
    except TimeoutError:
        raise ApiError(408, f"The request did not arrive within {UPLOAD_SECONDS} seconds.") from None


class CallContext:
    """What the front keeps for one admitted HTTP or gRPC call, to any route."""

    def __init__(
        self, backend: Backend, caller: Caller, options: ServerOptions, route: str, reply_headers: dict[str, str]
    ) -> None:
        self.route = route
        self.reply_headers = reply_headers  # sent with an error too; in gRPC, as trailers
        self.backend = backend
        self.options = options
        self.caller = caller
        self.cleanup = AsyncExitStack()
        self.timeout = asyncio.timeout(None)
        self.interruption: ApiError | None = None
        self.status = 200  # if it ends without an error

    async def own(self, events: Events) -> Events:
        """Have a stream closed when the call ends, however it ends."""
        return await self.cleanup.enter_async_context(aclosing(events))

    def interrupt(self, error: ApiError) -> None:
        """End the call with this error, wherever it is waiting."""
        if self.interruption is None:
            self.interruption = error
            self.timeout.reschedule(0)


class Gate(Protocol):
    """Sees each call that has a valid key."""

    async def admit(self, call: CallContext) -> None:
        """Raise an ApiError to refuse it."""

    def count(self, call: CallContext, status: int, code: str | None) -> None:
        """It has ended, or was refused. `code` is its error's."""


class Front:
    def __init__(
        self, options: ServerOptions, keys: KeyCheck | None, registry: CollectorRegistry, gate: Gate | None = None
    ) -> None:
        """Without `keys`, anyone may call."""
        self.options = options
        self.backend: Backend | None = None
        self.leaving = False  # unhealthy, but still answering
        self.draining = False
        self.on_loopback = True  # until the ports are bound
        self.calls: set[CallContext] = set()
        self.keys = keys
        self._gate = gate
        labels = ("protocol", "route")
        self._count = Counter("quantserve_requests", "Requests that ended.", (*labels, "status"), registry=registry)
        self._seconds = Histogram(
            "quantserve_request_duration_seconds", "From arrival to end.", labels, buckets=_SECONDS, registry=registry
        )

    @property
    def healthy(self) -> bool:
        return self.backend is not None and not self.leaving

    @asynccontextmanager
    async def call(
        self, protocol: str, route: str, headers: Mapping[str, str], request_id: str, reply_headers: dict[str, str]
    ) -> AsyncIterator[CallContext]:
        """Admit a request. Whatever goes wrong inside comes out as an ApiError."""
        started, status, call = time.monotonic(), CLIENT_LEFT, None
        code = None
        try:
            call = self._admit(route, headers, request_id, reply_headers)
            async with call.cleanup, call.timeout:
                self.calls.add(call)
                try:
                    if self._gate:
                        await self._gate.admit(call)
                    yield call
                finally:
                    self.calls.discard(call)
            status = call.status
        except Exception as cause:
            error = (call and call.interruption) or ApiError.of(cause)
            status, code = error.status, error.code
            raise error from None
        finally:
            if self._gate and call:
                self._gate.count(call, status, code)
            self.record(protocol, route, status, time.monotonic() - started, request_id)

    def _identify(self, headers: Mapping[str, str]) -> Caller | None:
        """Anthropic's clients send the key as x-api-key, and some send a placeholder in the other header."""
        if self.keys is None:
            return Caller()
        scheme, _, key = headers.get("authorization", "").partition(" ")
        bearer = key.strip() if scheme.lower() == "bearer" else ""
        return self.keys(bearer) or self.keys(headers.get("x-api-key", "").strip())

    def _admit(
        self, route: str, headers: Mapping[str, str], request_id: str, reply_headers: dict[str, str]
    ) -> CallContext:
        caller = self._identify(headers)
        if caller is None:
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            raise ApiError(401, message, code="invalid_api_key")
        if self.draining:
            raise ApiError(503, "This server is shutting down. Try again.", code="shutting_down", retry_after=1)
        if self.backend is None:
            raise ApiError(503, "This server is still starting. Try again.", code="starting", retry_after=5)
        caller = dataclasses.replace(caller, request_id=request_id)
        return CallContext(self.backend, caller, self.options, route, reply_headers)

    def record(self, protocol: str, route: str, status: int, seconds: float, request_id: str) -> None:
        self._count.labels(protocol, route, status).inc()
        self._seconds.labels(protocol, route).observe(seconds)
        fields = {"protocol": protocol, "route": route, "status": status, "seconds": round(seconds, 3)}
        fields["request_id"] = request_id
        level = logging.DEBUG if route == "ListModels" else logging.INFO  # it is the gateway's heartbeat
        log.log(level, "%s %s %d %.3fs %s", *fields.values(), extra={"fields": fields})
