"""Copy from the host to the device, without waiting for the work that is queued on it."""

from __future__ import annotations

from typing import Any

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


class Staged:
    """An int32 array that every step fills anew, and its place on the device. Views of that are made only once."""

    def __init__(self, rows: int, columns: int, device: torch.device) -> None:
        self._source = torch.zeros(rows, columns, dtype=torch.int32)
        self.host = self._source.numpy()
        self.device = upload(self._source, None, device)  # the same memory, on a CPU
        self._is_apart = device.type == "cuda"

    def send(self) -> None:
        if self._is_apart:
            # Pinning makes a copy, so the next step can be written before this one has been sent.
            self.device.copy_(self._source.pin_memory(), non_blocking=True)
