"""The HTTP and gRPC servers of a replica or a gateway, from binding their ports to draining."""

from __future__ import annotations

import asyncio
import resource
import socket
import ssl
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import grpc
import prometheus_client
import uvicorn
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from starlette.routing import Route

from quantserve.api.backend import Backend, Caller
from quantserve.api.errors import ApiError
from quantserve.api.front import Front, Gate
from quantserve.api.grpc_service import INFERENCE, GrpcService, UnknownMethods, largest_message
from quantserve.api.http.app import internal_app, public_app
from quantserve.api.http.connection import IDLE_SECONDS, Connection
from quantserve.api.http.operations import Report, operation_routes
from quantserve.api.http.origins import is_loopback
from quantserve.api.keys import KeyCheck, Keys, configured_keys
from quantserve.api.options import ServerOptions
from quantserve.api.tls import Certificate
from quantserve.errors import OptionError

_BACKLOG = 4096
_GRPC_SETTINGS = {
    "grpc.so_reuseport": 0,  # or a second server would share a busy port without a word
    "grpc.max_connection_idle_ms": IDLE_SECONDS * 1000,
    "grpc.keepalive_time_ms": 15_000,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.http2.min_ping_interval_without_data_ms": 500,
    "grpc.server.max_pending_requests": 10_000,
    "grpc.server.max_pending_requests_hard_limit": 20_000,
}


