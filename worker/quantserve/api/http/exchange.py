"""One HTTP request from start to end: its key, its bounded body, its client leaving, and its errors."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Collection

from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from quantserve.api.errors import ApiError
from quantserve.api.front import CLIENT_LEFT, CallContext, Front, choose_request_id
from quantserve.api.http.origins import OriginCheck
from quantserve.api.limits import check_size

# The only routes that need no key. None may show a prompt, an answer or a verification text.
OPEN_PATHS = frozenset(
    {"/health", "/metrics", "/openapi.json", "/internal/live", "/internal/status", "/internal/demand"}
)
_UPLOAD_SECONDS = 120


class Admission:
    """Middleware that guards every path but OPEN_PATHS. Routes use `request.state.call` and `take_body`."""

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
                await error_response(error)(scope, receive, reply.send)
                return
        if scope["path"] in OPEN_PATHS:
            await self._app(scope, receive, send)
            return
        try:
            async with self._front.call("http", route, headers.get("authorization", ""), request_id) as call:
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
            if reply.status:
                await send({"type": "http.response.body", "body": event(error.body())})
            else:
                await error_response(error)(scope, receive, reply.send)

    def _route_of(self, path: str) -> str:
        route = "/v1/models" if path.startswith("/v1/models/") else path
        return route if route in self._named_paths else "other"


def take_body(request: Request) -> bytes:
    """The body, once: it may be large, and must not stay in memory for as long as the request waits."""
    return request.scope["state"].pop("body")


class _Reply:
    def __init__(self, send: Send, request_id: str, front: Front) -> None:
        self._send = send
        self._request_id = request_id
        self._front = front
        self.status = 0  # until the reply has begun

    async def send(self, message: Message) -> None:
        if not self.status:
            self.status = message["status"]
            closing = [(b"connection", b"close")] if self._front.leaving else []
            message["headers"] = [*message["headers"], (b"x-request-id", self._request_id.encode()), *closing]
        await self._send(message)


class EventStream(Response):
    """Server-sent events. If `chunks` fails, Admission ends the stream with an error event."""

    media_type = "text/event-stream"

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks
        self.status_code = 200
        self.background = None
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        async for chunk in self._chunks:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


def event(data: object) -> bytes:
    line = to_json(data)
    # Some clients also end a line at these three, which JSON may leave bare.
    if not line.isascii():
        for character in "\x85\u2028\u2029":
            line = line.replace(character.encode(), b"\\u%04x" % ord(character))
    return b"data: %b\n\n" % line


def json_response(data: object, status: int = 200) -> Response:
    return Response(to_json(data), status, media_type="application/json")


def error_response(error: ApiError) -> Response:
    response = json_response(error.body(), error.status)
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
    try:
        async with asyncio.timeout(_UPLOAD_SECONDS):
            while more and max(size, announced) <= limit:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise ApiError(CLIENT_LEFT, "The client left.")
                pieces.append(message.get("body", b""))
                size, more = size + len(pieces[-1]), message.get("more_body", False)
    except TimeoutError:
        raise ApiError(408, f"The request did not arrive within {_UPLOAD_SECONDS} seconds.") from None
    check_size(max(size, announced), limit)
    return b"".join(pieces)


async def _notice_leaving(receive: Receive, call: CallContext) -> None:
    await receive()  # the body has been read, so this can only be the disconnection
    call.interrupt(ApiError(CLIENT_LEFT, "The client left."))
