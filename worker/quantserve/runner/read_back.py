"""Copy a step's results to the host, without waiting for them until they are asked for."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from quantserve.engine.step import StepResult
from quantserve.runner.upload import Pinned

_CPU = torch.device("cpu")  # quicker to compare with than a device's type is to read

Wait = Callable[[], StepResult]
"""Waits for a launched step. Only the last stage's result has anything in it."""


class ReadBack:
    def __init__(self, device: torch.device, buffers: defaultdict[int, list[Pinned]]) -> None:
        """`buffers` are the free ones for tokens, by length, which a rank keeps from step to step."""
        self.result = StepResult()
        self._device = device
        self._on_cpu = device == _CPU
        self._buffers = buffers
        self._readers: list[Callable[[], None]] = []

    def add_tokens(self, tokens: Tensor, count: int) -> None:
        if self._on_cpu:
            self.result.tokens = tokens.tolist()
            return
        free = self._buffers[count]
        pinned = free.pop() if free else Pinned(count)
        pinned.tensor.copy_(tokens, non_blocking=True)

        def read() -> None:
            self.result.tokens = pinned.array.tolist()
            free.append(pinned)

        self._readers.append(read)

    def add(self, read: Callable[..., None], *tensors: Tensor) -> None:
        """Have `read` called with the host's copies, to put them in the result. Calls keep their order."""
        if self._on_cpu:  # at once, since the kernels reuse their memory
            read(*tensors)
        else:
            self._readers.append(partial(read, *map(_start_copy, tensors)))

    def finish(self) -> Wait:
        """It waits for this step, even with nothing to read, and not for the next that may be queued behind it."""
        if self._on_cpu:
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
