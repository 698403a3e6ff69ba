"""The grouped matmul: one launch multiplies every pair by the member of a bank that it chose.

Each matrix's pairs are cut into tiles. The grid has room for the most tiles that any routing could give, so it depends
only on shapes. A program finds its tile from the grouping, and ends at once if there is none. So weights that no token
chose are never read, and neither inputs nor outputs are copied into sorted order.
"""

import triton
import triton.language as tl
from torch import Tensor

from quantserve_kernels.cuda import matmul
from quantserve_kernels.cuda.banks import Bank, Entry
from quantserve_kernels.cuda.decode import STEP
from quantserve_kernels.cuda.gpu import Gpu, ceil_div, power_of_two_above
from quantserve_kernels.cuda.matmul import OUTPUTS, Tile, multiply_tile
from quantserve_kernels.cuda.packing import Form, adjacent_pairs
from quantserve_kernels.cuda.rowwise import take_run
from quantserve_kernels.grouped import Grouping

_BAND = 8  # tiles that run side by side, so that those of one matrix find its weights in the L2 cache
_COLUMNS = 1024
_FIELDS = tl.constexpr(len(Entry._fields))


def tiles(gpu: Gpu, form: Form) -> tuple[Tile, ...]:
    """The widest of a lone weight has no registers left for the numbers of its rows."""
    return tuple(tile for tile in matmul.tiles(gpu, form) if tile.rows <= 128)


def can_split(tile: Tile) -> bool:
    """A step that takes a wider tile has chosen nearly every matrix, which is enough to fill the GPU."""
    return tile.rows <= 16


def most_tiles(pairs: int, matrices: int, tile: Tile) -> int:
    """At worst, each matrix that is chosen has a tile with one pair."""
    chosen = min(pairs, matrices)
    return chosen + (pairs - chosen) // tile.rows


def multiply(
    gpu: Gpu, x: Tensor, bank: Bank, grouping: Grouping, out: Tensor, tile: Tile, splits: int, arrivals: Tensor
) -> None:
    """Writes the bank's columns of `out`. x is aligned, and `arrivals` is as in `matmul.multiply`."""
    if bank.sources is not None:
        x = _reordered(gpu, x, bank, grouping)
    pairs, form, words, padded_rows = out.shape[0], bank.form, bank.words, bank.words.shape[1]
    down, across = most_tiles(pairs, len(bank.matrices), tile), ceil_div(padded_rows, OUTPUTS)
    if not can_split(tile) or down * across > arrivals.shape[0]:
        splits = 1
    partials = gpu.empty(splits, pairs, padded_rows, dtype=bank.row_scale.dtype) if splits > 1 else bank.row_scale
    band = min(_BAND, down)
    # Here ptxas would spill to fit more programs on a processor than shared memory holds.
    would_spill = (gpu.capability == 120 and tile.warps == 8) or (form.has_offsets and form.bits == 8)
    registers = 255 if would_spill else None
    gpu.launch(
        _multiply_grouped, (band * across, ceil_div(down, band), splits),
        x, out, bank.row_scale if bank.bias is None else bank.bias, partials, arrivals,
        pairs, bank.outputs.start, len(bank.outputs), x.shape[1], x.stride(0), out.stride(0),
        int(bank.bias is not None), band, *_routing_arguments(x, bank, grouping),
        words, bank.scales, bank.row_scale, padded_rows, words.stride(0), words.stride(1),
        form.kind_name, form.bits, form.span, adjacent_pairs(gpu), bank.table,
        ROWS=tile.rows, OUTPUTS=OUTPUTS, CAN_SPLIT=can_split(tile), STAGES=matmul.stages(gpu, tile, form),
        num_warps=tile.warps, maxnreg=registers,
    )  # fmt: skip


def _reordered(gpu: Gpu, x: Tensor, bank: Bank, grouping: Grouping) -> Tensor:
    """Each pair's input in its own member's column order. Gathered in the matmul, it could not be prefetched."""
    pairs = grouping.pairs.shape[0]
    moved = gpu.empty(pairs, bank.most_steps * STEP.value, dtype=x.dtype)
    gpu.launch(
        _reorder, (pairs,),
        x, bank.sources, moved, x.shape[1], moved.shape[1], x.stride(0), *_routing_arguments(x, bank, grouping),
        COLUMNS=_COLUMNS,
    )  # fmt: skip
    return moved


def _routing_arguments(x: Tensor, bank: Bank, grouping: Grouping) -> tuple:
    pairs_an_input = grouping.pairs.shape[0] // x.shape[0]
    first, count = bank.matrices.start, len(bank.matrices)
    return grouping.pairs, grouping.starts, pairs_an_input, bank.entries, first, count, power_of_two_above(count)


