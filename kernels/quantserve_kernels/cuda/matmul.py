"""The weight-only matmul: one kernel for every form, from one row to a long prefill."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantserve_kernels.cuda.decode import STEP, stored_tile, weight_tile
from quantserve_kernels.cuda.gpu import Gpu, ceil_div
from quantserve_kernels.cuda.numerics import dot, settled, store, widen
from quantserve_kernels.cuda.packing import Form, PackedWeight, adjacent_pairs

OUTPUTS = 128  # of one program
_DEQUANTIZED_ROWS = 64


@dataclass(frozen=True)
class Tile:
    rows: int
    warps: int

    @property
    def can_split(self) -> bool:
        """Adding up partial sums needs registers for two tiles."""
        return self.rows <= 128


def tiles(gpu: Gpu, form: Form) -> tuple[Tile, ...]:
    if gpu.capability == 90:
        widest = (Tile(256, 8),) if form.bits == 4 else ()  # wider codes leave no room to prefetch for it
        return Tile(16, 4), Tile(32, 4), Tile(64, 8), Tile(128, 8), *widest
    return (Tile(16, 4), Tile(64, 8)) if gpu.has_tensor_cores else (Tile(1, 4),)


def multiply(
    gpu: Gpu,
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    out: Tensor,
    tile: Tile,
    splits: int,
    arrivals: Tensor,
) -> None:
    """`arrivals` holds a zero for each tile of a split product, and is left as it was found."""
    rows, (steps, padded_rows, _) = x.shape[0], weight.words.shape
    if out.dtype == torch.float32 and (out.stride(0) % 16 or out.storage_offset() % 16):
        # Triton would compile another kernel for a vocabulary of odd width, and only the aligned one was checked.
        aligned = gpu.empty(rows, padded_rows, dtype=out.dtype)[:, : out.shape[1]]
        multiply(gpu, x, weight, bias, aligned, tile, splits, arrivals)
        out.copy_(aligned)
        return
    down, across = ceil_div(rows, tile.rows), ceil_div(padded_rows, OUTPUTS)
    steps_each = ceil_div(steps, splits) if tile.can_split and down * across <= arrivals.shape[0] else steps
    grid = down, across, ceil_div(steps, steps_each)
    partials = gpu.empty(grid[2], rows, padded_rows, dtype=torch.float32) if grid[2] > 1 else weight.row_scale
    gpu.launch(
        _multiply, grid,
        x, out, weight.row_scale if bias is None else bias, partials, arrivals,
        rows, weight.shape[0], x.shape[1], x.stride(0), out.stride(0), int(bias is not None), steps, steps_each,
        *weight_arguments(gpu, weight), ROWS=tile.rows, OUTPUTS=OUTPUTS, CAN_SPLIT=tile.can_split,
        STAGES=stages(gpu, tile, weight.form), num_warps=tile.warps,
    )  # fmt: skip


def dequantize(gpu: Gpu, weight: PackedWeight, first: int, count: int) -> Tensor:
    """`count` rows from `first`, a multiple of 16, with their columns padded to whole steps."""
    steps = weight.words.shape[0]
    dense = gpu.empty(count, steps * STEP.value, dtype=weight.dtype)
    gpu.launch(
        _dequantize, (steps, ceil_div(count, _DEQUANTIZED_ROWS)),
        dense, first, count, dense.stride(0), *weight_arguments(gpu, weight), ROWS=_DEQUANTIZED_ROWS,
    )  # fmt: skip
    return dense


def stages(gpu: Gpu, tile: Tile, form: Form) -> int:
    """Prefetch as deep as shared memory allows. mma copies a step to registers, so it needs one buffer fewer."""
    row_bytes = STEP.value * form.bits // 8 + max(16, form.scale_bytes)
    buffers = gpu.shared_bytes // (2 * tile.rows * STEP.value + OUTPUTS * row_bytes)
    return min(4, buffers if gpu.capability in (90, 100) else buffers + 1) if gpu.has_tensor_cores else 1


def weight_arguments(gpu: Gpu, weight: PackedWeight) -> tuple:
    words, form = weight.words, weight.form
    return (
        words, weight.scales, weight.row_scale, words.shape[1], words.stride(0), words.stride(1),
        weight.group_shift, form.kind_name, form.bits, form.span, adjacent_pairs(gpu), weight.table,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows", "has_bias", "steps", "steps_each", "group_shift"])
def _multiply(
    x: tl.tensor, out: tl.tensor, bias: tl.tensor, partials: tl.tensor, arrivals: tl.tensor, rows: tl.tensor,
    outputs: tl.tensor, columns: tl.tensor, x_stride: tl.tensor, out_stride: tl.tensor, has_bias: tl.tensor,
    steps: tl.tensor, steps_each: tl.tensor, words: tl.tensor, scales: tl.tensor, row_scale: tl.tensor,
    padded_rows: tl.tensor, step_stride: tl.tensor, row_stride: tl.tensor, group_shift: tl.tensor,
    KIND: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr, ADJACENT: tl.constexpr, TABLE: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, CAN_SPLIT: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    m = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    n = tl.program_id(1).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    arrived = arrivals + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    multiply_tile(
        m, m, m < rows, n, x, out, bias, partials, arrived, rows, outputs, columns, x_stride, out_stride, has_bias,
        steps, steps_each, words, scales, row_scale, padded_rows, step_stride, row_stride, group_shift,
        KIND, BITS, SPAN, ADJACENT, TABLE, CAN_SPLIT, STAGES,
    )  # fmt: skip


@triton.jit
def multiply_tile(
    x_rows: tl.tensor, m: tl.tensor, present: tl.tensor, n: tl.tensor, x: tl.tensor, out: tl.tensor, bias: tl.tensor,
    partials: tl.tensor, arrived: tl.tensor, rows: tl.tensor, outputs: tl.tensor, columns: tl.tensor,
    x_stride: tl.tensor, out_stride: tl.tensor, has_bias: tl.tensor, steps: tl.tensor, steps_each: tl.tensor,
    words: tl.tensor, scales: tl.tensor, row_scale: tl.tensor, padded_rows: tl.tensor, step_stride: tl.tensor,
    row_stride: tl.tensor, group_shift: tl.tensor,
    KIND: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr, ADJACENT: tl.constexpr, TABLE: tl.constexpr,
    CAN_SPLIT: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """`out[m, n] = x[x_rows] @ weight[n].T + bias[n]` in the rows that are `present`. Grid axis 2 splits the steps.

    Computes the transpose: as the left operand the weights can stay in registers, and few rows waste little.
    """
    ROWS: tl.constexpr = m.shape[0]
    OUTPUTS: tl.constexpr = n.shape[0]
    split, splits = tl.program_id(2), tl.num_programs(2)
    if CAN_SPLIT:  # asked for now, so that the end does not wait for them; the widest tile has no registers to spare
        factor, offset = _finishing(row_scale, bias, n, outputs, (has_bias != 0) & (split == 0))

    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for step in tl.range(split * steps_each, tl.minimum((split + 1) * steps_each, steps), num_stages=STAGES):
        k = step * STEP + tl.arange(0, STEP)[:, None]
        inputs = tl.load(x + x_rows[None, :] * x_stride + k, present[None, :] & (k < columns), other=0.0)
        if KIND == "unquantized":
            weights = stored_tile(words, step, n, padded_rows, step_stride, row_stride, STEP)
        else:
            weights = weight_tile(
                words, scales, step, n, padded_rows, step_stride, row_stride, group_shift,
                KIND, BITS, SPAN, ADJACENT, TABLE, x.dtype.element_ty,
            )  # fmt: skip
        if ROWS == 1:
            total += tl.sum(widen(weights) * widen(inputs).reshape(1, STEP), 1, keep_dims=True)
        elif KIND == "unquantized":  # both operands are in shared memory
            total = dot(weights, inputs, total)
        else:
            total = settled(dot(weights, inputs, total))

    if not CAN_SPLIT:
        factor, offset = _finishing(row_scale, bias, n, outputs, has_bias != 0)
    total = total * factor[:, None] + offset[:, None]
    targets, wanted = out + m[None, :] * out_stride + n[:, None], (n < outputs)[:, None] & present[None, :]
    if CAN_SPLIT and splits > 1:
        # The last split to arrive adds them all up in a fixed order, so results repeat exactly.
        inside = (n < padded_rows)[:, None] & present[None, :]
        parts = partials + m[None, :] * padded_rows + n[:, None]
        split_stride = rows.to(tl.int64) * padded_rows
        tl.store(parts + split * split_stride, total, inside)
        tl.debug_barrier()
        if tl.atomic_add(arrived, 1, sem="acq_rel") == splits - 1:
            tl.store(arrived, 0)
            store(
                targets,
                _add_up(parts, split_stride, splits, inside, 4 if ROWS <= 16 else 2 if ROWS <= 64 else 1),
                wanted,
            )
    else:
        store(targets, total, wanted)


@triton.jit
def _finishing(
    row_scale: tl.tensor, bias: tl.tensor, n: tl.tensor, outputs: tl.tensor, adds_bias: tl.tensor
) -> tuple[tl.tensor, ...]:
    return tl.load(row_scale + n, n < outputs, other=0.0), tl.load(bias + n, (n < outputs) & adds_bias, other=0.0)


@triton.jit
def _add_up(
    partials: tl.tensor, split_stride: tl.tensor, splits: tl.tensor, inside: tl.tensor, AT_ONCE: tl.constexpr
) -> tl.tensor:
    total = tl.zeros(partials.shape, tl.float32)
    for first in range(0, splits, AT_ONCE):
        for i in tl.static_range(AT_ONCE):
            part = partials + (first + i) * split_stride
            total += tl.load(part, inside & (first + i < splits), other=0.0, cache_modifier=".cg")
    return total


@triton.jit(do_not_specialize=["first", "count", "group_shift"])
def _dequantize(
    dense: tl.tensor, first: tl.tensor, count: tl.tensor, dense_stride: tl.tensor, words: tl.tensor, scales: tl.tensor,
    row_scale: tl.tensor, padded_rows: tl.tensor, step_stride: tl.tensor, row_stride: tl.tensor, group_shift: tl.tensor,
    KIND: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr, ADJACENT: tl.constexpr, TABLE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    step = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    n = first // 16 * 16 + row  # tells the compiler of the alignment
    weights = weight_tile(
        words, scales, step, n, padded_rows, step_stride, row_stride, group_shift,
        KIND, BITS, SPAN, ADJACENT, TABLE, dense.dtype.element_ty,
    )  # fmt: skip
    factor = tl.load(row_scale + n, n < padded_rows, other=0.0)
    targets = dense + row[:, None] * dense_stride + step * STEP + tl.arange(0, STEP)[None, :]
    store(targets, widen(weights) * factor[:, None], (row < count)[:, None])
