"""The gateway from start to drain."""

from __future__ import annotations

import asyncio
import logging
from pathlib import Path

from prometheus_client import CollectorRegistry, ProcessCollector

from quantserve.api.keys import configured_keys
from quantserve.api.options import ServerOptions
from quantserve.api.server import Server
from quantserve.gateway.backend import GatewayBackend
from quantserve.gateway.directory import Directory
from quantserve.gateway.discovery import Discovery
from quantserve.gateway.keys import KeyFolder
from quantserve.gateway.limiter import Limiter
from quantserve.gateway.metrics import Metrics
from quantserve.gateway.options import GatewayOptions
from quantserve.gateway.peers import Peers
from quantserve.gateway.usage import Usage

log = logging.getLogger(__name__)


class Gateway:
    def __init__(self, discovery: Discovery, server_options: ServerOptions, options: GatewayOptions) -> None:
        self._discovery = discovery
        self._options = options
        self._tasks = asyncio.TaskGroup()
        self._keys: KeyFolder | None = None
        if options.api_keys_dir:
            limits_file = None if options.key_limits_file is None else Path(options.key_limits_file)
            self._keys = KeyFolder(Path(options.api_keys_dir), configured_keys(server_options.api_key), limits_file)
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        metrics = Metrics(registry)
        metrics.discovery_age.set_function(discovery.age)
        self._directory = Directory(metrics, options.heartbeat_timeout_seconds, self._tasks.create_task)
        self._usage = Usage(metrics)
        self.peers = Peers(options.peer, self._usage)
        self.server = Server(
            server_options,
            keys=self._keys,
            gate=Limiter(self._keys, self._usage, self.peers),
            registry=registry,
            internal_port=options.internal_port,
            internal={"demand": lambda: (200, self._directory.demand())},
            internal_routes=[self.peers.route()],
        )

    async def run(self, stop: asyncio.Event) -> None:
        """Serve until `stop`, then drain. A background task that fails ends the gateway rather than leave it blind."""
        async with self.server:
            try:
                async with self._tasks:
                    self._tasks.create_task(self._discovery.run(self._directory.update))
                    if self._keys:
                        self._follow_keys(self._keys)
                    opening = self._tasks.create_task(self._open())
                    await stop.wait()
                    if not opening.cancel():
                        await self._drain()
                    raise _Stopped
            except* _Stopped:
                pass

    def _follow_keys(self, keys: KeyFolder) -> None:
        self._tasks.create_task(keys.follow(lambda: self._usage.keep(keys.names)))
        self._tasks.create_task(self.peers.follow(lambda: any(each.can_refuse for each in keys.limits.values())))

    async def _open(self) -> None:
        # Until the models are known every request gets a 503: a 404 would make clients give up.
        await self._directory.synced.wait()
        self.server.serve(GatewayBackend(self._directory, self._options, self._usage))
        log.info("The gateway serves HTTP on port %d and gRPC on %d", self.server.http_port, self.server.grpc_port)

    async def _drain(self) -> None:
        log.info("Draining")
        self.server.unready()
        await asyncio.sleep(self._options.drain_delay_seconds)  # Services and Ingresses learn of it late
        await self.server.retire(self._options.drain_seconds)


class _Stopped(Exception):
    """Raised in a TaskGroup to cancel its tasks."""
