from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable

from quantserve.engine.request import Output


class Mailbox:
    """Carries outputs from the engine's thread to the event loop, which one wake-up serves for a whole step."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._letters: deque[tuple[Callable[[Output], None], Output]] = deque()
        self._is_woken = False

    def post(self, reader: Callable[[Output], None], output: Output) -> None:
        self._letters.append((reader, output))
        if not self._is_woken:
            self._is_woken = True
            with contextlib.suppress(RuntimeError):  # the engine can outlive the loop
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_woken = False
        while self._letters:
            reader, output = self._letters.popleft()
            reader(output)
