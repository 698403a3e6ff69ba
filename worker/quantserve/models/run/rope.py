"""The table of rotary angles."""

from __future__ import annotations

import torch
from torch import Tensor

from quantserve.models.describe.rope import RopeSpec
from quantserve_kernels.ops import Ops


def rotary_angles(spec: RopeSpec, positions: int, device: torch.device) -> Tensor:
    """float32 [positions, R]: R/2 cosines and then R/2 sines."""
    turned = torch.arange(positions, device=device)[:, None] * torch.tensor(spec.frequencies, device=device)
    return torch.cat([turned.cos(), turned.sin()], 1).mul_(spec.magnitude)


class Rope:
    def __init__(self, spec: RopeSpec, positions: int, ops: Ops) -> None:
        self.ops = ops
        self.table = rotary_angles(spec, positions, ops.device)
        self.axes = torch.tensor(2 * (spec.axes or (0,) * len(spec.frequencies)), device=ops.device)

    def __call__(self, positions: Tensor) -> Tensor:
        if positions.dim() == 1:
            return self.ops.take_rows(self.table, positions)
        return self.table.gather(0, positions[self.axes].T.long()).contiguous()
