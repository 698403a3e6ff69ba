from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable

from quantserve.engine.messages import Output


class Mailbox:
    """Carries outputs from the engine's thread to the event loop, which one wake-up serves for a whole step."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.readers: dict[int, Callable[[Output], None]] = {}  # by request id

    def post(self, outputs: list[Output]) -> None:
        with contextlib.suppress(RuntimeError):  # the engine can outlive the loop
            self._loop.call_soon_threadsafe(self._deliver, outputs)

    def _deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            if reader := self.readers.get(output.request_id):
                reader(output)
