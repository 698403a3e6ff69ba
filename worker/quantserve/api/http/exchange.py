"""One HTTP request from start to end: its key, its bounded body, its client leaving, and its errors."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection
from typing import TypeVar

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from quantserve.api.errors import ApiError
from quantserve.api.front import CLIENT_LEFT, CallContext, Front, choose_request_id, upload_deadline
from quantserve.api.http import anthropic, openai
from quantserve.api.http.framing import JsonReply
from quantserve.api.http.origins import OriginCheck
from quantserve.api.limits import check_size
from quantserve.api.offload import joined, parse_request
from quantserve.api.options import ServerOptions

T = TypeVar("T")

# The only routes that need no key. None may show a prompt, an answer or a verification text.
OPEN_PATHS = frozenset(
    {
        "/health",
        "/metrics",
        "/openapi.json",
        "/internal/live",
        "/internal/status",
        "/internal/demand",
        "/internal/usage",
    }
)


class Admission:
    """Middleware that guards every path but OPEN_PATHS. Routes use `request.state.call` and `parse_body`."""

    def __init__(self, app: ASGIApp, front: Front, named_paths: Collection[str] = ()) -> None:
        """Logs and metrics show only `named_paths`, since any other path is the client's own text."""
        self._app = app
        self._front = front
        self._named_paths = named_paths
        self._check_origin = OriginCheck(front.options.allowed_origins, front.options.host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        route = self._route_of(scope["path"])
        request_id = choose_request_id(headers.get("x-request-id", ""))
        reply = _Reply(send, request_id, self._front)
        if self._front.keys is None:
            try:
                self._check_origin(headers, on_loopback=self._front.on_loopback)
            except ApiError as error:
                self._front.record("http", route, error.status, 0, request_id)
                await error_response(error, scope)(scope, receive, reply.send)
                return
        if scope["path"] in OPEN_PATHS:
            await self._app(scope, receive, reply.send)
            if reply.status in (404, 405):  # probes and scrapes are not counted
                self._front.record("http", route, reply.status, 0, request_id)
            return
        try:
            async with self._front.call("http", route, headers, request_id, reply.headers) as call:
                limit = self._front.options.max_body_bytes
                scope["state"] = {"call": call, "body": await _read_body(headers, receive, limit)}
                watcher = asyncio.create_task(_notice_leaving(receive, call))
                try:
                    await self._app(scope, receive, reply.send)
                finally:
                    watcher.cancel()
                call.status = reply.status
        except ApiError as error:
            error.drop_tracebacks()
            if not reply.status:
                await error_response(error, scope)(scope, receive, reply.send)
            elif on_error := scope["state"].get("on_error"):
                await send({"type": "http.response.body", "body": on_error(error)})
        finally:
            scope.pop("state", None)  # an idle connection keeps its last scope

    def _route_of(self, path: str) -> str:
        route = "/v1/models" if path.startswith("/v1/models/") else path
        return route if route in self._named_paths else "other"


async def parse_body(request: Request, parse: Callable[[bytes, ServerOptions], T]) -> T:
    """Once: the body may be large, and must not stay in memory for as long as the request waits."""
    return await parse_request(parse, request.scope["state"].pop("body"), request.state.call.options)


class _Reply:
    def __init__(self, send: Send, request_id: str, front: Front) -> None:
        self._send = send
        self.headers = {"x-request-id": request_id, "request-id": request_id}
        self._front = front
        self.status = 0  # until the reply has begun

    async def send(self, message: Message) -> None:
        if not self.status:
            self.status = message["status"]
            ours = [(name.encode(), value.encode()) for name, value in self.headers.items()]
            closing = [(b"connection", b"close")] if self._front.leaving else []
            message["headers"] = [*message["headers"], *ours, *closing]
        await self._send(message)


def error_response(error: ApiError, scope: Scope) -> Response:
    body = anthropic.error_body(error) if anthropic.is_spoken(scope) else openai.error_body(error)
    response = JsonReply(body, error.status)
    if error.retry_after is not None:
        response.headers["retry-after"] = str(error.retry_after)
    if error.status == 500:
        response.headers["x-should-retry"] = "false"  # what another try could mend is a 503
    if error.status == 401:
        response.headers["www-authenticate"] = "Bearer"
    return response


async def _read_body(headers: Headers, receive: Receive, limit: int) -> bytes:
    pieces, size, more = [], 0, True
    announced = int(headers.get("content-length", 0))
    async with upload_deadline():
        while more and max(size, announced) <= limit:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise ApiError(CLIENT_LEFT, "The client left.")
            pieces.append(message.get("body", b""))
            size, more = size + len(pieces[-1]), message.get("more_body", False)
    check_size(max(size, announced), limit)
    return await joined(pieces)


async def _notice_leaving(receive: Receive, call: CallContext) -> None:
    await receive()  # the body has been read, so this can only be the disconnection
    call.interrupt(ApiError(CLIENT_LEFT, "The client left."))
