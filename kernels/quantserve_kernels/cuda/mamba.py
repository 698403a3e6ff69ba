"""Mamba-2's selective scan. A program owns some columns of one head's state, from read to write."""

import triton
import triton.language as tl
from torch import Tensor

from quantserve_kernels.cuda.gpu import Gpu, ceil_div, power_of_two_above
from quantserve_kernels.cuda.numerics import dot, load, softplus, store, widen
from quantserve_kernels.cuda.recurrent import INDICES, chunk_length
from quantserve_kernels.cuda.sequences import SCAN, SHORT_QUERY, clear_padding, long_lanes, next_in_lane
from quantserve_kernels.ops import Batch

_COLUMNS = 32  # 128 bytes of each row of the state


def selective_scan(
    gpu: Gpu,
    xbc: Tensor,
    dt: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    skip: Tensor,
    states: Tensor,
    batch: Batch,
    out: Tensor,
) -> None:
    """Short queries go token by token. Long ones go by chunks, as matrix products (state space duality)."""
    _, heads, state_size, head_dim = states.shape
    tokens, sequences = xbc.shape[0], batch.state_reads.shape[0]
    groups = (xbc.shape[1] - heads * head_dim) // (2 * state_size)
    rows = max(16, power_of_two_above(state_size))
    parts = ceil_div(head_dim, _COLUMNS)

    def launch(lanes: int, fewest: int, most: int, chunk: int) -> None:
        gpu.launch(
            _selective_scan, (lanes, heads, parts),
            xbc, dt, a_log, dt_bias, skip, states, out, batch.query_starts, batch.state_reads, batch.state_writes,
            sequences, tokens, fewest, most, groups, xbc.stride(0), dt.stride(0), states.stride(0),
            STATE_SIZE=state_size, HEAD_DIM=head_dim, ROWS=rows, COLUMNS=_COLUMNS, CHUNK=chunk,
            num_warps=4 if chunk == 1 and rows <= 128 else 8,
        )  # fmt: skip

    lanes = long_lanes(gpu, batch, tokens, heads * parts) if gpu.has_tensor_cores else 0
    if lanes:
        launch(lanes, SHORT_QUERY.value + 1, tokens, chunk=32 if rows <= 128 else 16)
    launch(sequences, 1, SHORT_QUERY.value if lanes else tokens, chunk=1)


@triton.jit(do_not_specialize=[*INDICES, "dt", "groups", "dt_stride"])
def _selective_scan(
    xbc: tl.tensor, dt: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor, skip: tl.tensor, states: tl.tensor,
    out: tl.tensor, starts: tl.tensor, reads: tl.tensor, writes: tl.tensor, sequences: tl.tensor, tokens: tl.tensor,
    fewest: tl.tensor, most: tl.tensor, groups: tl.tensor, xbc_stride: tl.tensor, dt_stride: tl.tensor,
    state_stride: tl.tensor,
    STATE_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Takes the sequences of `fewest` to `most` tokens."""
    head, heads = tl.program_id(1), tl.num_programs(1)
    row, column = tl.arange(0, ROWS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    in_rows, in_columns = row < STATE_SIZE, column < HEAD_DIM
    xs = xbc + head * HEAD_DIM + column
    bs = xbc + heads * HEAD_DIM + head // (heads // groups) * STATE_SIZE + row
    cs = bs + groups * STATE_SIZE
    outputs = out + head * HEAD_DIM + column
    rate, bias, skip_gain = -tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head), tl.load(skip + head)
    cells = states + (head * STATE_SIZE + row[:, None]) * HEAD_DIM + column[None, :]
    in_state = in_rows[:, None] & in_columns[None, :]

    AT_ONCE: tl.constexpr = SCAN if CHUNK > 1 else 1
    sequence = next_in_lane(starts, sequences, tl.program_id(0), fewest, most, AT_ONCE)
    while sequence < sequences:
        first, end = tl.load(starts + sequence).to(tl.int64), tl.load(starts + sequence + 1)
        read = tl.load(reads + sequence).to(tl.int64)
        state = load(cells + read * state_stride, in_state & (read >= 0))
        tl.debug_barrier()  # the slot written may be this one

        while first < end:
            if CHUNK > 1:
                count = chunk_length(writes, first, end, CHUNK)
                token = (first + tl.arange(0, CHUNK))[:, None]
            else:
                count, token = 1, first
            present, taken = token < end, token < first + count
            x = load(xs + token * xbc_stride, present & in_columns)
            b = tl.load(bs + token * xbc_stride, present & in_rows, other=0.0)
            c = tl.load(cs + token * xbc_stride, present & in_rows, other=0.0)
            step = tl.where(taken, softplus(load(dt + token * dt_stride + head, present) + bias), 0.0)
            if CHUNK > 1:
                state, result = _chunk(state, step * x, b, c, rate * step)
            else:
                state = state * tl.exp(rate * step) + widen(b)[:, None] * (step * x)[None, :]
                result = tl.sum(state * widen(c)[:, None], 0)
            store(outputs + token * heads * HEAD_DIM, result + skip_gain * x, taken & in_columns)
            first += count
            write = tl.load(writes + first - 1).to(tl.int64)
            if write >= 0:
                tl.store(cells + write * state_stride, state, in_state)
        sequence = next_in_lane(starts, sequences, sequence + tl.num_programs(0), fewest, most, AT_ONCE)
    if CHUNK == 1:
        clear_padding(outputs, in_columns, heads * HEAD_DIM, starts, sequences, tokens)


@triton.jit
def _chunk(state: tl.tensor, x: tl.tensor, b: tl.tensor, c: tl.tensor, log_decay: tl.tensor) -> tuple[tl.tensor, ...]:
    """The new state and the outputs: what is left of the old state, plus decayed causal attention within the chunk.

    Nothing bounds the state, so float16 could not hold it. Products of float32 are TF32.
    """
    CHUNK: tl.constexpr = x.shape[0]
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    running = tl.sum(tl.where(i <= j, log_decay, 0.0), 0)
    log_since_start, log_whole = running[:, None], tl.min(running)
    between = tl.where(i >= j, tl.exp(tl.minimum(log_since_start - running[None, :], 0.0)), 0.0)
    scores = between * dot(c, b.trans(), tl.zeros((CHUNK, CHUNK), tl.float32))
    result = tl.dot(scores, x, tl.exp(log_since_start) * tl.dot(widen(c), state))
    return tl.dot(widen(b).trans(), x * tl.exp(log_whole - log_since_start), state * tl.exp(log_whole)), result
