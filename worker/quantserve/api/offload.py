"""Runs a request's heavy work where it cannot stall the event loop or the engine."""

from __future__ import annotations

import asyncio
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from quantserve.api.children import ChildDied, in_child
from quantserve.api.errors import ApiError
from quantserve.api.options import ServerOptions

T = TypeVar("T")

# The costliest request of each size holds the lock for about 10 ms.
_INLINE_BYTES = 16 << 10
_THREAD_BYTES = 256 << 10
_JOINED_INLINE_BYTES = 1 << 20
_PROCESSES = 2  # so that one request cannot keep the others waiting
_SWITCH_SECONDS = 0.0005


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
_callers = ThreadPoolExecutor(_PROCESSES, "children")


async def in_thread(function: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.to_thread(_threads.run, function, *arguments)


async def pause() -> None:
    """Between the pieces of a long job on the event loop. A mere yield would starve the engine's thread of the lock."""
    await asyncio.sleep(0.001)


async def in_process(function: Callable[..., T], *arguments: Any) -> T:
    """The call and its result are pickled. Both must be cheap to unpickle, as `bytes` of any size are."""
    loop = asyncio.get_running_loop()
    try:
        return await loop.run_in_executor(_callers, _threads.run, in_child, function, *arguments)
    except ChildDied:
        message = "The process that parses large requests died, perhaps for lack of memory. Try again."
        raise ApiError(503, message, code="parser_failed", retry_after=1) from None


async def joined(pieces: Sequence[bytes]) -> bytes:
    """A long join lets go of the lock, so in a thread it keeps nobody waiting."""
    if sum(map(len, pieces)) <= _JOINED_INLINE_BYTES:
        return b"".join(pieces)
    return await in_thread(b"".join, pieces)


async def parse_request(parse: Callable[[bytes, ServerOptions], T], raw: bytes, options: ServerOptions) -> T:
    """A JSON or protobuf parser holds the interpreter lock until it is done, so a large request needs a process."""
    if len(raw) <= _INLINE_BYTES:
        return parse(raw, options)
    if len(raw) <= _THREAD_BYTES:
        return await in_thread(parse, raw, options)
    return await in_process(parse, raw, options)
