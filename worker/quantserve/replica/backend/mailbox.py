"""Hands each of the engine's outputs to the reader of its request, on the caller's thread."""

from __future__ import annotations

import asyncio
import contextlib
import queue
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

from quantserve.engine.messages import Output, Request, TokenEngine
from quantserve.waiting import take

OutputReader = Callable[[Output], bool]
"""Takes one output, and returns whether it needs no more."""


class Mailbox(ABC):
    def __init__(self, engine: TokenEngine) -> None:
        self._engine = engine
        self._readers: dict[int, OutputReader] = {}  # by request id

    def submit(self, request: Request, read: OutputReader) -> None:
        self._readers[request.id] = read
        self._engine.submit(request, self._post)

    def cancel(self, request_id: int) -> None:
        if self._readers.pop(request_id, None) is not None:
            self._engine.cancel(request_id)

    @abstractmethod
    def _post(self, outputs: list[Output]) -> None:
        """Called on the engine's thread, once a step."""

    def _deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            read = self._readers.get(output.request_id)
            if read is None or not read(output):
                continue
            if output.finish_reason:
                self._readers.pop(output.request_id, None)
            else:
                self.cancel(output.request_id)  # the engine knows nothing of stop strings


class AsyncMailbox(Mailbox):
    """For the running event loop, which wakes once for a whole step."""

    def __init__(self, engine: TokenEngine) -> None:
        super().__init__(engine)
        self._loop = asyncio.get_running_loop()

    def _post(self, outputs: list[Output]) -> None:
        with contextlib.suppress(RuntimeError):  # the engine can outlive the loop
            self._loop.call_soon_threadsafe(self._deliver, outputs)


class BlockingMailbox(Mailbox):
    """For a thread that waits. Leaving its `with` block, as on an error or Ctrl-C, cancels what still runs."""

    def __init__(self, engine: TokenEngine) -> None:
        super().__init__(engine)
        self._steps: queue.SimpleQueue[list[Output]] = queue.SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for request_id in list(self._readers):
            self.cancel(request_id)

    def wait_for_step(self) -> None:
        self._deliver(take(self._steps))

    def wait_for_all(self) -> None:
        while self._readers:
            self.wait_for_step()

    def _post(self, outputs: list[Output]) -> None:
        self._steps.put(outputs)
