"""NVFP4 weights on Blackwell's FP4 tensor cores, through cuBLAS.

One FP4 number is a tenth off, which the accuracy bound does not allow. So each input becomes two: the nearest, and
the nearest to what is left. That doubles the inputs, and each weight is written twice to match.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantserve_kernels.cuda import vendor
from quantserve_kernels.cuda.decode import STEP, stored_tile
from quantserve_kernels.cuda.gpu import Gpu, ceil_div
from quantserve_kernels.cuda.numerics import E4M3_MAX, from_e4m3, load, to_e4m3
from quantserve_kernels.cuda.packing import PackedWeight, adjacent_pairs, exponent_shift

FEWEST_ROWS = 256  # writing the weight out again takes as long as several steps of decoding
_FIRST_CHIP = 100
_GROUP = tl.constexpr(16)
_TILE = tl.constexpr(128)  # rows of one tile of scales, in cuBLAS's layout
_E2M1_MAX = tl.constexpr(6.0)
_SCALE_RANGE = 256.0  # packed scales are under 1, and E4M3 reaches 448
_COLUMNS = 2048


def suits(gpu: Gpu, weight: PackedWeight) -> bool:
    return gpu.capability >= _FIRST_CHIP and weight.is_nvfp4


def multiply(gpu: Gpu, x: Tensor, weight: PackedWeight, bias: Tensor | None, out: Tensor) -> None:
    rows, (steps, padded_outputs, _) = x.shape[0], weight.words.shape
    columns = steps * STEP.value
    x_codes, x_scales = _operand(gpu, rows, columns)  # cuBLAS wants zeros for the scales past the last row
    x_scale = gpu.empty(rows, 1, dtype=torch.float32)
    gpu.launch(
        _split_rows, (rows,),
        x, x_codes, x_scales.zero_(), x_scale, x.shape[1], columns, x.stride(0), 1 / _SCALE_RANGE,
        COLUMNS=_COLUMNS, num_warps=8,
    )  # fmt: skip
    codes, scales = _operand(gpu, padded_outputs, columns)
    gpu.launch(
        _write_twice, (steps, ceil_div(padded_outputs, _TILE.value)),
        weight.words, weight.scales.view(weight.dtype), codes, scales, padded_outputs, *weight.words.stride()[:2],
        _SCALE_RANGE * 2.0 ** -exponent_shift(weight.form, weight.dtype), ADJACENT=adjacent_pairs(gpu), num_warps=8,
    )  # fmt: skip
    fp4, fp8 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn
    operands = x_codes.view(fp4), codes.view(fp4).t(), x_scales.view(fp8), scales.view(fp8)
    sums = torch._scaled_mm(*operands, out_dtype=torch.bfloat16)  # they are beyond float16
    vendor.rescale(gpu, sums, x_scale, weight, bias, out)


def _operand(gpu: Gpu, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """Room for twice the columns: two codes a byte, and a scale for each group."""
    scales = ceil_div(rows, _TILE.value) * _TILE.value * 2 * columns // _GROUP.value
    return gpu.empty(rows, columns, dtype=torch.uint8), gpu.empty(scales, dtype=torch.uint8)


@triton.jit
def _split_rows(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, x_scale: tl.tensor, width: tl.tensor, columns: tl.tensor,
    x_stride: tl.tensor, factor: tl.tensor, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, offsets = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    x += row * x_stride
    largest, poison = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, width, COLUMNS):
        values = load(x + first + offsets, first + offsets < width)
        largest, poison = tl.maximum(largest, tl.abs(values)), poison + 0 * values
    scale = tl.maximum(tl.max(largest), 1e-20) / (E4M3_MAX * _E2M1_MAX)
    tl.store(x_scale + row, scale * factor + tl.sum(poison))  # FP4 has no NaN

    for first in range(0, columns, COLUMNS):
        left = load(x + first + offsets, first + offsets < width) / scale
        left = left.reshape(COLUMNS // _GROUP, _GROUP)
        pair, group = first // 2 + tl.arange(0, COLUMNS // 2), first // _GROUP + tl.arange(0, COLUMNS // _GROUP)
        for term in tl.static_range(2):
            group_bytes = to_e4m3(tl.max(tl.abs(left), 1) / _E2M1_MAX)
            group_scale = from_e4m3(group_bytes, tl.float32)[:, None]
            nibbles, nearest = _to_e2m1(left / tl.maximum(group_scale, 1e-20))
            left -= nearest * group_scale
            low, high = nibbles.reshape(COLUMNS // 2, 2).split()
            is_inside = pair < columns // 2
            tl.store(codes + row * columns + term * (columns // 2) + pair, (low | high << 4).to(tl.uint8), is_inside)
            place = _scale_place(row, term * (columns // _GROUP) + group, columns)
            tl.store(scales + place, group_bytes, group < columns // _GROUP)


@triton.jit
def _write_twice(
    words: tl.tensor, packed_scales: tl.tensor, codes: tl.tensor, scales: tl.tensor, padded_rows: tl.tensor,
    step_stride: tl.tensor, row_stride: tl.tensor, factor: tl.tensor, ADJACENT: tl.constexpr,
) -> None:  # fmt: skip
    """Undoes `packing._words`."""
    step, columns = tl.program_id(0), tl.num_programs(0) * STEP
    n = tl.program_id(1).to(tl.int64) * _TILE + tl.arange(0, _TILE)
    packed = stored_tile(words, step, n, padded_rows, step_stride, row_stride, STEP // 8)
    pairs = packed[:, :, None] >> 4 * tl.arange(0, 4)[None, None, :]  # a pair's codes are 16 bits apart
    pairs = (pairs & 0xF | (pairs >> 12) & 0xF0).to(tl.uint8)
    pairs = pairs.reshape(_TILE, 4, STEP // (8 * ADJACENT), ADJACENT).permute(0, 2, 1, 3).reshape(_TILE, STEP // 2)

    n, inside = n[:, None], (n < padded_rows)[:, None]
    pair = step * (STEP // 2) + tl.arange(0, STEP // 2)[None, :]
    group = step * (STEP // _GROUP) + tl.arange(0, STEP // _GROUP)[None, :]
    group_bytes = to_e4m3(load(packed_scales + group.to(tl.int64) * padded_rows + n, inside) * factor)
    for term in tl.static_range(2):
        tl.store(codes + n * columns + term * (columns // 2) + pair, pairs, inside)
        tl.store(scales + _scale_place(n, term * (columns // _GROUP) + group, columns), group_bytes)


@triton.jit
def _scale_place(row: tl.tensor, group: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """cuBLAS takes tiles of 128 rows by 4 groups, in which rows that are 32 apart lie together."""
    tile = row // _TILE * (2 * columns // _GROUP // 4) + group // 4
    return tile * (_TILE * 4) + row % 32 * 16 + row % _TILE // 32 * 4 + group % 4


@triton.jit
def _to_e2m1(x: tl.tensor) -> tuple[tl.tensor, ...]:
    """The nearest code, saturating, and its value. Codes step by a half up to 2, by 1 up to 4, and then by 2."""
    size = tl.minimum(tl.abs(x), _E2M1_MAX)
    code = (tl.where(size < 2, 2 * size, tl.where(size < 4, size + 2, size / 2 + 4)) + 0.5).to(tl.int32)
    value = tl.where(code < 4, code * 0.5, tl.where(code < 6, code - 2.0, code * 2.0 - 8))
    return tl.where(x < 0, code + 8, code), tl.where(x < 0, -value, value)
