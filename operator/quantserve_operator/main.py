"""Puts the operator together and runs it."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import signal
import socket
import time
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler
from pydantic import SecretStr

from quantserve.kube import PODS, Kube
from quantserve_operator.cluster import Cluster
from quantserve_operator.election import Election
from quantserve_operator.executor import Executor
from quantserve_operator.metrics import Metrics
from quantserve_operator.model import HTTP_PORT, Key
from quantserve_operator.reconcile import Reconciler
from quantserve_operator.scaling import Autoscaler
from quantserve_operator.scoring import Scorer
from quantserve_operator.settings import Settings
from quantserve_operator.workqueue import WorkQueue

log = logging.getLogger(__name__)

_METRICS_PORT = 9090
_WORKERS = 8
_DEAF_SECONDS = 300
_KEY_SECONDS = 2


class Term:
    """The work of the leading operator. It keeps nothing from an earlier term, since another may have led between."""

    def __init__(self, kube: Kube, http: aiohttp.ClientSession, settings: Settings, metrics: Metrics) -> None:
        self._kube = kube
        self._models, self._held_pods = WorkQueue(), WorkQueue()
        self.cluster = Cluster(kube, settings, self._models.wake, self._held_pods.wake)
        self.reconciler = Reconciler(
            kube=kube,
            http=http,
            settings=settings,
            cluster=self.cluster,
            executor=Executor(kube, Key(settings.namespace, settings.names_config_map), self.cluster.slots, metrics),
            autoscaler=Autoscaler(http, settings.demand_host, self._models.wake, metrics),
            scorer=Scorer(http, HTTP_PORT, self._models.wake),
            metrics=metrics,
        )

    async def run(self, key_file: Path) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.cluster.run())
            await self.cluster.listed()
            self._read_key(key_file)
            tasks.create_task(self.reconciler.autoscaler.run())
            tasks.create_task(self.reconciler.scorer.run())
            tasks.create_task(self._held_pods.work(self._stop_sidecars))
            for _ in range(_WORKERS):
                tasks.create_task(self._models.work(self.reconciler))
            while True:
                await asyncio.sleep(_KEY_SECONDS)
                self._read_key(key_file)

    def _read_key(self, key_file: Path) -> None:
        """A new worker key replaces every replica. A file that is gone or empty changes nothing."""
        settings = self.reconciler.settings
        with contextlib.suppress(OSError, UnicodeError):
            key = key_file.read_bytes().decode()
            if key.strip() and key != settings.worker_key.get_secret_value():
                log.info("The worker key has changed")
                self.reconciler.settings = settings.model_copy(update={"worker_key": SecretStr(key)})
                for model in self.cluster.model_keys:
                    self._models.wake(model)

    async def _stop_sidecars(self, pod: Key) -> None:
        """A deadline ends the pod but keeps its termination message, which deleting it would not."""
        await self._kube.patch(PODS, *pod, {"spec": {"activeDeadlineSeconds": 1}})


class Operator:
    def __init__(self, kube: Kube, http: aiohttp.ClientSession, settings: Settings, key_file: Path) -> None:
        self._kube = kube
        self._http = http
        self._settings = settings
        self._key_file = key_file
        self._started_at = time.monotonic()
        self._term: Term | None = None
        self._election = Election(kube, Key(settings.namespace, settings.lease), socket.gethostname())
        self._metrics = Metrics()
        self._metrics.watch_age.set_function(self._watch_age)
        self._metrics.leading.set_function(lambda: self._term is not None)

    async def run(self) -> None:
        await self._election.run(self._lead)

    def application(self) -> web.Application:
        async def health(_: web.Request) -> web.Response:
            deaf = self._watch_age() > _DEAF_SECONDS
            return web.Response(status=500 if deaf else 200, text="No events arrive." if deaf else "ok")

        async def ready(_: web.Request) -> web.Response:
            return web.Response(status=503 if self._election.heard_at is None else 200)

        application = web.Application()
        application.router.add_get("/health", health)
        application.router.add_get("/ready", ready)
        application.router.add_get("/metrics", make_aiohttp_handler(self._metrics.registry))
        return application

    async def _lead(self) -> None:
        self._term = Term(self._kube, self._http, self._settings, self._metrics)
        try:
            await self._term.run(self._key_file)
        finally:
            self._term = None
            self._metrics.statuses.clear()

    def _watch_age(self) -> float:
        """An operator that stands by watches only the Lease."""
        if self._term:
            return self._term.cluster.age
        return time.monotonic() - (self._election.heard_at or self._started_at)


async def run(settings: Settings, key_file: Path) -> None:
    """Returns on SIGTERM."""
    async with AsyncExitStack() as stack:
        kube = Kube()
        stack.push_async_callback(kube.close)
        http = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=3), raise_for_status=True)
        await stack.enter_async_context(http)
        operator = Operator(kube, http, settings, key_file)

        server = web.AppRunner(operator.application(), access_log=None)
        await server.setup()
        stack.push_async_callback(server.cleanup)
        await web.TCPSite(server, port=_METRICS_PORT).start()

        running = asyncio.create_task(operator.run())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, running.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await running
