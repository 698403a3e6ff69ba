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
