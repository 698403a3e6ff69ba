"""Choose how the kernels will read a weight, and have them lay it out (csrc/kernels/pack.h)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from quantserve_kernels.cpu import operands
from quantserve_kernels.cpu.processor import TYPES, Argument, Call, Processor
from quantserve_kernels.grouped import Member
from quantserve_kernels.host_memory import Slabs, round_up
from quantserve_kernels.ops import Declined
from quantserve_kernels.weight import Codes, QuantWeight

PANEL = 16  # columns of a dense matrix that the kernels take at once
BLOCK = 32  # inputs that share an int8 scale; half as many where a weight's groups demand it
SPAN = 256  # inputs whose factored or ten-bit scales share a header

_LARGEST_FACTORING_ERROR = 2**-11  # of a tile's scales, as a root mean square: what float16 may lose

_NO_QUANTIZED_WEIGHT = (0,) * 17
_NO_DENSE_WEIGHT = (0,) * 4


@dataclass(frozen=True, eq=False)
class PackedWeight:
    shape: tuple[int, int]
    kernel: str
    fields: tuple[Argument, ...]  # of the C struct that describes it
    is_split: bool = False  # so `top_linear` takes it

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self.fields if isinstance(field, Tensor))


@dataclass(frozen=True, eq=False)
class PackedGroup:
    shape: tuple[int, int]
    members: Tensor  # the structs of csrc/kernels/grouped.h
    count: int
    nbytes: int


@dataclass(frozen=True, eq=False)
class PackedHeads:
    shape: tuple[int, int, int]
    fields: tuple[Argument, ...]  # the first head's `DenseWeight`
    nbytes: int


class Coding(IntEnum):
    NIBBLES = 0
    SMALL_TABLE = 1
    WIDE_TABLE = 2
    BYTES = 3
    FIVE_BITS = 4
    SIX_BITS = 5
    SPLIT_BYTES = 6


class Origin(IntEnum):
    SYMMETRIC = 0
    ZEROS = 1
    OFFSETS = 2


class ScaleLayout(IntEnum):
    WHOLE = 0
    FACTORED = 1
    TEN_BITS = 2


_CODE_BITS = {Coding.BYTES: 8, Coding.SPLIT_BYTES: 8, Coding.FIVE_BITS: 5, Coding.SIX_BITS: 6}  # the others have 4
_NARROW_CODINGS = {4: Coding.NIBBLES, 5: Coding.FIVE_BITS, 6: Coding.SIX_BITS}


class _Decoding(NamedTuple):
    """How codes become integers, and the factor that turns those back into the table's values."""

    coding: Coding
    excess: int = 0
    table: Tensor | None = None
    factor: float = 1.0
    is_mixed: bool = False


