"""Touch the rest of a CPU's KV cache in the background, so that its memory is taken before it is needed."""

from __future__ import annotations

import logging
import threading
import time
import weakref

from quantserve_kernels.ops import Ops

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.25


class CacheToucher:
    """It pauses after each page while steps run, since they need every core. So a busy rank finishes too, but later."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._in_step = False
        self._last_step = time.monotonic()

    def start(self) -> None:
        threading.Thread(target=_touch_all, args=(weakref.ref(self),), name="cache-toucher", daemon=True).start()

    def __enter__(self) -> None:
        """For a step."""
        self._in_step = True

    def __exit__(self, *_: object) -> None:
        self._last_step = time.monotonic()
        self._in_step = False

    @property
    def is_idle(self) -> bool:
        return not self._in_step and time.monotonic() - self._last_step > _PAUSE_SECONDS

    def touch_next(self) -> bool:
        return self._ops.touch_cache()


def _touch_all(owner: weakref.ref[CacheToucher]) -> None:
    """The reference is weak, so that a closed engine's memory is freed and this ends."""
    time.sleep(_PAUSE_SECONDS)
    while toucher := owner():
        if not toucher.touch_next():
            log.info("The KV cache is resident.")
            return
        is_idle = toucher.is_idle
        del toucher
        if not is_idle:
            time.sleep(_PAUSE_SECONDS)
