"""JSON and server-sent events, written in pieces so that a long reply does not stall the event loop."""

from __future__ import annotations

import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from quantserve.api.errors import ApiError
from quantserve.api.offload import pause

Json = dict[str, Any]

KEEP_ALIVE = b": keep-alive\n\n"
_SLICE_ITEMS = 1 << 15
_WRITE_BYTES = 1 << 19


class Encoded:
    """A value that is JSON already. `JsonReply` takes it in any place."""

    def __init__(self, *pieces: bytes) -> None:
        self.pieces = list(pieces)


class LongList(Encoded):
    """A list that is encoded as it grows."""

    def __init__(self) -> None:
        super().__init__(b"[", b"]")

    def extend(self, items: Sequence[Any]) -> None:
        for start in range(0, len(items), _SLICE_ITEMS):
            comma = b"," if len(self.pieces) > 2 else b""
            self.pieces.insert(-1, comma + to_json(list(items[start : start + _SLICE_ITEMS]))[1:-1])


def json_pieces(data: object) -> list[bytes]:
    encoded: list[Encoded] = []
    blank = secrets.token_hex(16)

    def leave_blank(value: Encoded) -> str:
        encoded.append(value)
        return blank

    first, *rest = to_json(data, fallback=leave_blank).split(to_json(blank))
    pieces = [first]
    for value, following in zip(encoded, rest, strict=True):
        pieces += [*value.pieces, following]
    return pieces


class JsonReply(Response):
    media_type = "application/json"

    def __init__(self, data: object, status: int = 200) -> None:
        self._pieces = json_pieces(data)
        self.status_code = status
        self.background = None
        self.init_headers({"content-length": str(sum(map(len, self._pieces)))})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        body = bytearray()
        for piece in self._pieces:
            if len(body) > _WRITE_BYTES:
                await send({"type": "http.response.body", "body": bytes(body), "more_body": True})
                body.clear()
                await pause()  # `send` waits only for a slow client
            body += piece
        await send({"type": "http.response.body", "body": bytes(body)})


class EventStream(Response):
    """If `chunks` fails or is interrupted, Admission ends the stream with what `on_error` gives."""

    media_type = "text/event-stream"

    def __init__(self, chunks: AsyncIterator[bytes], on_error: Callable[[ApiError], bytes]) -> None:
        self._chunks = chunks
        self._on_error = on_error
        self.status_code = 200
        self.background = None
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["state"]["on_error"] = self._on_error
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        async for chunk in self._chunks:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})


def event(data: object) -> bytes:
    return _data_line(to_json(data))


def named_event(data: Json) -> bytes:
    """An event that has its type for a name. It may hold `Encoded` values."""
    return b"event: %b\n%b" % (data["type"].encode(), _data_line(b"".join(json_pieces(data))))


def _data_line(line: bytes) -> bytes:
    # Some clients also end a line at these three, which JSON may leave bare.
    if not line.isascii():
        for character in "\x85\u2028\u2029":
            line = line.replace(character.encode(), b"\\u%04x" % ord(character))
    return b"data: %b\n\n" % line
