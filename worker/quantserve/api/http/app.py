"""The HTTP applications: the public one, and the one for a separate internal port."""

from __future__ import annotations

import functools
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import BaseRoute, Route

from quantserve.api.errors import ApiError
from quantserve.api.front import Front
from quantserve.api.http import catalog
from quantserve.api.http.anthropic import routes as anthropic
from quantserve.api.http.exchange import Admission, error_response
from quantserve.api.http.openai import routes as openai
from quantserve.api.http.operations import health_route
from quantserve.api.http.responses import routes as responses

BODIES = {**openai.BODIES, **responses.BODIES, **anthropic.BODIES}
_CORS: dict[str, Any] = {
    "allow_methods": ["*"],
    "allow_headers": ["*"],
    "allow_private_network": True,
    "expose_headers": [
        *("retry-after", "request-id", "x-request-id", "x-should-retry", "x-ratelimit-reset-tokens"),
        *(f"x-ratelimit-{figure}-{unit}" for figure in ("limit", "remaining") for unit in ("requests", "tokens")),
    ],
}


def public_app(front: Front, operations: list[Route] | None) -> FastAPI:
    routes: list[BaseRoute] = [health_route(front), *(operations or ())]
    app = FastAPI(routes=routes, docs_url=None, redoc_url=None, redirect_slashes=False)
    for module in (openai, responses, anthropic, catalog):
        app.include_router(module.router)
    app.add_middleware(Admission, front=front, named_paths={*BODIES, *catalog.PATHS})
    if origins := front.options.allowed_origins:
        app.add_middleware(CORSMiddleware, allow_origins=origins, **_CORS)  # outermost: a preflight carries no key
    app.add_exception_handler(HTTPException, _no_such_route)  # type: ignore[arg-type]
    app.openapi = functools.cache(lambda: _describe(app))  # type: ignore[method-assign]
    return app


def internal_app(front: Front, operations: list[Route]) -> Starlette:
    return Starlette(routes=[health_route(front), *operations], middleware=[Middleware(Admission, front=front)])


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    message = f"{request.method} {request.scope['path']}: {error.detail}. /openapi.json lists the routes."
    response = error_response(ApiError(error.status_code, message), request.scope)
    response.headers.update(error.headers or {})
    return response


def _describe(app: FastAPI) -> dict[str, Any]:
    """The routes parse their own bodies, within limits, so FastAPI has to be told what those are."""
    document = get_openapi(title="quantserve", version="v1", routes=app.routes)
    references, schemas = models_json_schema(
        [(body, "validation") for body in BODIES.values()], ref_template="#/components/schemas/{model}"
    )
    document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    for path, body in BODIES.items():
        content = {"application/json": {"schema": references[body, "validation"]}}
        document["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
    return document
