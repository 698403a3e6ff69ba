"""Share attention among programs, by the lengths that the device holds.

A long query is cut into tiles of rows. A short one's context is cut into pieces if it is long beside the others:
the launch has a fixed number of programs for pieces, and each context gets them by its share of all the keys.
"""

import triton
import triton.language as tl

from quantserve_kernels.cuda.sequences import SCAN, SHORT_QUERY, rows_of

LEAST_PIECE = tl.constexpr(128)  # keys. Contexts are measured in this unit, so that their sum fits 32 bits.
MOST_SPLITS = tl.constexpr(128)  # of one context


@triton.jit
def find_tile(
    index: tl.tensor, starts: tl.tensor, sequences: tl.tensor, group: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The sequence that has the `index`th of all the long queries' tiles, and which of its own that is."""
    sequence, skipped, total = 0, 0, 0
    for first in range(0, sequences, SCAN):
        _, count = rows_of(starts, first + tl.arange(0, SCAN), sequences)
        tiles = tl.where(count > SHORT_QUERY, tl.cdiv(count * group, ROWS), 0)
        sequence, skipped, total = _skip(index, tiles, sequence, skipped, total)
    return sequence, index - skipped


@triton.jit
def find_piece(
    index: tl.tensor, starts: tl.tensor, lengths: tl.tensor, sequences: tl.tensor, window: tl.tensor, pieces: tl.tensor
) -> tuple[tl.tensor, ...]:
    """A sequence, which split of its context to take, and how many splits it has.

    The first `pieces` indexes take the contexts that are split, which are the longest work. Each later one takes a
    sequence whole, unless that is split. An index with no work gets a sequence past the last.
    """
    units = 0
    for first in range(0, sequences, SCAN):
        units += tl.sum(_units(starts, lengths, first + tl.arange(0, SCAN), sequences, window))
    share = tl.maximum(tl.cdiv(units, pieces), 1)

    sequence, skipped = index - pieces, index
    if index < pieces:
        sequence, skipped, total = 0, 0, 0
        for first in range(0, sequences, SCAN):
            each = _splits(_units(starts, lengths, first + tl.arange(0, SCAN), sequences, window), share)
            sequence, skipped, total = _skip(index, tl.where(each > 1, each, 0), sequence, skipped, total)
    splits = _splits(_units(starts, lengths, sequence, sequences, window), share)
    return tl.where((index < pieces) == (splits > 1), sequence, sequences), index - skipped, splits


@triton.jit
def _units(
    starts: tl.tensor, lengths: tl.tensor, sequence: tl.tensor, sequences: tl.tensor, window: tl.tensor
) -> tl.tensor:
    """How much of its context a short query reads."""
    _, count = rows_of(starts, sequence, sequences)
    length = tl.load(lengths + sequence, sequence < sequences, other=0)
    return tl.where((count > 0) & (count <= SHORT_QUERY), tl.minimum(length, window) // LEAST_PIECE, 0)


@triton.jit
def _splits(units: tl.tensor, share: tl.tensor) -> tl.tensor:
    """Rounded down, so that there are enough programs for the pieces of all contexts."""
    return tl.maximum(tl.minimum(units // share, MOST_SPLITS), 1)


@triton.jit
def _skip(
    index: tl.tensor, work: tl.tensor, sequence: tl.tensor, skipped: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Go past the sequences whose `work` ends before `index`. `total` is the work of all that were looked at."""
    is_before = total + tl.cumsum(work, 0) <= index
    sequence += tl.sum(is_before.to(tl.int32))
    return sequence, skipped + tl.sum(tl.where(is_before, work, 0)), total + tl.sum(work)
