"""Collectives among a stage's tensor ranks, and hand-over between stages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Group:
    """A rank's connections. The default is a rank on its own."""

    tensor: Any = None  # the process group of this stage's ranks, if there are several
    previous: int | None = None  # the ranks with this tensor index in the neighbouring stages
    following: int | None = None

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum a contiguous tensor over the stage, in place."""
        if self.tensor is not None:
            dist.all_reduce(x, group=self.tensor)
        return x

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Join each rank's columns, of which rank i has `widths[i]`."""
        if self.tensor is None:
            return x
        padded = F.pad(x, (0, max(widths) - x.shape[1])).contiguous()
        parts = [torch.empty_like(padded) for _ in widths]
        dist.all_gather(parts, padded, group=self.tensor)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def send_onward(self, x: Tensor) -> None:
        dist.send(x.contiguous(), self.following)

    def receive(self, into: Tensor) -> Tensor:
        dist.recv(into, self.previous)
        return into
