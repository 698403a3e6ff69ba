"""The one weight type that every checkpoint format decodes to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np
import torch
from torch import Tensor

from quantserve_kernels.host_memory import Recycler

_SMALLEST_RECYCLED_JOIN = 16 << 20  # malloc reuses less by itself, and a backend that keeps a join keeps whole pages


class Codes(Enum):
    """What a code stands for, so that a kernel can decode it without reading the table."""

    INTEGER = "integer"  # code - 2 ** (bits - 1)
    LOOKUP = "lookup"  # any 16 values: NF4, and bitsandbytes' FP4
    E2M1 = "e2m1"
    E4M3 = "e4m3"


def standard_table(kind: Codes, bits: int) -> Tensor:
    """The float32 value of each code, for every kind but LOOKUP."""
    if kind is Codes.INTEGER:
        return torch.arange(2**bits, dtype=torch.float32) - 2 ** (bits - 1)
    if kind is Codes.E2M1:
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        return torch.cat([magnitudes, -magnitudes])
    if kind is Codes.E4M3:
        return torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    raise ValueError("a lookup table comes from the checkpoint")


@dataclass(frozen=True)
class ActivationScheme:
    """How the checkpoint's maker meant inputs to be rounded. Kernels are free to ignore it."""

    dtype: torch.dtype  # int8 or float8_e4m3fn
    group_size: int | None = None  # per token and this many inputs


