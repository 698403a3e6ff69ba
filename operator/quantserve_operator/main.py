"""Puts the operator together and runs it."""

from __future__ import annotations

import asyncio
from contextlib import AsyncExitStack

import aiohttp
from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from quantserve.kube import Kube
from quantserve_operator.handlers import Watcher
from quantserve_operator.inspection import Inspections
from quantserve_operator.metrics import Metrics
from quantserve_operator.reconcile import Reconciler
from quantserve_operator.scaling import Autoscaler
from quantserve_operator.served_names import ServedNames
from quantserve_operator.settings import Settings
from quantserve_operator.workqueue import WorkQueue

_METRICS_PORT = 9090
_WORKERS = 8
_DEAF_SECONDS = 300


async def run(settings: Settings) -> None:
    async with AsyncExitStack() as stack:
        kube, queue, metrics = Kube(), WorkQueue(), Metrics()
        stack.push_async_callback(kube.close)
        http = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=3), raise_for_status=True)
        await stack.enter_async_context(http)
        autoscaler = Autoscaler(http, settings.demand_host, queue.wake)
        reconciler = Reconciler(
            kube, http, settings, Inspections(kube, settings), ServedNames(kube, settings), autoscaler, metrics, set()
        )
        watcher = Watcher(reconciler, queue.wake)

        server = web.AppRunner(_application(metrics, watcher), access_log=None)
        await server.setup()
        stack.push_async_callback(server.cleanup)
        await web.TCPSite(server, port=_METRICS_PORT).start()

        async with asyncio.TaskGroup() as tasks:
            chores = [autoscaler.run(), watcher.audit(), *(queue.work(reconciler) for _ in range(_WORKERS))]
            running = [tasks.create_task(chore) for chore in chores]
            await watcher.watch()
            for task in running:
                task.cancel()


def _application(metrics: Metrics, watcher: Watcher) -> web.Application:
    async def health(_: web.Request) -> web.Response:
        deaf = metrics.watch_age > _DEAF_SECONDS
        return web.Response(status=500 if deaf else 200, text="No events arrive." if deaf else "ok")

    async def ready(_: web.Request) -> web.Response:
        return web.Response(status=200 if watcher.listening else 503)

    application = web.Application()
    application.router.add_get("/health", health)
    application.router.add_get("/ready", ready)
    application.router.add_get("/metrics", make_aiohttp_handler(metrics.registry))
    return application
