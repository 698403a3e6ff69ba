"""Find a program's sequences on the device, so that no grid depends on how a step's rows are shared among them."""

import triton
import triton.language as tl

from quantserve_kernels.cuda.gpu import Gpu, ceil_div
from quantserve_kernels.cuda.numerics import store
from quantserve_kernels.ops import Batch

SHORT_QUERY = tl.constexpr(8)  # decoding, with room for speculated tokens
SCAN = tl.constexpr(256)  # sequences that a program looks at in one go
_PROGRAMS_A_PROCESSOR = 4


def most_long(batch: Batch, tokens: int) -> int:
    """How many of a step's sequences can have a long query."""
    if batch.longest_query <= SHORT_QUERY.value:
        return 0
    return min(batch.query_starts.shape[0] - 1, tokens // (SHORT_QUERY.value + 1))


def long_lanes(gpu: Gpu, batch: Batch, tokens: int, programs_each: int) -> int:
    """How many long queries to work on at once: enough to fill the GPU. The others take turns."""
    return min(most_long(batch, tokens), ceil_div(_PROGRAMS_A_PROCESSOR * gpu.processors, programs_each))


@triton.jit
def rows_of(starts: tl.tensor, sequence: tl.tensor, sequences: tl.tensor) -> tuple[tl.tensor, ...]:
    """The first row and the number of rows. A sequence past the last has none."""
    start = tl.load(starts + sequence, sequence < sequences, other=0)
    return start, tl.load(starts + sequence + 1, sequence < sequences, other=0) - start


@triton.jit
def next_in_lane(
    starts: tl.tensor, sequences: tl.tensor, first: tl.tensor, fewest: tl.tensor, most: tl.tensor, AT_ONCE: tl.constexpr
) -> tl.tensor:
    """The lane's next sequence from `first` on that has `fewest` to `most` rows, or else `sequences`.

    Grid axis 0 is the lanes, and sequence s is in lane `s % lanes`.
    """
    found = sequences
    while (found == sequences) & (first < sequences):
        sequence = first + tl.arange(0, AT_ONCE) * tl.num_programs(0)
        _, count = rows_of(starts, sequence, sequences)
        found = tl.min(tl.where((count >= fewest) & (count <= most), sequence, sequences))
        first += AT_ONCE * tl.num_programs(0)
    return found


@triton.jit
def clear_padding(
    outputs: tl.tensor, inside: tl.tensor, row_stride: tl.tensor, starts: tl.tensor, sequences: tl.tensor,
    tokens: tl.tensor,
) -> None:  # fmt: skip
    """Zero some columns of the rows that follow the last sequence. The programs of grid axis 0 share those rows."""
    for row in range(tl.load(starts + sequences) + tl.program_id(0), tokens, tl.num_programs(0)):
        store(outputs + tl.cast(row, tl.int64) * row_stride, tl.zeros(outputs.shape, tl.float32), inside)
