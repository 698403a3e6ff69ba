"""The causal convolution and the gated delta rule. A program owns a slice of a sequence's state from read to write."""

import triton
import triton.language as tl
from torch import Tensor

from quantserve_kernels.cuda.gpu import Gpu, ceil_div, power_of_two_above
from quantserve_kernels.cuda.numerics import load, softplus, store
from quantserve_kernels.cuda.sequences import SCAN, SHORT_QUERY, clear_padding, long_lanes, next_in_lane
from quantserve_kernels.ops import Batch

INDICES = ["starts", "reads", "writes", "sequences", "tokens", "fewest", "most"]
_CHUNK_LEVELS = tl.constexpr(4)
_CHUNK = tl.constexpr(16)


def causal_conv(
    gpu: Gpu, x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, batch: Batch, out: Tensor
) -> None:
    channels, width = weight.shape
    tokens, sequences = x.shape[0], batch.state_reads.shape[0]

    def launch(lanes: int, fewest: int, most: int, at_once: int, columns: int) -> None:
        # Only a sequence's first tile reads the state, so it must cover every token that looks that far back.
        gpu.launch(
            _causal_conv, (lanes, ceil_div(channels, columns)),
            x, weight, bias, states, out, batch.query_starts, batch.state_reads, batch.state_writes,
            sequences, tokens, fewest, most, channels, x.stride(0), weight.stride(0), states.stride(0),
            WIDTH=width, TOKENS=max(at_once, power_of_two_above(width)), COLUMNS=columns, IS_LONG=fewest > 1,
        )  # fmt: skip

    if lanes := long_lanes(gpu, batch, tokens, ceil_div(channels, 64)):
        launch(lanes, SHORT_QUERY.value + 1, tokens, at_once=32, columns=64)
    launch(sequences, 1, SHORT_QUERY.value, at_once=4, columns=256)


def gated_delta(
    gpu: Gpu,
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    states: Tensor,
    batch: Batch,
    out: Tensor,
) -> None:
    """Short queries go token by token. Long ones go by chunks, as matrix products."""
    _, heads, key_dim, value_dim = states.shape
    sequences, key_heads = batch.state_reads.shape[0], (qkv.shape[1] - heads * value_dim) // (2 * key_dim)
    tokens = qkv.shape[0]

    def launch(lanes: int, fewest: int, most: int, columns: int, warps: int) -> None:
        gpu.launch(
            _gated_delta, (lanes, heads, ceil_div(value_dim, columns)),
            qkv, a, b, a_log, dt_bias, states, out, batch.query_starts, batch.state_reads, batch.state_writes,
            sequences, tokens, fewest, most, key_heads, qkv.stride(0), a.stride(0), b.stride(0), states.stride(0),
            key_dim**-0.5, KEY_DIM=key_dim, VALUE_DIM=value_dim, KEY_ROWS=max(16, power_of_two_above(key_dim)),
            VALUE_COLUMNS=columns, CHUNKED=fewest > 1, num_warps=warps,
        )  # fmt: skip

    lanes = long_lanes(gpu, batch, tokens, heads * ceil_div(value_dim, 16)) if gpu.has_tensor_cores else 0
    if lanes:  # a chunk's products need most of the registers
        launch(lanes, SHORT_QUERY.value + 1, tokens, columns=16, warps=8)
    launch(sequences, 1, SHORT_QUERY.value if lanes else tokens, columns=32, warps=4)


@triton.jit(do_not_specialize=INDICES)
def _causal_conv(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, states: tl.tensor, out: tl.tensor, starts: tl.tensor,
    reads: tl.tensor, writes: tl.tensor, sequences: tl.tensor, tokens: tl.tensor, fewest: tl.tensor, most: tl.tensor,
    channels: tl.tensor, x_stride: tl.tensor, weight_stride: tl.tensor, state_stride: tl.tensor,
    WIDTH: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr, IS_LONG: tl.constexpr,
) -> None:  # fmt: skip
    """Takes the sequences of `fewest` to `most` tokens."""
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]

    AT_ONCE: tl.constexpr = SCAN if IS_LONG else 1
    sequence = next_in_lane(starts, sequences, tl.program_id(0), fewest, most, AT_ONCE)
    while sequence < sequences:
        start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
        read = tl.load(reads + sequence).to(tl.int64)
        for first in range(start, end, TOKENS):
            token = first + tl.arange(0, TOKENS)[:, None].to(tl.int64)
            inside = (token < end) & (channel < channels)
            total = tl.zeros((TOKENS, COLUMNS), tl.float32)
            taps = ()
            for i in tl.static_range(WIDTH):
                source = token - (WIDTH - 1 - i)
                tap = load(x + source * x_stride + channel, inside & (source >= start))
                if i < WIDTH - 1:
                    earlier = states + read * state_stride + (source - start + WIDTH - 1) * channels + channel
                    tap += load(earlier, inside & (source < start) & (read >= 0))
                total += tap * load(weight + channel * weight_stride + i, channel < channels)
                taps += (tap,)  # type: ignore[assignment]  # Triton reads an annotation as a declaration
            if bias is not None:
                total += load(bias + channel, channel < channels)
            store(out + token * channels + channel, total * tl.sigmoid(total), inside)
            write = tl.load(writes + token, token < end, other=-1).to(tl.int64)
            tl.debug_barrier()  # the slot written may be the one just read
            for i in tl.static_range(1, WIDTH):
                tl.store(states + write * state_stride + (i - 1) * channels + channel, taps[i], inside & (write >= 0))
        sequence = next_in_lane(starts, sequences, sequence + tl.num_programs(0), fewest, most, AT_ONCE)
    if not IS_LONG:
        clear_padding(out + channel, channel < channels, channels, starts, sequences, tokens)


