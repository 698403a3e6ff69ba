"""Copy a step's results to the host, without waiting for them until they are asked for."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from quantserve.engine.step import StepResult

Wait = Callable[[], StepResult]
"""Waits for a launched step. Only the last stage's result has anything in it."""


class ReadBack:
    def __init__(self, device: torch.device) -> None:
        self.result = StepResult()
        self._device = device
        self._readers: list[Callable[[], None]] = []

    def add(self, read: Callable[..., None], *tensors: Tensor) -> None:
        """Have `read` called with the host's copies, to put them in the result. Calls keep their order."""
        if self._device.type == "cpu":  # at once, since the kernels reuse their memory
            read(*tensors)
        else:
            self._readers.append(partial(read, *map(_start_copy, tensors)))

    def finish(self) -> Wait:
        """It waits for this step, even with nothing to read, and not for the next that may be queued behind it."""
        if self._device.type == "cpu":
            return lambda: self.result
        copied = torch.cuda.Event()
        copied.record()

        def wait() -> StepResult:
            torch.cuda.set_device(self._device)  # or a new thread would open a context on GPU 0
            began = time.perf_counter()
            copied.synchronize()
            self.result.kernel_seconds = time.perf_counter() - began  # launching them was the host's time
            for read in self._readers:
                read()
            return self.result

        return wait


def _start_copy(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
