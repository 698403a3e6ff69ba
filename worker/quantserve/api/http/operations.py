"""The routes for probes and scrapers. They never wait on the engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CollectorRegistry
from starlette.routing import Route

from quantserve.api.front import Front
from quantserve.api.http.exposition import Exposition

Report = Callable[[], tuple[int, Mapping[str, Any]]]  # an HTTP status and a JSON object; it must not block


def operation_routes(registry: CollectorRegistry, reports: Mapping[str, Report]) -> list[Route]:
    exposition = Exposition(registry)

    async def metrics(request: Request) -> Response:
        return Response(exposition.render(), media_type="text/plain; version=0.0.4; charset=utf-8")

    return [Route("/metrics", metrics), *(_report_route(name, report) for name, report in reports.items())]


def _report_route(name: str, report: Report) -> Route:
    async def internal(request: Request) -> Response:
        status, body = report()
        return JSONResponse(body, status)

    return Route(f"/internal/{name}", internal)


def health_route(front: Front) -> Route:
    async def health(request: Request) -> Response:
        status = "ok" if front.healthy else "draining" if front.leaving else "starting"
        return JSONResponse({"status": status}, 200 if front.healthy else 503)

    return Route("/health", health)
