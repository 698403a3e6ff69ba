"""One HTTP connection. uvicorn times only the gap between requests, so a silent client could stay for ever."""

from __future__ import annotations

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from quantserve.api.front import Front, choose_request_id

IDLE_SECONDS = 620  # longer than load balancers keep a connection, so that it is they who close it
HEADER_SECONDS = 60


class Connection(HttpToolsProtocol):
    """It ends when a request's headers take HEADER_SECONDS, or when the client reads nothing for IDLE_SECONDS."""

    def __init__(self, front: Front, **settings: Any) -> None:
        super().__init__(**settings)
        self._front = front
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer("headers", HEADER_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        for name in list(self._timers):
            self._stop_timer(name)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.cycle is None or self.cycle.response_complete:  # any byte stops uvicorn's own timer
            self._start_timer("headers", HEADER_SECONDS)
        super().data_received(data)

    def on_headers_complete(self) -> None:
        self._stop_timer("headers")
        super().on_headers_complete()

    def pause_writing(self) -> None:
        self._start_timer("reading", IDLE_SECONDS)
        super().pause_writing()

    def resume_writing(self) -> None:
        self._stop_timer("reading")
        super().resume_writing()

    def send_400_response(self, msg: str) -> None:
        self._front.record("http", "other", 400, 0, choose_request_id(""))
        super().send_400_response(msg)

    def _start_timer(self, name: str, seconds: float) -> None:
        if name not in self._timers:
            self._timers[name] = self.loop.call_later(seconds, self.transport.abort)

    def _stop_timer(self, name: str) -> None:
        if timer := self._timers.pop(name, None):
            timer.cancel()
