"""Products that cuBLAS does better than we can: long prefills, and 8-bit activations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantserve_kernels.cuda.decode import STEP
from quantserve_kernels.cuda.gpu import Gpu, ceil_div
from quantserve_kernels.cuda.matmul import dequantize
from quantserve_kernels.cuda.numerics import E4M3_MAX, load, store, to_e4m3
from quantserve_kernels.cuda.packing import PackedWeight, adjacent_pairs
from quantserve_kernels.weight import Codes

_MOST_DEQUANTIZED = 2**27  # weights at a time
_COLUMNS = 1024
_FEWEST_INT8_ROWS = 32  # cuBLAS refuses 16 or fewer


def dense(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if x.dtype != weight.dtype:  # a router's matrix or its inputs may be float32, and neither may be rounded
        x, weight = x.float(), weight.float()
    if out.dtype != x.dtype:  # logits: keep the float32 that the tensor cores add up in
        if x.is_cuda and x.dtype != torch.float32:
            wide = torch.mm(x, weight.t(), out_dtype=torch.float32)
        else:
            wide = x.float() @ weight.float().t()
        out.copy_(wide if bias is None else wide.add_(bias))
    elif bias is None:
        torch.mm(x, weight.t(), out=out)
    else:
        torch.addmm(bias.to(x.dtype), x, weight.t(), out=out)


def dequantized(gpu: Gpu, x: Tensor, weight: PackedWeight, bias: Tensor | None, out: Tensor) -> None:
    outputs, columns = weight.shape[0], x.shape[1]
    at_once = _MOST_DEQUANTIZED // columns // 256 * 256
    for first in range(0, outputs, at_once):
        rows = slice(first, min(first + at_once, outputs))
        part = dequantize(gpu, weight, first, rows.stop - first)[:, :columns]
        dense(x, part, None if bias is None else bias[rows], out[:, rows])


def takes_8_bit_activations(gpu: Gpu, weight: PackedWeight) -> bool:
    scheme = weight.activations
    if scheme is None or scheme.group_size is not None:
        return False
    if weight.form.kind is Codes.E4M3:
        return scheme.dtype == torch.float8_e4m3fn and gpu.has_fp8
    return scheme.dtype == torch.int8


def eight_bit(gpu: Gpu, x: Tensor, weight: PackedWeight, bias: Tensor | None, out: Tensor) -> None:
    """Round x to the checkpoint's type, and multiply by the resident codes themselves.

    Each row gets its own scale. A stored one would save little, and a wrong one would clip inputs unnoticed.
    """
    assert weight.activations is not None
    dtype = weight.activations.dtype
    codes = weight.words.transpose(0, 1).flatten(1).view(dtype)
    rows, outputs = out.shape
    padded_rows = ceil_div(rows, _FEWEST_INT8_ROWS) * _FEWEST_INT8_ROWS if dtype == torch.int8 else rows
    rounded = gpu.empty(padded_rows, codes.shape[1], dtype=torch.int8 if dtype == torch.int8 else torch.uint8)
    x_scale = gpu.empty(rows, 1, dtype=torch.float32)
    gpu.launch(
        _round_rows, (rows,),
        x, rounded, x_scale, x.shape[1], codes.shape[1], x.stride(0),
        ADJACENT=adjacent_pairs(gpu), COLUMNS=4 * _COLUMNS, num_warps=8,
    )  # fmt: skip
    if dtype == torch.int8:
        rescale(gpu, torch._int_mm(rounded, codes.t()), x_scale, weight, bias, out)
        return
    # With a scale for each row, bfloat16 is the one result type that every version and chip offers.
    operands = rounded.view(dtype), codes.t(), x_scale, weight.row_scale[None]
    if out.dtype == torch.bfloat16 and out.is_contiguous() and outputs == codes.shape[0]:
        torch._scaled_mm(*operands, out_dtype=torch.bfloat16, out=out)
    else:
        out.copy_(torch._scaled_mm(*operands, out_dtype=torch.bfloat16)[:, :outputs])
    if bias is not None:
        out.add_(bias)


def rescale(gpu: Gpu, sums: Tensor, x_scale: Tensor, weight: PackedWeight, bias: Tensor | None, out: Tensor) -> None:
    rows, outputs = out.shape
    gpu.launch(
        _rescale, (rows, ceil_div(outputs, _COLUMNS)),
        sums, x_scale, weight.row_scale, weight.row_scale if bias is None else bias, out, int(bias is not None),
        outputs, sums.stride(0), out.stride(0), COLUMNS=_COLUMNS,
    )  # fmt: skip


@triton.jit
def _round_rows(
    x: tl.tensor, rounded: tl.tensor, x_scale: tl.tensor, width: tl.tensor, padded_width: tl.tensor,
    x_stride: tl.tensor,
    ADJACENT: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, offsets = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    x += row * x_stride
    is_int8: tl.constexpr = rounded.dtype.element_ty == tl.int8
    largest, poison = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, width, COLUMNS):
        values = load(x + first + offsets, first + offsets < width)
        largest, poison = tl.maximum(largest, tl.abs(values)), poison + 0 * values
    scale = tl.div_rn(tl.maximum(tl.max(largest), 1e-20), 127.0 if is_int8 else E4M3_MAX)
    tl.store(x_scale + row, scale + tl.sum(poison))  # rounding saturates, so the scale has to carry a NaN
    for first in range(0, padded_width, COLUMNS):
        values = tl.div_rn(load(x + first + offsets, first + offsets < width), scale)
        if is_int8:  # at 1.5 * 2 ** 23 float32 steps by one, so the sum's low byte is the nearest integer
            codes = (tl.clamp(values, -128.0, 127.0) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
        else:
            codes = to_e4m3(values)
        codes = in_packed_order(codes, ADJACENT)
        tl.store(rounded + row * padded_width + first + offsets, codes, first + offsets < padded_width)


@triton.jit
def in_packed_order(codes: tl.tensor, ADJACENT: tl.constexpr) -> tl.tensor:
    """Puts whole steps of a row in the order that `packing` gives a weight's 8-bit codes."""
    COLUMNS: tl.constexpr = codes.shape[0]
    codes = codes.reshape(COLUMNS // STEP, STEP // (8 * ADJACENT), 4, 2 * ADJACENT).permute(0, 2, 1, 3)
    return codes.reshape(COLUMNS // 4, 2, 2).permute(0, 2, 1).reshape(COLUMNS)


@triton.jit(do_not_specialize=["out", "has_bias", "out_stride"])
def _rescale(
    sums: tl.tensor, x_scale: tl.tensor, row_scale: tl.tensor, bias: tl.tensor, out: tl.tensor, has_bias: tl.tensor,
    outputs: tl.tensor, sums_stride: tl.tensor, out_stride: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = n < outputs
    total = load(sums + row * sums_stride + n, inside)
    total *= tl.load(x_scale + row) * load(row_scale + n, inside)
    total += load(bias + n, inside & (has_bias != 0))
    store(out + row * out_stride + n, total, inside)