class Server:
    """Entering it binds the ports. It answers 503 until `serve` gives it a backend."""

    def __init__(
        self,
        options: ServerOptions,
        *,
        keys: KeyCheck | None = None,
        gate: Gate | None = None,
        registry: prometheus_client.CollectorRegistry | None = None,
        internal_port: int | None = None,
        internal: Mapping[str, Report] | None = None,
        internal_routes: Sequence[Route] = (),
    ) -> None:
        """`internal` is served as /internal/NAME. `internal_port` takes that and /metrics off the public port."""
        prometheus_client.disable_created_metrics()
        self.options = options
        # "::" means every address, also on a machine without IPv6.
        self._host = "0.0.0.0" if options.host == "::" and not socket.has_dualstack_ipv6() else options.host
        self.registry = registry or prometheus_client.CollectorRegistry()
        self.http_port, self.grpc_port, self.internal_port = options.port, options.grpc_port, internal_port
        self._front = Front(options, keys or _keys_of(options), self.registry, gate)
        self._operations = [*operation_routes(self.registry, internal or {}), *internal_routes]
        self._cleanup = AsyncExitStack()
        self._health = health.aio.HealthServicer()
        self._health_updates: set[asyncio.Task[None]] = set()

    @property
    def in_flight(self) -> int:
        return len(self._front.calls)

    async def __aenter__(self) -> Server:
        _allow_many_connections()
        pair = self.options.read_certificate()
        certificate = Certificate(self.options, pair) if pair else None
        async with AsyncExitStack() as cleanup:
            tls = None
            if certificate:
                tls = certificate.http_context()
                cleanup.callback(asyncio.create_task(certificate.follow()).cancel)
            app = public_app(self._front, self._operations if self.internal_port is None else None)
            self._http, self.http_port = self._start_http(cleanup, app, self.http_port, "--port", tls)
            if self.internal_port is not None:
                internal = internal_app(self._front, self._operations)
                _, self.internal_port = self._start_http(cleanup, internal, self.internal_port, "--internal-port")
            self._grpc = await self._start_grpc(cleanup, certificate)
            self._cleanup = cleanup.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.drain(0)
        await self._cleanup.aclose()

    def serve(self, backend: Backend) -> None:
        self._front.backend = backend
        self._health_changed()

    def unready(self) -> None:
        """Fail health checks and ask clients to reconnect, but go on answering."""
        self._front.leaving = True
        self._health_changed()

    async def drain(self, seconds: float, cut_short: Callable[[], bool] = lambda: False) -> None:
        """Refuse new requests and wait for the others. Those that outlast `seconds` end in a 503."""
        self.unready()
        self._front.draining = True
        await self._wait_until_idle(seconds, cut_short=cut_short)
        message = "The server shut down before the answer was complete. Try again."
        for call in self._front.calls:
            call.interrupt(ApiError(503, message, code="shutting_down", retry_after=1))
        await self._wait_until_idle(1)

    async def retire(self, seconds: float) -> None:
        """Drain for clients that cannot go elsewhere by themselves: take no new connection, but refuse no request."""
        self.unready()
        for listener in self._http.servers:
            listener.close()
        going_away = asyncio.create_task(self._grpc.stop(seconds + 2))
        self._cleanup.push_async_callback(asyncio.wait, [going_away], timeout=0.5)
        await self._wait_until_idle(seconds, linger=1)  # a client may follow one answer with its next request
        await self.drain(0)

    async def _wait_until_idle(
        self, seconds: float, linger: float = 0, cut_short: Callable[[], bool] = lambda: False
    ) -> None:
        began = last_busy = time.monotonic()
        while (now := time.monotonic()) < began + seconds and (self.in_flight or now < last_busy + linger):
            if cut_short():
                return
            last_busy = now if self.in_flight else last_busy
            await asyncio.sleep(0.02)

    def _health_changed(self) -> None:
        update = asyncio.create_task(self._publish_health())
        self._health_updates.add(update)
        update.add_done_callback(self._health_updates.discard)

    async def _publish_health(self) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in ("", INFERENCE):
            await self._health.set(service, statuses.SERVING if self._front.healthy else statuses.NOT_SERVING)

    def _start_http(
        self, cleanup: AsyncExitStack, app: Any, port: int, flag: str, tls: ssl.SSLContext | None = None
    ) -> tuple[_Uvicorn, int]:
        listener = cleanup.enter_context(_listen(self._host, port, flag))
        self._front.on_loopback = is_loopback(listener.getsockname()[0])
        config = uvicorn.Config(
            app,
            http=partial(Connection, self._front),  # type: ignore[arg-type]
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=1,
            ssl_context_factory=(lambda *_: tls) if tls else None,
        )
        server = _Uvicorn(config)
        running = asyncio.create_task(server.serve([listener]))

        async def stop() -> None:
            server.should_exit = True
            await running

        cleanup.push_async_callback(stop)
        return server, listener.getsockname()[1]

    async def _start_grpc(self, cleanup: AsyncExitStack, certificate: Certificate | None) -> grpc.aio.Server:
        host = self._host
        with _listen(host, self.grpc_port, "--grpc-port"):
            pass  # gRPC's own error does not say why it cannot bind
        settings = {**_GRPC_SETTINGS, "grpc.max_receive_message_length": largest_message(self.options)}
        server = grpc.aio.server(handlers=GrpcService(self._front).handlers(), options=list(settings.items()))
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection([INFERENCE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        server.add_generic_rpc_handlers([UnknownMethods(self._front)])
        await self._publish_health()
        address = f"[{host}]:{self.grpc_port}" if ":" in host else f"{host}:{self.grpc_port}"
        if certificate:
            self.grpc_port = server.add_secure_port(address, certificate.grpc_credentials())
        else:
            self.grpc_port = server.add_insecure_port(address)
        await server.start()
        cleanup.push_async_callback(server.stop, 0.5)
        return server


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they belong to the program


def _allow_many_connections() -> None:
    """The usual limit of 1,024 open files is reached before the queue is full."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        cause = str(getattr(error, "strerror", None) or error).split(" (while")[0]
        remedy = f"Choose another port with {flag} or another address with --host, or stop what is using it."
        raise OptionError(f"Cannot listen on {host}:{port}: {cause}. {remedy}") from None


def _keys_of(options: ServerOptions) -> KeyCheck | None:
    keys = configured_keys(options.api_key)
    return Keys(dict.fromkeys(keys, Caller())) if keys else None
