"""The routes for probes and scrapers. They need no key, and never wait on the engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from fastapi import HTTPException, Request, Response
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

    async def internal(request: Request) -> Response:
        if (report := reports.get(request.path_params["name"])) is None:
            raise HTTPException(404)
        status, body = report()
        return JSONResponse(body, status)

    return [Route("/metrics", metrics), Route("/internal/{name}", internal)]


def health_route(front: Front) -> Route:
    async def health(request: Request) -> Response:
        status = "ok" if front.healthy else "draining" if front.leaving else "starting"
        return JSONResponse({"status": status}, 200 if front.healthy else 503)

    return Route("/health", health)
