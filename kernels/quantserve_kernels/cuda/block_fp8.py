"""FP8 weights with a scale for each 128 inputs, on FP8 tensor cores. Inputs are rounded by the same groups."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantserve_kernels.cuda.decode import STEP
from quantserve_kernels.cuda.gpu import Gpu, ceil_div
from quantserve_kernels.cuda.numerics import E4M3_MAX, dot, load, store, to_e4m3
from quantserve_kernels.cuda.packing import PackedWeight, adjacent_pairs, exponent_shift
from quantserve_kernels.cuda.vendor import in_packed_order

FEWEST_ROWS = 64  # below this, the weights' bytes bound the time, not the arithmetic
_ROWS = 128
_OUTPUTS = 128
_STEPS = 8  # that one program rounds


def suits(gpu: Gpu, weight: PackedWeight) -> bool:
    return gpu.has_fp8 and weight.has_fp8_blocks


def multiply(gpu: Gpu, x: Tensor, weight: PackedWeight, bias: Tensor | None, out: Tensor) -> None:
    rows, (steps, padded_outputs, _) = x.shape[0], weight.words.shape
    row_tiles = ceil_div(rows, _ROWS)
    rounded = gpu.empty(rows, steps * STEP.value, dtype=torch.uint8)
    x_scales = gpu.empty(steps, row_tiles * _ROWS, dtype=torch.float32)
    gpu.launch(
        _round_steps, (rows, ceil_div(steps, _STEPS)),
        x, rounded, x_scales, x.shape[1], steps, x.stride(0), x_scales.stride(0),
        ADJACENT=adjacent_pairs(gpu), STEPS=_STEPS,
    )  # fmt: skip
    codes = weight.words.transpose(0, 1).flatten(1).view(torch.float8_e4m3fn)
    gpu.launch(
        _multiply_fp8, (row_tiles, ceil_div(padded_outputs, _OUTPUTS)),
        rounded.view(torch.float8_e4m3fn), x_scales, codes, weight.scales.view(weight.dtype), weight.row_scale,
        weight.row_scale if bias is None else bias, out, int(bias is not None), rows, weight.shape[0], padded_outputs,
        steps, weight.group_shift, out.stride(0), 2.0 ** -exponent_shift(weight.form, weight.dtype),
        ROWS=_ROWS, OUTPUTS=_OUTPUTS, num_warps=8, num_stages=3,
    )  # fmt: skip


@triton.jit(do_not_specialize=["steps"])
def _round_steps(
    x: tl.tensor, rounded: tl.tensor, x_scales: tl.tensor, width: tl.tensor, steps: tl.tensor, x_stride: tl.tensor,
    scale_stride: tl.tensor, ADJACENT: tl.constexpr, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    row, step = tl.program_id(0).to(tl.int64), tl.program_id(1) * STEPS + tl.arange(0, STEPS)
    column = tl.program_id(1) * STEPS * STEP + tl.arange(0, STEPS * STEP)
    values = load(x + row * x_stride + column, column < width).reshape(STEPS, STEP)
    scale = tl.div_rn(tl.maximum(tl.max(tl.abs(values), 1), 1e-20), E4M3_MAX)
    # Rounding saturates, so the scale has to carry a NaN to the result.
    tl.store(x_scales + step * scale_stride + row, scale + 0 * tl.sum(values, 1), step < steps)
    codes = to_e4m3(tl.div_rn(values, scale[:, None])).reshape(STEPS * STEP)
    tl.store(rounded + row * steps * STEP + column, in_packed_order(codes, ADJACENT), column < steps * STEP)


@triton.jit(do_not_specialize=["has_bias", "rows", "steps", "group_shift"])
def _multiply_fp8(
    x: tl.tensor, x_scales: tl.tensor, codes: tl.tensor, scales: tl.tensor, row_scale: tl.tensor, bias: tl.tensor,
    out: tl.tensor, has_bias: tl.tensor, rows: tl.tensor, outputs: tl.tensor, padded_outputs: tl.tensor,
    steps: tl.tensor, group_shift: tl.tensor, out_stride: tl.tensor, unshift: tl.tensor,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """Each step's sum is scaled and added in float32, which Hopper's FP8 accumulators are short of."""
    m = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    n = tl.program_id(1).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    total = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for step in range(steps):
        k = step * STEP + tl.arange(0, STEP)[None, :]
        inputs = tl.load(x + m[:, None] * steps * STEP + k, (m < rows)[:, None], other=0.0)
        weights = tl.load(codes + n[:, None] * steps * STEP + k, (n < padded_outputs)[:, None], other=0.0)
        x_scale = tl.load(x_scales + step * tl.num_programs(0) * ROWS + m, m < rows, other=0.0)
        scale = load(scales + (step * STEP >> group_shift) * padded_outputs + n, n < padded_outputs) * unshift
        total += dot(inputs, weights.trans(), tl.zeros((ROWS, OUTPUTS), tl.float32)) * x_scale[:, None] * scale[None, :]
    total *= load(row_scale + n, n < outputs)[None, :]
    total += load(bias + n, (n < outputs) & (has_bias != 0))[None, :]
    store(out + m[:, None] * out_stride + n[None, :], total, (m < rows)[:, None] & (n < outputs)[None, :])
