"""Child processes for work that holds the interpreter lock for long, or that may crash.

Calls are pickled straight into a socket. Large `bytes` and arrays are then copied only by the kernel, without the lock.
"""

from __future__ import annotations

import os
import pickle
import queue
import select
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from quantserve.errors import QuantServeError
from quantserve.heap import trim_heap

T = TypeVar("T")

_PROTOCOL = 5  # the first that does not copy an array
_MAIN = "from quantserve.api.children import serve; serve()"


class ChildDied(QuantServeError):
    """It could not start, or crashed or was killed during the call. The next call gets another."""


class _Child:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _MAIN],
                stdin=theirs.fileno(),
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,  # Ctrl-C is for the server, which drains first
            )

    def exchange(self, call: object) -> Any:
        try:
            _send(self._socket, call)
            return _receive(self._socket)
        except BaseException:
            self.close()  # half of a message may be left in the socket
            raise

    def close(self) -> None:
        self._socket.close()
        self.process.kill()
        self.process.wait()


_idle: queue.LifoQueue[_Child] = queue.LifoQueue()


def in_child(function: Callable[..., T], *arguments: Any) -> T:
    """Blocks. A child starts only when none is idle, so the callers' threads bound how many there are."""
    try:
        child = _take_child()
        result, error = child.exchange((function, arguments))
    except (OSError, EOFError, pickle.UnpicklingError):
        raise ChildDied from None
    _idle.put(child)
    if error is None:
        return result
    try:
        raise error
    finally:
        del error  # its traceback holds this frame, and so the arguments


def _take_child() -> _Child:
    with suppress(queue.Empty):
        while (child := _idle.get_nowait()).process.poll() is not None:
            child.close()
        return child
    return _Child()


def _send(connection: socket.socket, message: object) -> None:
    with connection.makefile("wb") as stream:
        pickle.dump(message, stream, _PROTOCOL)


def _receive(connection: socket.socket) -> Any:
    with connection.makefile("rb") as stream:
        return pickle.load(stream)


def serve() -> None:
    """A child's whole life."""
    parent = socket.socket(fileno=sys.stdin.fileno())
    threading.Thread(target=_exit_with, args=[parent], daemon=True).start()
    with suppress(ConnectionError, EOFError, pickle.UnpicklingError):
        while True:
            _send(parent, _outcome(*_receive(parent)))
            trim_heap()


def _outcome(function: Callable[..., T], arguments: tuple[Any, ...]) -> tuple[T | None, Exception | None]:
    try:
        return function(*arguments), None
    except Exception as error:
        if not isinstance(error, QuantServeError):
            error.add_note(traceback.format_exc())  # for the log: a traceback is not pickled
        error.__context__ = None
        return None, error.with_traceback(None)


def _exit_with(parent: socket.socket) -> None:
    """Even in the middle of a call, and even if the parent was killed."""
    hang_up = select.poll()
    hang_up.register(parent, select.POLLHUP)
    hang_up.poll()
    os._exit(0)