@triton.jit(do_not_specialize=["rows", "has_bias", "band", "pairs_an_input", "first_matrix", "matrices"])
def _multiply_grouped(
    x: tl.tensor, out: tl.tensor, bias: tl.tensor, partials: tl.tensor, arrivals: tl.tensor, rows: tl.tensor,
    first_output: tl.tensor, outputs: tl.tensor, columns: tl.tensor, x_stride: tl.tensor, out_stride: tl.tensor,
    has_bias: tl.tensor, band: tl.tensor,
    pairs: tl.tensor, starts: tl.tensor, pairs_an_input: tl.tensor, entries: tl.tensor, first_matrix: tl.tensor,
    matrices: tl.tensor, MATRICES: tl.constexpr,
    words: tl.tensor, scales: tl.tensor, row_scale: tl.tensor, padded_rows: tl.tensor, step_stride: tl.tensor,
    row_stride: tl.tensor,
    KIND: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr, ADJACENT: tl.constexpr, TABLE: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, CAN_SPLIT: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    tile = tl.program_id(1) * band + tl.program_id(0) % band
    across = tl.program_id(0) // band
    starts += first_matrix
    matrix, tiles_before = _find_tile(starts, matrices, tile, MATRICES, ROWS)
    if matrix >= matrices:
        return
    steps, number, first_step, first_group, group_shift = _entry(entries, matrix)
    places = tl.load(starts + matrix) + (tile - tiles_before) * ROWS + tl.arange(0, ROWS)
    present = places < tl.load(starts + matrix + 1)
    if steps == 0:
        return
    m = tl.load(pairs + places, present, other=0)
    n = across.to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    arrived = arrivals + tile * (tl.num_programs(0) // band) + across
    multiply_tile(
        (m // pairs_an_input).to(tl.int64), m.to(tl.int64), present, n,
        x, out + first_output, bias + number * padded_rows, partials, arrived, rows, outputs, columns, x_stride,
        out_stride, has_bias, steps, tl.cdiv(steps, tl.num_programs(2)),
        words + first_step * step_stride, scales + first_group * padded_rows, row_scale + number * padded_rows,
        padded_rows, step_stride, row_stride, group_shift, KIND, BITS, SPAN, ADJACENT, TABLE, CAN_SPLIT, STAGES,
    )  # fmt: skip


@triton.jit
def _find_tile(
    starts: tl.tensor, matrices: tl.tensor, tile: tl.tensor, MATRICES: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The matrix that has this tile, or at least `matrices` if none has, and the tiles of the matrices before it."""
    each = tl.arange(0, MATRICES)
    counts = tl.load(starts + each + 1, each < matrices, other=0) - tl.load(starts + each, each < matrices, other=0)
    tile_counts = (counts + (ROWS - 1)) // ROWS
    is_before = tl.cumsum(tile_counts) <= tile
    return tl.sum(is_before.to(tl.int32)), tl.sum(tl.where(is_before, tile_counts, 0))


@triton.jit
def _entry(entries: tl.tensor, matrix: tl.tensor) -> tuple[tl.tensor, ...]:
    """A `banks.Entry`, with the fields that make addresses as int64."""
    entry = entries + matrix * _FIELDS
    number = tl.load(entry + 1).to(tl.int64)
    first_step = tl.load(entry + 2).to(tl.int64)
    first_group = tl.load(entry + 3).to(tl.int64)
    return tl.load(entry), number, first_step, first_group, tl.load(entry + 4)


@triton.jit(do_not_specialize=["pairs_an_input", "first_matrix", "matrices"])
def _reorder(
    x: tl.tensor, sources: tl.tensor, moved: tl.tensor, x_width: tl.tensor, width: tl.tensor, x_stride: tl.tensor,
    pairs: tl.tensor, starts: tl.tensor, pairs_an_input: tl.tensor, entries: tl.tensor, first_matrix: tl.tensor,
    matrices: tl.tensor, MATRICES: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each pair that chose one of the bank's matrices: a tile of one row."""
    starts += first_matrix
    matrix, _ = _find_tile(starts, matrices, tl.program_id(0), MATRICES, 1)
    if matrix >= matrices:
        return
    steps, number, _, _, _ = _entry(entries, matrix)
    pair = tl.load(pairs + tl.load(starts) + tl.program_id(0)).to(tl.int64)
    x += pair // pairs_an_input * x_stride
    for first in range(0, steps * STEP, COLUMNS):
        take_run(x, sources + number * width, moved + pair * width, x_width, width, first + tl.arange(0, COLUMNS))
