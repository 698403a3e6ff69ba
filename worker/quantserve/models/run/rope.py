"""The table of rotary angles."""

from __future__ import annotations

import torch
from torch import Tensor

from quantserve.models.describe.rope import RopeSpec
from quantserve_kernels.ops import Ops


class Rope:
    def __init__(self, spec: RopeSpec, positions: int, ops: Ops) -> None:
        self.ops = ops
        frequencies = torch.tensor(spec.frequencies, device=ops.device)
        radians = torch.arange(positions, device=ops.device)[:, None] * frequencies
        self.table = torch.cat([radians.cos(), radians.sin()], 1).mul_(spec.magnitude)
        axes = spec.axes or (0,) * len(spec.frequencies)
        self.column_axes = torch.tensor(axes + axes, device=ops.device)

    def __call__(self, positions: Tensor) -> Tensor:
        """float32 [T, R]: R/2 cosines and then R/2 sines, for positions [T] or [axes, T]."""
        if positions.dim() == 1:
            return self.ops.take_rows(self.table, positions)
        return self.table.gather(0, positions[self.column_axes].T.long()).contiguous()


class StepAngles(dict[Rope, Tensor]):
    """One step's rows of each table, which are looked up when the first layer asks for them."""

    def __init__(self, positions: Tensor) -> None:
        self.positions = positions

    def __missing__(self, rope: Rope) -> Tensor:
        self[rope] = rope(self.positions)
        return self[rope]
