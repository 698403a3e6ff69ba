"""A Server for a program whose main thread has other work."""

from __future__ import annotations

import asyncio
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any

import uvloop

from quantserve.api.backend import Backend
from quantserve.api.server import Server
from quantserve.waiting import take


class ServerThread:
    """Runs a Server on an event loop of its own. Its methods are the Server's, and block."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="server", daemon=True)

    def __enter__(self) -> ServerThread:
        self._thread.start()
        try:
            self._run(self.server.__aenter__())
        except BaseException:
            self._stop_loop()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._run(self.server.__aexit__())
        finally:
            self._stop_loop()

    def serve(self, backend: Backend) -> None:
        async def serve() -> None:
            self.server.serve(backend)

        self._run(serve())

    def drain(self, seconds: float, cut_short: Callable[[], bool] = lambda: False) -> None:
        self._run(self.server.drain(seconds, cut_short))

    def _run(self, work: Coroutine[Any, Any, Any]) -> None:
        finished: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        asyncio.run_coroutine_threadsafe(work, self._loop).add_done_callback(finished.put)
        take(finished).result()

    def _stop_loop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