class _Groups(NamedTuple):
    """The scales, and the zero points or offsets, as the kernels read them."""

    origin: Origin
    scale_dtype: torch.dtype
    scales: Tensor | None = None
    origins: Tensor | None = None
    layout: ScaleLayout = ScaleLayout.WHOLE  # if factored, `scales` has the bytes of both, tile by tile

    def row_bytes(self, inputs: int, group_size: int) -> int:
        count, size = inputs // group_size, self.scale_dtype.itemsize
        kinds = 2 if self.origin is Origin.OFFSETS else 1
        if self.layout is ScaleLayout.TEN_BITS:
            return size + count + size * math.ceil(inputs / SPAN)
        if self.layout is ScaleLayout.FACTORED:
            return kinds * (count + size * inputs // SPAN)
        if self.origin is Origin.ZEROS:
            return count * (size + 1)
        return kinds * count * size


class Packer:
    def __init__(self, processor: Processor, slabs: Slabs) -> None:
        self._processor = processor
        self._slabs = slabs

    def dense(self, weight: Tensor) -> PackedWeight:
        outputs, inputs = weight.shape
        panels = self._slabs.take(round_up(outputs, PANEL) * inputs * weight.element_size())
        fields = (panels, outputs, inputs, TYPES[weight.dtype])
        self._processor.call(Call("pack_dense", (*fields, weight.contiguous())))
        return PackedWeight((outputs, inputs), "dense_linear", fields)

    def heads(self, weight: Tensor) -> PackedHeads:
        heads, outputs, inputs = weight.shape
        whole_panels = torch.nn.functional.pad(weight, (0, 0, 0, -outputs % PANEL))
        packed = self.dense(whole_panels.flatten(0, 1))
        fields = (packed.fields[0], outputs, inputs, TYPES[weight.dtype])
        return PackedHeads((heads, outputs, inputs), fields, packed.nbytes)

    def group(self, members: Sequence[Member[PackedWeight]], shape: tuple[int, int]) -> PackedGroup:
        structs = self._processor.structs([_member_fields(member, shape) for member in members])
        return PackedGroup(shape, structs, len(members), sum(member.weight.nbytes for member in members))

    def rounded(self, weight: Tensor) -> PackedWeight:
        """A float head as int8 by blocks. Its inputs must be whole blocks."""
        shape = (weight.shape[0], weight.shape[1])
        return PackedWeight(shape, "quantized_linear", self._round(weight, Coding.SPLIT_BYTES), is_split=True)

    def quantized(self, weight: QuantWeight) -> PackedWeight:
        shape = weight.shape
        if weight.kind is Codes.LOOKUP and weight.bits != 4:
            raise Declined("a lookup table must have 16 entries")
        block = _block_for(weight)
        weight, order = weight.regular(block)
        columns = None if order is None else order.int()
        row_scale = None if weight.row_scale is None else weight.row_scale.float().contiguous()
        if weight.kind is Codes.E4M3:  # no CPU multiplies these; int8 by blocks is several times finer than they are
            values, factors = weight.codes.view(torch.float8_e4m3fn), weight.scales.float().contiguous()
            return PackedWeight(
                shape, "quantized_linear", self._round(values, Coding.BYTES, factors, columns, row_scale)
            )

        if not _has_kernel(weight, block):
            weight = weight.widened()
        decoding = _decoding(weight)
        groups = self._factored(weight, block, decoding.excess) or _groups(weight, block)
        fields = self._fields(weight.shape, weight.group_size, block, decoding, groups, columns, row_scale)
        self._processor.call(
            Call("pack_quantized", (*fields, weight.codes.contiguous(), groups.scales, groups.origins))
        )
        return PackedWeight(shape, "quantized_linear", fields)

    def _factored(self, weight: QuantWeight, block: int, excess: int) -> _Groups | None:
        """A K-quant's scales as bytes. None for scales that bytes would round."""
        outputs, inputs = weight.shape
        is_like_k_quant = weight.scales.dtype == torch.float32 and weight.zeros is None and weight.bits < 8
        if not is_like_k_quant or weight.group_size != block or inputs % SPAN:
            return None
        offsets = None if weight.offsets is None else weight.offsets.float().contiguous()
        origin = Origin.SYMMETRIC if offsets is None else Origin.OFFSETS
        groups = _Groups(origin, torch.float16, layout=ScaleLayout.FACTORED)
        rows = round_up(outputs, self._processor.tile_width)
        factored = torch.empty(rows * groups.row_bytes(inputs, weight.group_size), dtype=torch.uint8)
        errors = torch.empty(rows // self._processor.tile_width, dtype=torch.float32)
        layout = (outputs, inputs, weight.group_size, excess)
        self._processor.call(Call("factor_groups", (factored, errors, weight.scales.contiguous(), offsets, *layout)))
        if not (errors <= _LARGEST_FACTORING_ERROR**2).all():
            return None
        return groups._replace(scales=factored)

    def _round(
        self,
        values: Tensor,
        coding: Coding,
        factors: Tensor | None = None,
        columns: Tensor | None = None,
        row_scale: Tensor | None = None,
    ) -> tuple[Argument, ...]:
        shape, groups = (values.shape[0], values.shape[1]), 1 if factors is None else factors.shape[1]
        decoding = _Decoding(coding, factor=1 / BLOCK, is_mixed=True)
        fields = self._fields(
            shape, BLOCK, BLOCK, decoding, _Groups(Origin.SYMMETRIC, torch.bfloat16), columns, row_scale
        )
        self._processor.call(Call("pack_rounded", (*fields, values.contiguous(), TYPES[values.dtype], factors, groups)))
        return fields

    def _fields(
        self,
        shape: tuple[int, int],
        group_size: int,
        block: int,
        decoding: _Decoding,
        groups: _Groups,
        columns: Tensor | None,
        row_scale: Tensor | None,
    ) -> tuple[Argument, ...]:
        """A `QuantizedWeight` whose tiles are still to be filled."""
        outputs, inputs = shape
        coding, excess, table, factor, is_mixed = decoding
        row_bytes = inputs * _CODE_BITS.get(coding, 4) // 8 + groups.row_bytes(inputs, group_size)
        tiles = self._slabs.take(round_up(outputs, self._processor.tile_width) * row_bytes)
        layout = (
            outputs,
            inputs,
            group_size,
            block,
            int(coding),
            TYPES[groups.scale_dtype],
            int(groups.origin),
            excess,
            int(groups.layout),
        )
        is_for_winograd = self._processor.prefers_winograd and coding is Coding.NIBBLES and block == BLOCK
        flags = map(int, (self._processor.prefers_one_run, is_for_winograd, is_mixed))
        return (tiles, *layout, *flags, table, columns, row_scale, factor)


def _member_fields(member: Member[PackedWeight], shape: tuple[int, int]) -> tuple[Argument, ...]:
    weight = member.weight
    outputs, inputs = weight.shape
    if inputs != shape[1] or member.index < 0 or not 0 <= member.first_output <= shape[0] - outputs:
        raise ValueError(f"Matrix {member.index} does not fit a group of {shape[0]} x {shape[1]}.")
    bias = None if member.bias is None else operands.checked(member.bias, (outputs,))
    if weight.kernel == "dense_linear":
        return member.index, member.first_output, bias, *_NO_QUANTIZED_WEIGHT, *weight.fields
    return member.index, member.first_output, bias, *weight.fields, *_NO_DENSE_WEIGHT


def _decoding(weight: QuantWeight) -> _Decoding:
    if weight.kind is Codes.INTEGER and weight.bits == 8:
        return _Decoding(Coding.BYTES)
    if weight.kind is Codes.INTEGER:
        return _Decoding(_NARROW_CODINGS[weight.bits], excess=2 ** (weight.bits - 1))
    if weight.kind is Codes.E2M1:
        return _Decoding(Coding.SMALL_TABLE, 12, (weight.table * 2).to(torch.int8), 0.5)
    # Of the int8 grids that hold the table, take the one that it lies closest to.
    steps = weight.table.abs().max().clamp(min=1e-30) / torch.linspace(96, 127, 993)[:, None]
    integers = (weight.table / steps).round()
    best = (integers * steps - weight.table).square().sum(1).argmin()
    return _Decoding(Coding.WIDE_TABLE, 0, integers[best].to(torch.int8), float(steps[best]))


def _block_for(weight: QuantWeight) -> int:
    if weight.kind is Codes.E4M3:
        return BLOCK
    has_half_blocks = weight.group_size < BLOCK or weight.group_size % BLOCK == BLOCK // 2
    if has_half_blocks or weight.bits == 6 or (weight.bits == 8 and weight.offsets is not None):
        return BLOCK // 2
    return BLOCK


def _has_kernel(weight: QuantWeight, block: int) -> bool:
    """Narrow codes are summed in 16 bits, which holds only while they are near their zero."""
    if weight.bits == 8:
        return True
    if weight.zeros is not None:
        return weight.bits == 4 and bool(-9 <= weight.zeros.min() <= weight.zeros.max() <= 8)
    if weight.bits == 5:
        return block == BLOCK
    return weight.bits == 4 or weight.offsets is None


def _groups(weight: QuantWeight, block: int) -> _Groups:
    if weight.offsets is not None:
        scales, offsets = _loadable(torch.stack([weight.scales.float(), weight.offsets.float()]))
        return _Groups(Origin.OFFSETS, scales.dtype, scales, offsets)
    scales = _loadable(weight.scales).contiguous()
    if weight.zeros is None or not weight.zeros.any():
        layout = ScaleLayout.TEN_BITS if _fit_ten_bits(weight, block, scales) else ScaleLayout.WHOLE
        return _Groups(Origin.SYMMETRIC, scales.dtype, scales, layout=layout)
    return _Groups(Origin.ZEROS, scales.dtype, scales, weight.zeros.to(torch.int8).contiguous())


def _fit_ten_bits(weight: QuantWeight, block: int, scales: Tensor) -> bool:
    """Bfloat16 has 128 values to an octave, and a row's scales seldom span eight. They must share a sign."""
    has_kernel = weight.kind is Codes.INTEGER and weight.bits == 4 and weight.group_size == block == BLOCK
    if not has_kernel or scales.dtype != torch.bfloat16 or weight.shape[1] < SPAN:
        return False
    bits = scales.view(torch.int16) ^ -0x8000  # so that they order as the kernels' unsigned ones do
    return bool((bits.amax(1).int() - bits.amin(1) < 1024).all())


def _loadable(scales: Tensor) -> Tensor:
    """Scales in a type that the kernels read quickly. 8-bit ones take too long to decode."""
    if scales.dtype == torch.float8_e4m3fn:
        return scales.half()
    if scales.element_size() == 1:
        return scales.bfloat16()
    if scales.element_size() == 2:
        return scales
    # Float16 halves their bytes, and its error is far under that of int8 inputs, as long as they are in its range.
    halves = scales.half()
    in_range = (halves - scales).abs_().le_(scales.abs().mul_(2**-11)).all()
    return halves if in_range else scales.float()