@dataclass(frozen=True, eq=False)
class QuantWeight:
    """`W[n,k] = ((table[codes[n,k]] - zeros[n,g]) * scales[n,g] + offsets[n,g]) * row_scale[n]`.

    Column k is in group g.
    It exists only between a format and a kernel's packing, so it spends a byte on each code.
    """

    codes: Tensor  # uint8 [N, K]
    bits: int  # 4 or 8, and for integers also 5 or 6; other integers are widened
    kind: Codes
    table: Tensor  # float32 [2 ** bits]
    scales: Tensor  # [N, groups], in the stored dtype
    group_size: int  # the last group may be short
    group_index: Tensor | None = None  # int64 [K]: overrides k // group_size (act-order, cut groups)
    zeros: Tensor | None = None  # int8 [N, groups], INTEGER only
    offsets: Tensor | None = None  # float [N, groups], INTEGER only, and never beside `zeros`
    row_scale: Tensor | None = None  # float32 [N]
    activations: ActivationScheme | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1]

    def column_groups(self) -> Tensor:
        if self.group_index is not None:
            return self.group_index
        return torch.arange(self.shape[1], device=self.codes.device) // self.group_size

    def dequantize(self) -> Tensor:
        """The float32 matrix."""
        if self.kind is Codes.INTEGER:
            signed = (self.codes - 2 ** (self.bits - 1)).view(torch.int8)  # it wraps, and bytes take the least time
            weight = signed.to(torch.float32, memory_format=torch.contiguous_format)
        else:
            weight = self.table.index_select(0, self.codes.flatten().int()).view(self.shape)
        # Whole, consecutive groups take their values by broadcasting, which is several times faster than a gather.
        is_regular = self.group_index is None and self.shape[1] == self.scales.shape[1] * self.group_size
        grouped = weight.unflatten(1, (-1, self.group_size)) if is_regular else weight

        def spread(values: Tensor) -> Tensor:
            return values.float()[:, :, None] if is_regular else values.float().index_select(1, self.column_groups())

        if self.zeros is not None:
            grouped -= spread(self.zeros)
        grouped *= spread(self.scales)
        if self.offsets is not None:
            grouped += spread(self.offsets)
        return weight if self.row_scale is None else weight.mul_(self.row_scale[:, None])

    def to(self, device: torch.device) -> QuantWeight:
        moved = {name: value.to(device) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **moved)  # type: ignore[arg-type]

    def widened(self) -> QuantWeight:
        """The same integers as 8-bit codes."""
        codes = self.codes + (128 - 2 ** (self.bits - 1))
        return replace(self, bits=8, codes=codes, table=standard_table(Codes.INTEGER, 8))

    def regular(self, multiple: int) -> tuple[QuantWeight, Tensor | None]:
        """The same product with whole, consecutive groups whose size divides by `multiple`.

        Also returns, unless it is the identity, the input column that each new column reads. Padding
        reads column -1, for which the kernel must supply a zero.
        """
        columns = self.shape[1]
        if self.group_index is None and self.group_size % multiple == 0 and columns % self.group_size == 0:
            return self, None
        groups = self.column_groups()
        counts = torch.bincount(groups, minlength=self.scales.shape[1])
        size = self._cheapest_group_size(counts, multiple)
        pieces = -(-counts // size)
        order = groups.argsort(stable=True)
        padding_before = (pieces * size - counts).cumsum(0) - (pieces * size - counts)
        source = order.new_full((int(pieces.sum()) * size,), -1)
        source[torch.arange(columns, device=order.device) + padding_before[groups[order]]] = order
        unmoved = len(source) == columns and bool((source.diff() == 1).all())
        old_group = torch.repeat_interleave(pieces)
        weight = replace(
            self,
            codes=self.codes if unmoved else self.codes.index_select(1, source.clamp(min=0)),
            scales=self.scales.index_select(1, old_group),
            zeros=None if self.zeros is None else self.zeros.index_select(1, old_group),
            offsets=None if self.offsets is None else self.offsets.index_select(1, old_group),
            group_size=size,
            group_index=None,
        )
        return weight, None if unmoved else source

    def _cheapest_group_size(self, counts: Tensor, multiple: int) -> int:
        """Small groups repeat scales and large ones need padding: take the fewest bits a row."""
        sizes = torch.arange(multiple, int(counts.max()) + multiple, multiple, device=counts.device)
        pieces = (-(-counts // sizes[:, None])).sum(1)
        return int(sizes[(pieces * (sizes * self.bits + 8 * self.scales.element_size())).argmin()])


Weight = QuantWeight | Tensor
"""A matrix [N outputs, K inputs]; a plain tensor is an unquantized one."""


def _per_row_fields(weight: QuantWeight) -> list[str]:
    names = ("codes", "scales", "zeros", "offsets", "row_scale")
    return [name for name in names if getattr(weight, name) is not None]


def can_stack(a: Weight, b: Weight) -> bool:
    """Whether two matrices that read the same input can become one, with nothing lost."""
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor) and a.dtype == b.dtype
    return (
        (a.bits, a.kind, a.group_size, a.activations) == (b.bits, b.kind, b.group_size, b.activations)
        and (a.scales.dtype, a.scales.shape[1]) == (b.scales.dtype, b.scales.shape[1])
        and _per_row_fields(a) == _per_row_fields(b)
        and (a.kind is not Codes.LOOKUP or torch.equal(a.table, b.table))
        and a.shape[1] == b.shape[1]
        and (a.group_index is b.group_index is None or torch.equal(a.column_groups(), b.column_groups()))
    )


def stack(parts: Sequence[Weight], memory: Recycler) -> Weight:
    """Join matrices along their outputs. Each pair must satisfy `can_stack`."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, Tensor):
        return _joined([part for part in parts if isinstance(part, Tensor)], memory)
    joined = {name: _joined([getattr(part, name) for part in parts], memory) for name in _per_row_fields(first)}
    return replace(first, **joined)  # type: ignore[arg-type]


def _joined(parts: list[Tensor], memory: Recycler) -> Tensor:
    """Faults would take a copy several times as long in torch's small pages, or in new memory each time."""
    first = parts[0]
    if not first.is_cpu:
        return torch.cat(parts)
    size = sum(part.nbytes for part in parts)
    is_small = size < _SMALLEST_RECYCLED_JOIN
    out = torch.from_numpy(np.empty(size, np.uint8)) if is_small else memory.take(1, size, torch.uint8)
    return torch.cat(parts, out=out.view(first.dtype).view(-1, *first.shape[1:]))
