"""Paged causal attention for steps that mix prefill and decode.

A tile's rows are (token, head) pairs that share a KV head, so keys and values are read once for a
whole group. Short queries take narrow tiles and split their context among several programs; long
ones take wide tiles. Each launch skips the other's sequences, and no grid depends on device data.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantserve_kernels.cuda.gpu import Gpu, ceil_div, power_of_two_above
from quantserve_kernels.cuda.numerics import dot, from_e4m3, load, narrow, store
from quantserve_kernels.ops import Batch, KVCache

SHORT_QUERY = tl.constexpr(8)  # decoding, with room for speculated tokens
_MOST_SPLITS = tl.constexpr(32)
_LEAST_SHARE = tl.constexpr(128)  # keys for one split; a multiple of every tile's
_SHORT_ROWS = 16
_NO_WINDOW = 2**30


def attend(
    gpu: Gpu, q: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None, half: torch.dtype, out: Tensor
) -> None:
    tokens, heads, dim = q.shape
    sequences, group = batch.context_lengths.shape[0], heads // cache.kv_heads
    keys, values = cache.keys, cache.values
    if keys.dtype == torch.float8_e4m3fn and not gpu.has_fp8:
        keys, values = keys.view(torch.uint8), values.view(torch.uint8)
    columns = max(16, power_of_two_above(dim))

    def launch(grid: tuple[int, ...], partials: Tensor | None, short_tokens: int, tile: dict[str, int]) -> None:
        gpu.launch(
            _attend, grid,
            q, keys, values, out, partials, batch.query_starts, batch.context_lengths, batch.block_tables,
            scale * cache.key_scale * math.log2(math.e), cache.value_scale, window or _NO_WINDOW,
            sequences, short_tokens, group, batch.block_tables.stride(0), q.stride(0), q.stride(1),
            DIM=dim, COLUMNS=columns, PAGE=cache.block_size,
            HALF=tl.bfloat16 if half == torch.bfloat16 else tl.float16, **tile,
        )  # fmt: skip

    has_long = batch.longest_query > SHORT_QUERY.value
    if has_long:
        tile = _long_tile(gpu, columns)
        launch((tokens * group // tile["ROWS"] + sequences, cache.kv_heads, 1), None, 0, tile)
    if sequences > 1 or not has_long:
        short_tokens = min(batch.longest_query, SHORT_QUERY.value)
        tiles = sequences * ceil_div(short_tokens * group, _SHORT_ROWS)
        longest = min(batch.block_tables.shape[1] * cache.block_size, window or _NO_WINDOW)
        wanted = 4 * gpu.processors // (tiles * cache.kv_heads)
        splits = max(1, min(wanted, _MOST_SPLITS.value, ceil_div(longest, _LEAST_SHARE.value)))
        # Each split of a row leaves its normalized output, then the log of its weight.
        partials = gpu.empty(
            sequences * short_tokens * heads if splits > 1 else 1, splits, dim + 16, dtype=torch.float32
        )
        launch((tiles, cache.kv_heads, splits), partials, short_tokens, _short_tile(gpu, columns))
        if splits > 1:
            gpu.launch(
                _combine, (sequences, short_tokens, heads),
                partials, out, batch.query_starts, splits, DIM=dim, COLUMNS=columns,
            )  # fmt: skip


def _short_tile(gpu: Gpu, columns: int) -> dict[str, int]:
    if not gpu.has_tensor_cores:
        return {"ROWS": _SHORT_ROWS, "KEYS": 16, "num_warps": 8, "num_stages": 1}
    return {"ROWS": _SHORT_ROWS, "KEYS": 64 if columns <= 128 else 32, "num_warps": 4, "num_stages": 3}


def _long_tile(gpu: Gpu, columns: int) -> dict[str, int]:
    if not gpu.has_tensor_cores:
        return _short_tile(gpu, columns)
    rows, keys = (64, 32) if columns > 128 else (128, 64)
    if columns >= 128 and gpu.capability not in (90, 100):  # the others pass keys through registers, and would spill
        rows, keys = (64, 16) if columns > 128 else (64, 64)
    return {"ROWS": rows, "KEYS": keys, "num_warps": 8, "num_stages": 3}


@triton.jit(
    do_not_specialize=["starts", "lengths", "tables", "window", "sequences", "short_tokens", "group", "table_stride"]
)
def _attend(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, out: tl.tensor, partials: tl.tensor, starts: tl.tensor,
    lengths: tl.tensor, tables: tl.tensor, score_scale: tl.tensor, value_scale: tl.tensor, window: tl.tensor,
    sequences: tl.tensor, short_tokens: tl.tensor, group: tl.tensor, table_stride: tl.tensor, q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    DIM: tl.constexpr, COLUMNS: tl.constexpr, PAGE: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """The short launch is the one that has `partials`."""
    kv_head, kv_heads = tl.program_id(1), tl.num_programs(1)
    if partials is None:
        sequence, tile = _find_tile(starts, sequences, group, ROWS)
    else:
        tiles_each = tl.num_programs(0) // sequences
        sequence, tile = tl.program_id(0) // tiles_each, tl.program_id(0) % tiles_each
    start = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - start
    length = tl.load(lengths + sequence)
    not_mine = count <= SHORT_QUERY if partials is None else count > SHORT_QUERY
    if not_mine | (tile * ROWS >= count * group):
        return

    row = tile * ROWS + tl.arange(0, ROWS)
    token, head = row // group, kv_head * group + row % group
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (token < count)[:, None] & (column < DIM)
    flat_token = (start + token).to(tl.int64)
    queries = tl.load(q + (flat_token * q_stride + head * q_head_stride)[:, None] + column, inside, other=0.0)
    if queries.dtype != HALF:
        queries = narrow(queries, HALF)

    position = length - count + token
    oldest = tl.maximum(length - count + tile * ROWS // group - window + 1, 0)
    begin = oldest // KEYS * KEYS
    end = tl.minimum(length - count + (tile * ROWS + ROWS - 1) // group + 1, length)
    split, splits = tl.program_id(2), tl.num_programs(2)
    if partials is not None:
        share = tl.cdiv(end - begin, splits * _LEAST_SHARE) * _LEAST_SHARE
        begin += split * share
        end = tl.minimum(end, begin + share)

    table = tables + sequence.to(tl.int64) * table_stride
    most = tl.full((ROWS,), -1e30, tl.float32)  # finite, so that a row which sees nothing stays zero
    weight = tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(begin, end, KEYS):
        key = first + tl.arange(0, KEYS)
        page = tl.load(table + key // PAGE, key < end, other=0).to(tl.int64)
        place = (((page * kv_heads + kv_head) * PAGE + tl.arange(0, KEYS) % PAGE) * DIM)[:, None] + column
        # Pages before the window may be another sequence's, and a weight of zero would not hide their NaN.
        cached = ((key >= oldest) & (key < end))[:, None] & (column < DIM)
        scores = dot(queries, _cached(keys + place, cached, HALF).trans(), tl.zeros((ROWS, KEYS), tl.float32))
        distance = position[:, None] - key[None, :]
        visible = distance.to(tl.uint32, bitcast=True) < window.to(tl.uint32, bitcast=True)  # nor negative
        scores = tl.where(visible, scores * score_scale, float("-inf"))
        new_most = tl.maximum(most, tl.max(scores, 1))
        shares, fading = tl.exp2(scores - new_most[:, None]), tl.exp2(most - new_most)
        most, weight = new_most, weight * fading + tl.sum(shares, 1)
        total = dot(narrow(shares, HALF), _cached(values + place, cached, HALF), total * fading[:, None])

    weight = tl.maximum(weight, 1e-30)
    total *= (value_scale / weight)[:, None]
    heads = kv_heads * group
    if partials is not None and splits > 1:
        results = partials + (((sequence.to(tl.int64) * short_tokens + token) * heads + head) * splits + split) * (
            DIM + 16
        )
        tl.store(results[:, None] + column, total, inside)
        tl.store(results + DIM, most + tl.log2(weight), token < count)
    else:
        store(out + ((flat_token * heads + head) * DIM)[:, None] + column, total, inside)


@triton.jit
def _cached(pointers: tl.tensor, mask: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    x = tl.load(pointers, mask, other=0.0)
    return x if x.dtype == HALF else from_e4m3(x, HALF)


@triton.jit
def _find_tile(starts: tl.tensor, sequences: tl.tensor, group: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Sequence s owns the tiles from `starts[s] * group // ROWS + s`, which leaves each one enough."""
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # a prompt's last tiles take longest, so they start first
    sequence = -1
    for first in range(0, sequences, 256):
        s = first + tl.arange(0, 256)
        first_tiles = tl.load(starts + s, s < sequences, other=0) * group // ROWS + s
        sequence += tl.sum(((first_tiles <= tile) & (s < sequences)).to(tl.int32))
    return sequence, tile - tl.load(starts + sequence) * group // ROWS - sequence


@triton.jit(do_not_specialize=["starts", "splits"])
def _combine(
    partials: tl.tensor, out: tl.tensor, starts: tl.tensor, splits: tl.tensor, DIM: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    sequence, token, head = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    heads = tl.num_programs(2)
    start = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - start
    split, column = tl.arange(0, _MOST_SPLITS), tl.arange(0, COLUMNS)
    results = partials + (((sequence * tl.num_programs(1) + token) * heads + head) * splits + split) * (DIM + 16)
    logs = tl.load(results + DIM, split < splits, other=float("-inf"))
    parts = load(results[:, None] + column[None, :], (split < splits)[:, None] & (column < DIM)[None, :])
    if (token < count) & (count <= SHORT_QUERY):
        weights = tl.exp2(logs - tl.max(logs))
        total = tl.sum(parts * weights[:, None], 0) / tl.sum(weights)
        store(out + ((start + token).to(tl.int64) * heads + head) * DIM + column, total, column < DIM)
