"""Copy from the host to the device, without waiting for the work that is queued on it."""

from __future__ import annotations

from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


def upload(values: Any, dtype: torch.dtype | None, device: torch.device) -> Tensor:
    host = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda":
        return host.pin_memory().to(device, non_blocking=True)
    return host.to(device)


def upload_rows(values: np.ndarray, device: torch.device) -> list[Tensor]:
    """Each row of an array as a tensor, in one copy."""
    if device.type == "cpu":
        return [torch.from_numpy(row) for row in values]
    return list(upload(values, None, device))


class Column(NamedTuple):
    host: np.ndarray
    device: Tensor


class Pinned:
    """int32 host memory that a GPU copies to or from while the host goes on. Reusing it costs a step no allocation."""

    def __init__(self, *shape: int) -> None:
        self.tensor = torch.empty(shape, dtype=torch.int32, pin_memory=True)
        self.array = self.tensor.numpy()


class Staged:
    """int32 columns that every step fills anew, and their place on the device. Views of that are made only once."""

    def __init__(self, columns: int, length: int, device: torch.device) -> None:
        source = torch.zeros(columns, length, dtype=torch.int32)
        self.host = source.numpy()
        self.device = upload(source, None, device)  # the same memory, on a CPU
        self._pinned = None
        if device.type == "cuda":  # two, so that the next step can be sent while this one waits for its copy
            self._pinned = cycle([(Pinned(columns, length), torch.cuda.Event()) for _ in range(2)])
        self._padding = np.zeros_like(self.host)
        self._unnamed = iter(range(columns))

    def column(self, *, padding: int | np.ndarray) -> Column:
        """The next one."""
        number = next(self._unnamed)
        self._padding[number] = padding
        return Column(self.host[number], self.device[number])

    def clear(self) -> None:
        """Fill each column with its padding."""
        self.host[:] = self._padding

    def send(self) -> None:
        if self._pinned is None:
            return
        pinned, copied = next(self._pinned)
        if not copied.query():
            copied.synchronize()
        pinned.array[:] = self.host
        self.device.copy_(pinned.tensor, non_blocking=True)
        copied.record()
