"""Kernels that treat each token on its own: norms, activations, lookups and the Hadamard transform."""

import triton
import triton.language as tl
from torch import Tensor

from quantserve_kernels.activations import Activation, ClampedSwiglu
from quantserve_kernels.cuda.gpu import Gpu, ceil_div, power_of_two_above
from quantserve_kernels.cuda.numerics import load, narrow, store, widen

_COLUMNS = 1024
_KEEP_NAN = tl.constexpr(tl.PropagateNan.ALL)  # by default a GPU's min and max would hide one


def rms_norm(gpu: Gpu, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, out: Tensor) -> None:
    """x and out are [T, H] or [T, heads, D]. A residual, [T, H], gets x added, and the sum is what is normalized."""
    heads, width = x.shape[1] if x.dim() == 3 else 1, x.shape[-1]
    columns = power_of_two_above(width)
    at_once = max(1, _COLUMNS // columns) if x.dim() == 3 else 1
    residual_stride = 0 if residual is None else residual.stride(0)
    weight_head_stride = weight.stride(0) if weight.dim() == 2 else 0
    gpu.launch(
        _rms_norm, (x.shape[0], ceil_div(heads, at_once)),
        x, residual, weight, out, eps, heads, width, x.stride(0), x.stride(-2), out.stride(0), out.stride(-2),
        residual_stride, weight_head_stride, HEADS=at_once, COLUMNS=columns, num_warps=_warps(columns),
    )  # fmt: skip


def layer_norm(gpu: Gpu, x: Tensor, addend: Tensor, weight: Tensor, bias: Tensor, eps: float, out: Tensor) -> None:
    rows, width = x.shape
    columns = power_of_two_above(width)
    gpu.launch(
        _layer_norm, (rows,),
        x, addend, weight, bias, out, eps, width, x.stride(0), addend.stride(0),
        COLUMNS=columns, num_warps=_warps(columns),
    )  # fmt: skip


def activate(gpu: Gpu, activation: Activation | ClampedSwiglu, x: Tensor, times: Tensor | None, out: Tensor) -> None:
    rows, width = x.shape
    times_stride = 0 if times is None else times.stride(0)
    grid = rows, ceil_div(width, _COLUMNS)
    operands = x, times, out, width, x.stride(0), times_stride
    if isinstance(activation, ClampedSwiglu):
        assert times is not None
        gpu.launch(_clamped_swiglu, grid, *operands, float(activation.alpha), float(activation.limit), COLUMNS=_COLUMNS)
    else:
        gpu.launch(_activate, grid, *operands, ACTIVATION=activation.name, COLUMNS=_COLUMNS)


def embed(gpu: Gpu, ids: Tensor, table: Tensor, first_id: int, row_scale: Tensor | None, out: Tensor) -> None:
    rows, width = out.shape
    gpu.launch(
        _embed, (rows, ceil_div(width, _COLUMNS)),
        ids, table, row_scale, out, first_id, table.shape[0], width, table.stride(0), COLUMNS=_COLUMNS,
    )  # fmt: skip


def take_columns(gpu: Gpu, x: Tensor, source: Tensor | None, out: Tensor) -> None:
    """`out[:, k] = x[:, source[k]]`, or x itself without a source; zero where there is no such column."""
    rows, width = out.shape
    gpu.launch(
        _take_columns, (rows, ceil_div(width, _COLUMNS)),
        x, source, out, x.shape[1], width, x.stride(0), COLUMNS=_COLUMNS,
    )  # fmt: skip


def hadamard(gpu: Gpu, x: Tensor, size: int, out: Tensor) -> None:
    rows, width = x.shape
    gpu.launch(
        _hadamard, (rows, width // size),
        x, out, width, x.stride(0), size**-0.5, LEVELS=size.bit_length() - 1, num_warps=_warps(size),
    )  # fmt: skip


def _warps(elements: int) -> int:
    return min(16, max(4, elements // 512))


@triton.jit(do_not_specialize=["heads"])
def _rms_norm(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: tl.tensor, heads: tl.tensor,
    width: tl.tensor, x_stride: tl.tensor, x_head_stride: tl.tensor, out_stride: tl.tensor, out_head_stride: tl.tensor,
    residual_stride: tl.tensor, weight_head_stride: tl.tensor,
    HEADS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (head < heads) & (column < width)
    gains = tl.load(weight + head * weight_head_stride + column, inside, other=0.0)
    values = load(x + row * x_stride + head * x_head_stride + column, inside)
    if residual is not None:
        totals = residual + row * residual_stride + head * width + column
        rounded = narrow(values + load(totals, inside), residual.dtype.element_ty)
        tl.debug_barrier()  # threads may share an element, and all must read it before one writes
        tl.store(totals, rounded, inside)
        values = widen(rounded)
    factor = tl.rsqrt(tl.sum(values * values, 1) / width + eps)
    tl.debug_barrier()  # likewise, since out may be x
    store(out + row * out_stride + head * out_head_stride + column, values * factor[:, None] * gains, inside)


@triton.jit
def _layer_norm(
    x: tl.tensor, addend: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, eps: tl.tensor,
    width: tl.tensor, x_stride: tl.tensor, addend_stride: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, COLUMNS)
    inside = column < width
    values = load(x + row * x_stride + column, inside) + load(addend + row * addend_stride + column, inside)
    centered = tl.where(inside, values - tl.sum(values, 0) / width, 0.0)
    factor = tl.rsqrt(tl.sum(centered * centered, 0) / width + eps)
    gains = tl.load(weight + column, inside, other=0.0)
    store(out + row * width + column, centered * factor * gains + tl.load(bias + column, inside, other=0.0), inside)


@triton.jit
def _activate(
    x: tl.tensor, times: tl.tensor, out: tl.tensor, width: tl.tensor, x_stride: tl.tensor, times_stride: tl.tensor,
    ACTIVATION: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < width
    values = load(x + row * x_stride + column, inside)
    if ACTIVATION == "SILU":
        result = values * tl.sigmoid(values)
    elif ACTIVATION == "GELU":
        result = values * 0.5 * (1 + tl.erf(values * 0.70710678))
    elif ACTIVATION == "GELU_TANH":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        result = values * tl.sigmoid(1.59576912 * (values + 0.044715 * values * values * values))
    elif ACTIVATION == "RELU_SQUARED":
        positive = tl.maximum(values, 0.0, _KEEP_NAN)
        result = positive * positive
    else:
        tl.static_assert(ACTIVATION == "SIGMOID")
        result = tl.sigmoid(values)
    if times is not None:
        result *= load(times + row * times_stride + column, inside)
    store(out + row * width + column, result, inside)


@triton.jit
def _clamped_swiglu(
    x: tl.tensor, times: tl.tensor, out: tl.tensor, width: tl.tensor, x_stride: tl.tensor, times_stride: tl.tensor,
    alpha: tl.tensor, limit: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < width
    gate = tl.minimum(load(x + row * x_stride + column, inside), limit, _KEEP_NAN)
    up = tl.clamp(load(times + row * times_stride + column, inside), -limit, limit, _KEEP_NAN)
    store(out + row * width + column, gate * tl.sigmoid(alpha * gate) * (up + 1), inside)


@triton.jit(do_not_specialize=["ids", "first_id", "table_rows"])
def _embed(
    ids: tl.tensor, table: tl.tensor, row_scale: tl.tensor, out: tl.tensor, first_id: tl.tensor, table_rows: tl.tensor,
    width: tl.tensor, table_stride: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    wanted = tl.load(ids + row).to(tl.int64) - first_id
    held = (wanted >= 0) & (wanted < table_rows)
    values = load(table + wanted * table_stride + column, held & (column < width))
    if row_scale is not None:
        values *= load(row_scale + wanted, held)
    store(out + row * width + column, values, column < width)


@triton.jit
def _take_columns(
    x: tl.tensor, source: tl.tensor, out: tl.tensor, x_width: tl.tensor, width: tl.tensor, x_stride: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    take_run(x + row * x_stride, source, out + row * width, x_width, width, column)


@triton.jit
def take_run(
    x: tl.tensor, source: tl.tensor, out: tl.tensor, x_width: tl.tensor, width: tl.tensor, column: tl.tensor
) -> None:
    """`take_columns`, for some columns of one row."""
    wanted = column if source is None else tl.load(source + column, column < width, other=-1)
    values = load(x + wanted, (wanted >= 0) & (wanted < x_width))
    store(out + column, values, column < width)


@triton.jit
def _hadamard(
    x: tl.tensor, out: tl.tensor, width: tl.tensor, x_stride: tl.tensor, factor: tl.tensor, LEVELS: tl.constexpr
) -> None:
    SIZE: tl.constexpr = 1 << LEVELS
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * SIZE + tl.arange(0, SIZE)
    values = widen(tl.load(x + row * x_stride + column))
    for _ in tl.static_range(LEVELS):  # mix the lowest bit of the index, then rotate it to the top
        even, odd = values.reshape(SIZE // 2, 2).split()
        values = tl.join(even + odd, even - odd).permute(1, 0).reshape(SIZE)
    store(out + row * width + column, values * factor, None)
