"""Collectives among a stage's tensor ranks, and hand-over between stages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Group:
    """A rank's connections. The default is a rank on its own."""

    tensor: Any = None  # a torch.distributed backend over this stage's ranks
    pipeline: Any = None  # one over the ranks that have this tensor index, ordered by stage

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum a contiguous tensor over the stage, in place."""
        if self.tensor is not None:
            self.tensor.allreduce([x]).wait()
        return x

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Join each rank's columns, of which rank i has `widths[i]`."""
        if self.tensor is None:
            return x
        padded = F.pad(x, (0, max(widths) - x.shape[1])).contiguous()
        parts = [torch.empty_like(padded) for _ in widths]
        self.tensor.allgather([parts], [padded]).wait()
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def send_onward(self, x: Tensor) -> None:
        self.pipeline.send([x.contiguous()], self.pipeline.rank() + 1, 0).wait()

    def receive(self, into: Tensor) -> Tensor:
        self.pipeline.recv([into], self.pipeline.rank() - 1, 0).wait()
        return into
