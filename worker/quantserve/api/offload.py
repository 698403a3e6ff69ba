"""Runs a request's heavy work where it cannot stall the event loop or the engine."""

from __future__ import annotations

import asyncio
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any, TypeVar

from quantserve.api.errors import ApiError
from quantserve.api.options import ServerOptions

T = TypeVar("T")

# The costliest request of each size holds the lock for about 10 ms.
_INLINE_BYTES = 16 << 10
_THREAD_BYTES = 256 << 10
_PROCESSES = 2  # so that one request cannot keep the others waiting
_SWITCH_SECONDS = 0.0005
_TURN_SECONDS = 0.01  # enough for the loop to serve everything that waited


class _Threads:
    """While a thread runs Python, a step of the engine waits out the switch interval dozens of times."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = 0
        self._usual_interval = sys.getswitchinterval()

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        self._count(1)
        try:
            return function(*arguments)
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            self._running += change
            sys.setswitchinterval(_SWITCH_SECONDS if self._running else self._usual_interval)


_threads = _Threads()


async def in_thread(function: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.to_thread(_threads.run, function, *arguments)


async def pause() -> None:
    """Between the pieces of a long job on the event loop. A mere yield would starve the engine's thread of the lock."""
    await asyncio.sleep(0.001)


async def in_turn(function: Callable[..., T], *arguments: Any) -> T:
    """One copy of a request, which holds the lock in any thread. If that took long, others go before the next."""
    began = time.monotonic()
    result = function(*arguments)
    if time.monotonic() - began > _TURN_SECONDS:
        await asyncio.sleep(_TURN_SECONDS)
    return result


class RequestReader:
    """A JSON or protobuf parser holds the interpreter lock until it is done, so a large request needs a process."""

    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self._pool: ProcessPoolExecutor | None = None  # until the first large request

    async def read(self, parse: Callable[[bytes, ServerOptions], T], raw: bytes) -> T:
        """`parse` and its result may be pickled, and the result must be cheap to unpickle."""
        if len(raw) <= _INLINE_BYTES:
            return parse(raw, self._options)
        if len(raw) <= _THREAD_BYTES:
            return await in_thread(parse, raw, self._options)
        pool = self._pool = self._pool or _new_pool()
        try:
            parsed = await asyncio.wrap_future(pool.submit(parse, raw, self._options))
        except BrokenExecutor:
            if self._pool is pool:
                self.close()
            message = "The process that parses large requests died, perhaps for lack of memory. Try again."
            raise ApiError(503, message, code="parser_failed", retry_after=1) from None
        await asyncio.sleep(_TURN_SECONDS)  # unpickling has held the lock
        return parsed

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
