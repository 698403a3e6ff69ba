"""Parses and checks requests where they cannot stall the event loop.

A JSON or protobuf parser holds the interpreter lock until it is done, so for a large request a thread is no help.
"""

from __future__ import annotations

import asyncio
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import TypeVar

from quantserve.api.errors import ApiError
from quantserve.api.options import ServerOptions

T = TypeVar("T")

# The costliest request of each size holds the lock for about 10 ms.
_INLINE_BYTES = 16 << 10
_THREAD_BYTES = 256 << 10
_PROCESSES = 2  # so that one request cannot keep the others waiting


class RequestReader:
    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self._pool: ProcessPoolExecutor | None = None  # until the first large request

    async def read(self, parse: Callable[[bytes, ServerOptions], T], raw: bytes) -> T:
        """`parse` and its result may be pickled, and the result must be cheap to unpickle."""
        if len(raw) <= _INLINE_BYTES:
            return parse(raw, self._options)
        if len(raw) <= _THREAD_BYTES:
            return await asyncio.to_thread(parse, raw, self._options)
        pool = self._pool = self._pool or _new_pool()
        try:
            return await asyncio.wrap_future(pool.submit(parse, raw, self._options))
        except BrokenExecutor:
            if self._pool is pool:
                self.close()
            message = "The process that parses large requests died, perhaps for lack of memory. Try again."
            raise ApiError(503, message, code="parser_failed", retry_after=1) from None

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(wait=False, cancel_futures=True)
            self._pool = None


def _new_pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(_PROCESSES, multiprocessing.get_context("spawn"), initializer=_follow_parent)


def _follow_parent() -> None:
    """End when the server does, even if that is killed, and not sooner: Ctrl-C reaches every process."""

    def wait() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()
