"""Waits that a signal can always end."""

import queue
from contextlib import suppress
from typing import TypeVar

_Item = TypeVar("_Item")
_WAKE_SECONDS = 0.1


def take(source: queue.SimpleQueue[_Item]) -> _Item:
    """`source.get()` for the main thread.

    Python runs a signal's handler when that thread next wakes, so a signal that lands just before a wait with no
    timeout goes unheard until the wait ends.
    """
    while True:
        with suppress(queue.Empty):
            return source.get(timeout=_WAKE_SECONDS)
