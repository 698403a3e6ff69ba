"""Quantizes a rectangle of a float matrix, a few rows at a time so that its float32 copies stay small."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from quantserve.formats.decoding import Groups, block_weight, covering, finite, standard_weight, trim
from quantserve.formats.dense import DenseWeight
from quantserve.formats.module import ceil_div
from quantserve.formats.on_load import INT4_GROUP, LOOKUP_BLOCK, QuantizedOnLoad
from quantserve_kernels.weight import Codes, QuantWeight

try:
    from quantserve_kernels.cpu import quantize as native
except ImportError:  # a GPU's kernels need no C extension
    native = None  # type: ignore[assignment]

_CHUNK_ELEMENTS = 1 << 18
_CHUNKS_A_READ = 16  # a transposed matrix is read whole for any of its rows
_INT4_STEPS = (7, 7.5, 8, 8.5)  # from zero to a group's extreme
_FIXED_POINT = 256
_SMALLEST_SCALE = 1e-30  # keeps an all-zero group from dividing by zero

_FP4_MAGNITUDES = [0, 0.0625 / 12, 8 / 12, 1, 4 / 12, 6 / 12, 2 / 12, 3 / 12]
# fmt: off
_TABLES = {  # as bitsandbytes has them
    "fp4": _FP4_MAGNITUDES + [-value for value in _FP4_MAGNITUDES],
    "nf4": [
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ],
}
# fmt: on

Quantizer = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From float32 [groups, size], which it may overwrite, to uint8 codes of that shape and scales [groups, 1]."""


def decode(weight: QuantizedOnLoad, rows: range, columns: range) -> QuantWeight:
    source = weight.source
    if weight.format in _TABLES:
        return _to_lookup(source, rows, columns, torch.tensor(_TABLES[weight.format]))
    if weight.format == "int4":
        if native is not None:
            codes, scales = _to_int4_natively(source, rows, columns)
        else:
            codes, scales = _quantize_groups(source, rows, columns, INT4_GROUP, _quantize_int4)
        return standard_weight(Codes.INTEGER, 4, codes, scales, Groups.consecutive(columns, INT4_GROUP))
    width = source.shape[1]  # the 8-bit types have one scale a row
    if weight.format == "int8":
        codes, scales = _quantize_groups(source, rows, columns, width, _quantize_int8)
        return standard_weight(Codes.INTEGER, 8, codes, scales, Groups.consecutive(columns, width))
    codes, scales = _quantize_groups(source, rows, columns, width, _quantize_fp8)
    return standard_weight(Codes.E4M3, 8, codes, scales, Groups.consecutive(columns, width))


