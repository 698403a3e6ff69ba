"""Tables with a row for each position: rotary angles, and the scale of queries."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from quantserve.models.describe.rope import QueryScaleSpec, RopeSpec
from quantserve_kernels.ops import Ops

PositionTable = Callable[[Tensor], Tensor]
"""From positions, [T] or [axes, T], to float32 rows."""


class Rope:
    """With a short context, that many rows come first, and a longer sequence's positions are counted from there."""

    def __init__(self, spec: RopeSpec, positions: int, ops: Ops) -> None:
        self.ops = ops
        self.table = torch.empty(spec.short_context + positions, 2 * len(spec.frequencies), device=ops.device)
        if spec.short_context:
            _fill(self.table[: spec.short_context], spec.short_frequencies)
        _fill(self.table[spec.short_context :], spec.frequencies)
        self.table.mul_(spec.magnitude)
        axes = spec.axes or (0,) * len(spec.frequencies)
        self.column_axes = torch.tensor(axes + axes, device=ops.device)
        self.query_scale = QueryScale(spec.query_scale, positions, ops) if spec.query_scale else None

    def __call__(self, positions: Tensor) -> Tensor:
        """[T, R]: R/2 cosines and then R/2 sines."""
        if positions.dim() == 1:
            return self.ops.take_rows(self.table, positions)
        return self.table.gather(0, positions[self.column_axes].T.long()).contiguous()


class QueryScale:
    def __init__(self, spec: QueryScaleSpec, positions: int, ops: Ops) -> None:
        self.ops = ops
        periods = torch.arange(positions, device=ops.device)[:, None] // spec.period
        self.table = 1 + spec.beta * periods.float().log1p()

    def __call__(self, positions: Tensor) -> Tensor:
        """[T, 1]."""
        return self.ops.take_rows(self.table, positions if positions.dim() == 1 else positions[0])


class StepRows(dict[PositionTable, Tensor]):
    """One step's rows of each table, which are looked up when the first layer asks for them."""

    def __init__(self, positions: Tensor) -> None:
        self.positions = positions

    def __missing__(self, table: PositionTable) -> Tensor:
        self[table] = table(self.positions)
        return self[table]


def _fill(table: Tensor, frequencies: tuple[float, ...]) -> None:
    """In place, since a table can take hundreds of megabytes."""
    cosines, sines = table.chunk(2, 1)
    positions = torch.arange(len(table), device=table.device)
    torch.mul(positions[:, None], torch.tensor(frequencies, device=table.device), out=sines)
    cosines.copy_(sines).cos_()
    sines.sin_()
