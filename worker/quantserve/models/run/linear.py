"""Linear layers and embeddings over packed weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from quantserve.collectives import Group
from quantserve.models.adapters.slots import AdaptedLayer
from quantserve_kernels.activations import Activation, ClampedSwiglu
from quantserve_kernels.grouped import Grouping
from quantserve_kernels.ops import Ops, Packed


@dataclass(frozen=True)
class Part:
    """Consecutive outputs of a layer that share a packing."""

    ops: Ops  # the reference, if the backend declined this weight
    weight: Packed
    outputs: slice
    bias: Tensor | None = None

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return self.ops.linear(x, self.weight, self.bias, out)


@dataclass(frozen=True)
class Hadamard:
    """The rotation of a layer's input. It mixes columns, so ranks that split them must first share theirs."""

    ops: Ops
    group: Group
    size: int
    columns: range
    column_widths: tuple[int, ...]

    def __call__(self, x: Tensor) -> Tensor:
        if all(width % self.size == 0 for width in self.column_widths):
            return self.ops.hadamard(x, self.size)
        whole = self.ops.hadamard(self.group.all_gather(x, self.column_widths), self.size)
        return whole[:, self.columns.start : self.columns.stop]


@dataclass(frozen=True)
class Linear:
    """One or more matrices that read the same input, and write their outputs side by side."""

    ops: Ops
    width: int
    branches: Sequence[tuple[Hadamard | None, Sequence[Part]]]
    low_rank: Sequence[tuple[Part, Part]] = ()  # the checkpoint's own
    adapt: AdaptedLayer | None = None

    def __call__(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        out = self.ops.empty(len(x), self.width, dtype)
        whole = slice(0, self.width)
        for rotate, parts in self.branches:
            inputs = rotate(x) if rotate else x
            for part in parts:
                # Most layers have one part, and a view takes several microseconds.
                part(inputs, out if part.outputs == whole else out[:, part.outputs])
        for down, up in self.low_rank:
            self.ops.add(out[:, up.outputs], up(down(x)))
        if self.adapt:
            self.adapt(x, out)
        return out

    def top(self, x: Tensor, count: int) -> Tensor:
        """Each row's `count` largest outputs in their places, as float32. The others may be -inf."""
        match self.branches:
            case [(None, parts)] if not self.low_rank and not self.adapt:
                out = self.ops.empty(len(x), self.width, torch.float32)
                for part in parts:
                    part.ops.top_linear(x, part.weight, part.bias, out, part.outputs, count)
                return out
        return self(x, torch.float32)

    def gated(self, x: Tensor, activation: Activation | ClampedSwiglu) -> Tensor:
        """The first half of the outputs, activated, times the second."""
        is_plain = not self.low_rank and not (self.adapt and self.adapt.is_active)
        match self.branches:
            case [(None, [part])] if part.ops is self.ops and is_plain:
                return self.ops.gated_linear(x, part.weight, part.bias, activation)
        return self.ops.activate(activation, *self(x).chunk(2, 1))


@dataclass(frozen=True)
class GroupedLinear:
    ops: Ops  # the reference, if the backend declined one of the matrices
    group: Packed

    def __call__(self, x: Tensor, grouping: Grouping) -> Tensor:
        return self.ops.grouped_linear(x, self.group, grouping)


@dataclass(frozen=True)
class Embedding:
    """This rank's rows of the table. Other ids give zeros, so the sum over ranks is the lookup."""

    ops: Ops
    group: Group
    table: Tensor
    first_id: int
    row_scale: Tensor | None = None

    def __call__(self, ids: Tensor) -> Tensor:
        return self.group.all_reduce(self.ops.embed(ids, self.table, self.first_id, self.row_scale))


@dataclass(frozen=True)
class PackedEmbedding:
    """As `Embedding`, for a quantized table. Its parts also serve a tied head."""

    ops: Ops
    group: Group
    parts: Sequence[Part]
    first_id: int

    def __call__(self, ids: Tensor) -> Tensor:
        total, *others = (
            self.ops.embed_packed(ids, part.weight, self.first_id + part.outputs.start) for part in self.parts
        )
        for rows in others:
            self.ops.add(total, rows)
        return self.group.all_reduce(total)