@triton.jit(do_not_specialize=[*INDICES, "a", "b", "key_heads", "a_stride", "b_stride"])
def _gated_delta(
    qkv: tl.tensor, a: tl.tensor, b: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor, states: tl.tensor, out: tl.tensor,
    starts: tl.tensor, reads: tl.tensor, writes: tl.tensor, sequences: tl.tensor, tokens: tl.tensor, fewest: tl.tensor,
    most: tl.tensor, key_heads: tl.tensor, qkv_stride: tl.tensor, a_stride: tl.tensor, b_stride: tl.tensor,
    state_stride: tl.tensor, query_scale: tl.tensor,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEY_ROWS: tl.constexpr, VALUE_COLUMNS: tl.constexpr,
    CHUNKED: tl.constexpr,
) -> None:  # fmt: skip
    """Takes the sequences of `fewest` to `most` tokens."""
    head, heads = tl.program_id(1), tl.num_programs(1)
    key, value = tl.arange(0, KEY_ROWS), tl.program_id(2) * VALUE_COLUMNS + tl.arange(0, VALUE_COLUMNS)
    in_key, in_value = key < KEY_DIM, value < VALUE_DIM
    queries = qkv + head // (heads // key_heads) * KEY_DIM + key
    keys = queries + key_heads * KEY_DIM
    values = qkv + 2 * key_heads * KEY_DIM + head * VALUE_DIM + value
    outputs = out + head * VALUE_DIM + value
    rate, bias = -tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head)
    cells = states + (head * KEY_DIM + key[:, None]) * VALUE_DIM + value[None, :]
    in_state = in_key[:, None] & in_value[None, :]

    AT_ONCE: tl.constexpr = SCAN if CHUNKED else 1
    sequence = next_in_lane(starts, sequences, tl.program_id(0), fewest, most, AT_ONCE)
    while sequence < sequences:
        first, end = tl.load(starts + sequence).to(tl.int64), tl.load(starts + sequence + 1)
        read = tl.load(reads + sequence).to(tl.int64)
        state = load(cells + read * state_stride, in_state & (read >= 0))
        tl.debug_barrier()  # the slot written may be this one

        while first < end:
            if CHUNKED:
                count = chunk_length(writes, first, end, _CHUNK)
                token = (first + tl.arange(0, _CHUNK))[:, None]
            else:
                count, token = 1, first
            present, taken = token < end, token < first + count
            q = _unit(load(queries + token * qkv_stride, present & in_key))
            k = _unit(load(keys + token * qkv_stride, present & in_key))
            v = load(values + token * qkv_stride, present & in_value)
            log_decay = tl.where(taken, rate * softplus(load(a + token * a_stride + head, present) + bias), 0.0)
            beta = tl.where(taken, tl.sigmoid(load(b + token * b_stride + head, present)), 0.0)
            if CHUNKED:
                state, result = _chunk(state, q.to(tl.float16), k.to(tl.float16), v, log_decay, beta)
            else:
                state *= tl.exp(log_decay)
                state += k[:, None] * (beta * (v - tl.sum(state * k[:, None], 0)))[None, :]
                result = tl.sum(state * q[:, None], 0)
            store(outputs + token * heads * VALUE_DIM, result * query_scale, taken & in_value)
            first += count
            write = tl.load(writes + first - 1).to(tl.int64)
            if write >= 0:
                tl.store(cells + write * state_stride, state, in_state)
        sequence = next_in_lane(starts, sequences, sequence + tl.num_programs(0), fewest, most, AT_ONCE)
    if not CHUNKED:
        clear_padding(outputs, in_value, heads * VALUE_DIM, starts, sequences, tokens)


@triton.jit
def chunk_length(writes: tl.tensor, first: tl.tensor, end: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """A chunk ends early at a token whose state is kept."""
    index = tl.arange(0, CHUNK)
    kept = tl.load(writes + first + index, first + index < end, other=-1) >= 0
    return tl.minimum(tl.min(tl.where(kept, index + 1, CHUNK)), end - first)


@triton.jit
def _chunk(
    state: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, log_decay: tl.tensor, beta: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Each token's correction u depends on those before it: (I + A) u = beta (v - decayed k S), A strictly lower."""
    i, j = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    running = tl.sum(tl.where(i <= j, log_decay, 0.0), 0)
    log_since_start, log_whole = running[:, None], tl.min(running)
    between = tl.where(i >= j, tl.exp(tl.minimum(log_since_start - running[None, :], 0.0)), 0.0)
    lower = beta * between * _product(k, k.trans())
    # Invert diagonal blocks of twice the size each round, which unlike a power series stays well conditioned.
    inverse = tl.where(i == j, 1.0, tl.where((i > j) & (i ^ j == 1), -lower, 0.0))
    for level in tl.static_range(1, _CHUNK_LEVELS):
        corner = tl.where((i > j) & ((i ^ j) >> level == 1), lower, 0.0)
        inverse -= _product(_product(inverse, corner), inverse)
    since_start = tl.exp(log_since_start)
    u = _product(inverse, beta * (v - since_start * _product(k, state)))
    result = since_start * _product(q, state) + _product(between * _product(q, k.trans()), u)
    return state * tl.exp(log_whole) + _product(k.trans(), u * tl.exp(log_whole - log_since_start)), result


@triton.jit
def _product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """float16 is as precise as TF32 in half the registers, and unit keys keep the state within its range."""
    return tl.dot(a.to(tl.float16), b.to(tl.float16))


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, len(x.shape) - 1, keep_dims=True) + 1e-6)