def _to_lookup(source: DenseWeight, rows: range, columns: range, table: Tensor) -> QuantWeight:
    """As bitsandbytes does it: in blocks of the flattened matrix."""
    height, width = source.shape
    period = LOOKUP_BLOCK // math.gcd(width, LOOKUP_BLOCK)  # every so many rows, a block starts where a row does
    step = period * ceil_div(_CHUNK_ELEMENTS, period * width)
    periods = covering(rows, period)
    wide = range(periods.start * period, min(periods.stop * period, height))
    codes = torch.empty(len(wide), len(columns), dtype=torch.uint8)
    scales = []
    for start, values in _read_chunks(source, wide, range(width), step):
        part_codes, part_scales = _quantize_lookup(_grouped(values.view(-1), LOOKUP_BLOCK).float(), table)
        whole_rows = part_codes.view(-1)[: values.numel()].view(-1, width)
        codes[start : start + step] = whole_rows[:, columns.start : columns.stop]
        scales.append(part_scales.view(-1))
    skipped = rows.start - wide.start
    kept = finite(torch.cat(scales)[skipped * width // LOOKUP_BLOCK :], source.module)
    return block_weight(codes[skipped : skipped + len(rows)], table, kept, LOOKUP_BLOCK, rows, columns, width)


def _to_int4_natively(source: DenseWeight, rows: range, columns: range) -> tuple[Tensor, Tensor]:
    """The same bits as `_quantize_int4` gives, in one pass and with no float32 copy."""
    groups = covering(columns, INT4_GROUP)
    values = source.load(rows, range(groups.start * INT4_GROUP, min(groups.stop * INT4_GROUP, source.shape[1])))
    codes, scales = native.quantize_int4(_grouped(values.bfloat16(), INT4_GROUP))
    return trim(codes.view(len(rows), -1), columns, INT4_GROUP), finite(scales.view(len(rows), -1), source.module)


def _quantize_groups(
    source: DenseWeight, rows: range, columns: range, size: int, quantize: Quantizer
) -> tuple[Tensor, Tensor]:
    """Groups that the rectangle cuts are quantized whole."""
    groups = covering(columns, size)
    wide = range(groups.start * size, min(groups.stop * size, source.shape[1]))
    step = ceil_div(_CHUNK_ELEMENTS, len(wide))
    codes = torch.empty(len(rows), len(columns), dtype=torch.uint8)
    scales = []
    for start, part in _read_chunks(source, rows, wide, step):
        part_codes, part_scales = quantize(_grouped(part, size).float())
        codes[start : start + step] = part_codes.view(len(part), -1).narrow(1, columns.start % size, len(columns))
        scales.append(part_scales.view(len(part), -1))
    return codes, finite(torch.cat(scales), source.module)


def _read_chunks(source: DenseWeight, rows: range, columns: range, step: int) -> Iterator[tuple[int, Tensor]]:
    """`step` rows at a time, each with its place among `rows`."""
    for first in range(0, len(rows), step * _CHUNKS_A_READ):
        values = source.load(rows[first : first + step * _CHUNKS_A_READ], columns)
        for start in range(0, len(values), step):
            yield first + start, values[start : start + step]


def _grouped(values: Tensor, size: int) -> Tensor:
    if short := -values.shape[-1] % size:
        values = torch.nn.functional.pad(values, (0, short))
    return values.reshape(-1, size)


def _quantize_int4(values: Tensor) -> tuple[Tensor, Tensor]:
    """A scale's sign is chosen so that the extreme value is negative, where there is one more code.

    Of a few grids, a group takes the one whose levels lie most nearly along its values. Its scale then leaves the error
    at right angles to the values, where least squares would shrink them all a little.
    The values are first put in fixed point, so that every sum is exact and the native kernel can give the same bits.
    """
    values = values.bfloat16().float()
    high = values.amax(1, keepdim=True)
    low = values.amin(1, keepdim=True)
    extremes = torch.where(high + low > 0, high, low)
    fixed = values.mul_(extremes.reciprocal().mul_(-_FIXED_POINT).nan_to_num_(posinf=0, neginf=0)).round_()

    def levels_for(steps: Tensor | float) -> Tensor:
        return (fixed * (steps / _FIXED_POINT)).add_(0.5).floor_().clamp_(max=7)

    def dot(left: Tensor, right: Tensor) -> Tensor:
        return (left * right).sum(1, keepdim=True)

    fits = [dot(each, fixed).square_() / dot(each, each).clamp_(min=1) for each in map(levels_for, _INT4_STEPS)]
    levels = levels_for(torch.tensor(_INT4_STEPS)[torch.cat(fits, 1).argmax(1, keepdim=True)])
    scales = dot(fixed, fixed) / dot(levels, fixed).clamp_(min=1) / -_FIXED_POINT * extremes
    return levels.to(torch.int8).add_(8).view(torch.uint8), scales.bfloat16()


def _quantize_int8(values: Tensor) -> tuple[Tensor, Tensor]:
    scales = _largest(values) / 127
    return values.div_(scales).round_().to(torch.int8).view(torch.uint8).bitwise_xor_(128), scales


def _quantize_fp8(values: Tensor) -> tuple[Tensor, Tensor]:
    scales = _largest(values) / 448
    return values.div_(scales).clamp_(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8), scales


def _quantize_lookup(values: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    scales = _largest(values)
    scaled = values.mul_(1 / scales).numpy()
    levels, order = table.sort(stable=True)
    rank = np.zeros(scaled.shape, np.uint8)
    for boundary in ((levels[1:] + levels[:-1]) / 2).numpy():  # several times faster than a binary search
        rank += (scaled > boundary).view(np.uint8)
    return torch.from_numpy(order.byte().numpy().take(rank)), scales


def _largest(values: Tensor) -> Tensor:
    return values.abs().amax(1, keepdim=True).clamp_(min=_SMALLEST_SCALE)
