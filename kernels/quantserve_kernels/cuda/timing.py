"""Time short GPU work without counting the host's share."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

import torch

BEYOND_CACHE = 192 * 2**20  # reading this many bytes in turn leaves none of them in any GPU's L2
_HOLD_CYCLES = 400_000  # for each call: about 0.2 ms, longer than the host takes to queue it
NOTABLE = 1.1  # a smaller ratio between two times is not worth a warning, a library, or a loss of precision

Timer = Callable[[torch.device, Sequence[Callable[[], object]]], float]


def seconds_each(device: torch.device, calls: Sequence[Callable[[], object]], rounds: int = 3) -> float:
    """The best round's mean. The GPU is kept waiting until a round is queued, so it runs without gaps."""
    return min(_round(device, calls) for _ in range(rounds)) / len(calls)


def _round(device: torch.device, calls: Sequence[Callable[[], object]]) -> float:
    if device.type != "cuda":
        began = time.perf_counter()
        for call in calls:
            call()
        return time.perf_counter() - began
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(_HOLD_CYCLES * len(calls))
    start.record()
    for call in calls:
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000
