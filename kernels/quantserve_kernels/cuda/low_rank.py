"""LoRA. A program takes one slot's rows of a tile, so a prompt shares its loads and a mixed batch runs side by side."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantserve_kernels import low_rank
from quantserve_kernels.cuda.gpu import Gpu, ceil_div
from quantserve_kernels.cuda.numerics import dot, load, narrow, store
from quantserve_kernels.low_rank import Entry, LowRank

_ROWS = 16
_INPUTS = 128  # of one step of the product with `down`
_OUTPUTS = 128
_PANEL = tl.constexpr(low_rank.PANEL)
_FIELDS = tl.constexpr(len(Entry._fields))
_RANK, _DOWN, _UP, _AFFINE, _LOOKUP = (tl.constexpr(index) for index in range(len(Entry._fields)))


def add_low_rank(gpu: Gpu, x: Tensor, out: Tensor, layer: LowRank, slots: Tensor) -> None:
    tokens, inputs = x.shape
    slot_count, segments, _ = layer.entries.shape
    most_rank = low_rank.padded(max(layer.most_rank, 1))
    inner = gpu.empty(tokens, segments, most_rank, dtype=torch.float32)
    grid = (ceil_div(tokens, _ROWS), slot_count * segments)
    shared = (layer.pool, layer.entries, slots, tokens, segments, most_rank, layer.entries.stride(0), x.stride(0))
    if layer.most_rank:
        gpu.launch(_shrink, (*grid, most_rank // low_rank.PANEL), x, inner, inputs, *shared, ROWS=_ROWS, STEP=_INPUTS)
    gpu.launch(
        _expand, (*grid, ceil_div(layer.widest, _OUTPUTS)),
        x, inner, out, layer.starts, out.stride(0), *shared, ROWS=_ROWS, OUTPUTS=_OUTPUTS,
    )  # fmt: skip


def look_up_low_rank(gpu: Gpu, ids: Tensor, out: Tensor, layer: LowRank, slots: Tensor) -> None:
    gpu.launch(
        _look_up, (out.shape[0], ceil_div(out.shape[1], _OUTPUTS)),
        ids, out, layer.pool, layer.entries, slots, layer.entries.stride(0), out.stride(0), OUTPUTS=_OUTPUTS,
    )  # fmt: skip


@triton.jit
def _own_rows(
    slots: tl.tensor, entries: tl.tensor, tokens: tl.tensor, segments: tl.tensor, slot_stride: tl.tensor,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """This program's rows, which of them have its slot, its segment, and its entry."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    slot, segment = tl.program_id(1) // segments, tl.program_id(1) % segments
    is_own = tl.load(slots + row, row < tokens, other=-1) == slot
    return row, is_own, segment, entries + slot * slot_stride + segment * _FIELDS


@triton.jit(do_not_specialize=["tokens", "segments", "slot_stride"])
def _shrink(
    x: tl.tensor, inner: tl.tensor, inputs: tl.tensor, pool: tl.tensor, entries: tl.tensor, slots: tl.tensor,
    tokens: tl.tensor, segments: tl.tensor, most_rank: tl.tensor, slot_stride: tl.tensor, x_stride: tl.tensor,
    ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    row, is_own, segment, entry = _own_rows(slots, entries, tokens, segments, slot_stride, ROWS)
    down, first, lane = tl.load(entry + _DOWN), tl.program_id(2).to(tl.int64) * _PANEL, tl.arange(0, _PANEL)
    if (tl.max(is_own.to(tl.int32)) > 0) & (down >= 0) & (first < tl.load(entry + _RANK)):
        panel = pool + tl.multiple_of(down, _PANEL) + first * inputs
        total = tl.zeros((ROWS, _PANEL), tl.float32)
        for start in range(0, inputs, STEP):
            k = start + tl.arange(0, STEP)
            values = load(x + row[:, None] * x_stride + k[None, :], is_own[:, None] & (k < inputs)[None, :])
            weights = tl.load(panel + k[:, None] * _PANEL + lane[None, :], (k < inputs)[:, None], other=0.0)
            total = dot(narrow(values, pool.dtype.element_ty), weights, total)
        tl.store(
            inner + (row[:, None] * segments + segment) * most_rank + first + lane[None, :], total, is_own[:, None]
        )


@triton.jit(do_not_specialize=["tokens", "segments", "slot_stride"])
def _expand(
    x: tl.tensor, inner: tl.tensor, out: tl.tensor, starts: tl.tensor, out_stride: tl.tensor, pool: tl.tensor,
    entries: tl.tensor, slots: tl.tensor, tokens: tl.tensor, segments: tl.tensor, most_rank: tl.tensor,
    slot_stride: tl.tensor, x_stride: tl.tensor, ROWS: tl.constexpr, OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    row, is_own, segment, entry = _own_rows(slots, entries, tokens, segments, slot_stride, ROWS)
    rank, affine = tl.load(entry + _RANK), tl.load(entry + _AFFINE)
    first = tl.load(starts + segment)
    width = tl.load(starts + segment + 1) - first
    is_inside = tl.program_id(2) * OUTPUTS < width
    if (tl.max(is_own.to(tl.int32)) > 0) & is_inside & ((rank > 0) | (affine >= 0)):
        n = tl.program_id(2).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
        targets, wanted = out + row[:, None] * out_stride + first + n[None, :], is_own[:, None] & (n < width)[None, :]
        total = load(targets, wanted)
        has_affine = (n < width) & (affine >= 0)
        gain, shift = load(pool + affine + n, has_affine), load(pool + affine + width + n, has_affine)
        total += gain[None, :] * total + shift[None, :]

        has_down = tl.load(entry + _DOWN) >= 0
        columns = pool + tl.load(entry + _UP) + n // _PANEL * _PANEL * rank + n % _PANEL
        for start in range(0, rank, _PANEL):
            j = start + tl.arange(0, _PANEL)
            present = is_own[:, None] & (j < rank)[None, :]
            if has_down:
                values = load(inner + (row[:, None] * segments + segment) * most_rank + j[None, :], present)
            else:
                values = load(x + row[:, None] * x_stride + j[None, :], present)
            weights = tl.load(columns[None, :] + j[:, None] * _PANEL, (j < rank)[:, None] & (n < width)[None, :], 0.0)
            total = dot(narrow(values, pool.dtype.element_ty), weights, total)
        store(targets, total, wanted)


@triton.jit(do_not_specialize=["slot_stride"])
def _look_up(
    ids: tl.tensor, out: tl.tensor, pool: tl.tensor, entries: tl.tensor, slots: tl.tensor, slot_stride: tl.tensor,
    out_stride: tl.tensor, OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    if slot >= 0:
        rank, table = tl.load(entries + slot * slot_stride + _RANK), tl.load(entries + slot * slot_stride + _LOOKUP)
        j = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
        wanted = (j < rank) & (table >= 0)
        store(out + row * out_stride + j, load(pool + table + tl.load(ids + row) * rank + j, wanted), wanted)
