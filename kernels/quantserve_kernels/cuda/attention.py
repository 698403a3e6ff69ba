"""Paged causal attention for steps that mix prefill and decode.

A tile's rows are (token, head) pairs that share a KV head, so keys and values are read once for a
whole group. Short queries take narrow tiles and split their context among several programs; long
ones take wide tiles. Each launch skips the other's sequences, and no grid depends on device data.

Latent attention is the case of one KV head whose values are its keys' first columns.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantserve_kernels.cuda.attention_tiles import AttentionTile, Heads, long_tile, short_tile
from quantserve_kernels.cuda.gpu import Gpu, ceil_div, power_of_two_above
from quantserve_kernels.cuda.numerics import dot, from_e4m3, load, narrow, store
from quantserve_kernels.ops import Batch, KVCache, LatentCache

SHORT_QUERY = tl.constexpr(8)  # decoding, with room for speculated tokens
_MOST_SPLITS = tl.constexpr(32)
_LEAST_SHARE = tl.constexpr(128)  # keys for one split; a multiple of every tile's
_ROWS_A_PROCESSOR = 64  # what splitting aims at
_NO_WINDOW = 2**30
_LOG2_E = tl.constexpr(math.log2(math.e))


def attend(
    gpu: Gpu,
    q: Tensor,
    cache: KVCache | LatentCache,
    batch: Batch,
    scale: float,
    half: torch.dtype,
    out: Tensor,
    window: int | None = None,
    sinks: Tensor | None = None,
    ahead: Tensor | None = None,
) -> None:
    tokens, heads, key_dim = q.shape
    if isinstance(cache, LatentCache):
        keys = _readable(gpu, cache.pages)
        # Triton prefetches no fp8 tile that two dots share, so that is loaded again, from the L2 cache.
        values = keys if keys.element_size() == 1 else None
        kv_heads, dim = 1, cache.value_width
        key_scale = value_scale = cache.scale
    else:
        keys, values = _readable(gpu, cache.keys), _readable(gpu, cache.values)
        kv_heads, dim = cache.kv_heads, key_dim
        key_scale, value_scale = cache.key_scale, cache.value_scale
    sequences, group = batch.context_lengths.shape[0], heads // kv_heads
    columns = _columns(dim)
    shape = Heads(key_dim=key_dim, value_dim=dim, group=group, is_fp8=keys.element_size() == 1)
    # Here ptxas would spill to fit two programs on a processor.
    registers = 255 if gpu.capability == 80 and shape.is_wide else None
    # Steps with and without pictures share one kernel, so that neither is compiled while serving.
    rows_ahead = batch.slots if ahead is None else ahead

    def launch(grid: tuple[int, ...], partials: Tensor | None, short_tokens: int, tile: AttentionTile) -> None:
        gpu.launch(
            _attend, grid,
            q, keys, values, sinks, out, partials, batch.query_starts, batch.context_lengths, batch.block_tables,
            rows_ahead, int(ahead is not None), scale * key_scale * _LOG2_E.value, value_scale, window or _NO_WINDOW,
            sequences, short_tokens, group, batch.block_tables.stride(0), q.stride(0), q.stride(1),
            KEY_DIM=key_dim, DIM=dim, COLUMNS=columns, REST_COLUMNS=_columns(key_dim - dim), PAGE=cache.block_size,
            HALF=tl.bfloat16 if half == torch.bfloat16 else tl.float16, ROWS=tile.rows, KEYS=tile.keys,
            num_warps=tile.warps, num_stages=tile.stages, maxnreg=registers,
        )  # fmt: skip

    has_long = batch.longest_query > SHORT_QUERY.value
    if has_long:
        tile = long_tile(gpu, shape)
        launch((tokens * group // tile.rows + sequences, kv_heads, 1), None, 0, tile)
    if sequences > 1 or not has_long:
        tile = short_tile(gpu, shape)
        short_tokens = min(batch.longest_query, SHORT_QUERY.value)
        tiles = sequences * ceil_div(short_tokens * group, tile.rows)
        longest = min(batch.block_tables.shape[1] * cache.block_size, window or _NO_WINDOW)
        wanted = _ROWS_A_PROCESSOR * gpu.processors // (tiles * tile.rows * kv_heads)
        splits = max(1, min(wanted, _MOST_SPLITS.value, ceil_div(longest, _LEAST_SHARE.value)))
        # Each split of a row leaves its normalized output, then the log of its weight.
        partials = gpu.empty(
            sequences * short_tokens * heads if splits > 1 else 1, splits, dim + 16, dtype=torch.float32
        )
        launch((tiles, kv_heads, splits), partials, short_tokens, tile)
        if splits > 1:
            gpu.launch(
                _combine, (sequences, short_tokens, heads),
                partials, out, batch.query_starts, splits, DIM=dim, COLUMNS=columns,
                num_warps=4 if columns <= 256 else 8,
            )  # fmt: skip


def _readable(gpu: Gpu, pages: Tensor) -> Tensor:
    return pages.view(torch.uint8) if pages.dtype == torch.float8_e4m3fn and not gpu.has_fp8 else pages


def _columns(dim: int) -> int:
    """Of a tile that holds so many. A dot takes at least 16."""
    return max(16, power_of_two_above(dim))


@triton.jit(
    do_not_specialize=[
        "starts", "lengths", "tables", "ahead", "has_ahead", "window", "sequences", "short_tokens", "group",
        "table_stride",
    ]
)  # fmt: skip
def _attend(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, sinks: tl.tensor, out: tl.tensor, partials: tl.tensor,
    starts: tl.tensor, lengths: tl.tensor, tables: tl.tensor, ahead: tl.tensor, has_ahead: tl.tensor,
    score_scale: tl.tensor, value_scale: tl.tensor, window: tl.tensor, sequences: tl.tensor, short_tokens: tl.tensor,
    group: tl.tensor, table_stride: tl.tensor, q_stride: tl.tensor, q_head_stride: tl.tensor,
    KEY_DIM: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr, REST_COLUMNS: tl.constexpr, PAGE: tl.constexpr,
    HALF: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """The short launch is the one that has `partials`.

    A value has DIM columns. The rest of a wider key has a tile of its own, so that 576 is not padded to 1,024.
    """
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
    query_rows = q + (flat_token * q_stride + head * q_head_stride)[:, None]
    queries = _queries(query_rows + column, inside, HALF)
    if KEY_DIM > DIM:
        rest = DIM + tl.arange(0, REST_COLUMNS)[None, :]
        rest_queries = _queries(query_rows + rest, (token < count)[:, None] & (rest < KEY_DIM), HALF)

    later = tl.load(ahead + flat_token, (token < count) & (has_ahead != 0), other=0)
    newest = length - count + token + later
    span = (window + later).to(tl.uint32, bitcast=True)
    oldest = tl.maximum(length - count + tile * ROWS // group - window + 1, 0)
    begin = oldest // KEYS * KEYS
    end = tl.minimum(tl.max(newest) + 1, length)
    split, splits = tl.program_id(2), tl.num_programs(2)
    if partials is not None:
        share = tl.cdiv(end - begin, splits * _LEAST_SHARE) * _LEAST_SHARE
        begin += split * share
        end = tl.minimum(end, begin + share)

    table = tables + sequence.to(tl.int64) * table_stride
    most = tl.full((ROWS,), -1e30, tl.float32)  # finite, so that a row which sees nothing stays zero
    weight = tl.zeros((ROWS,), tl.float32)
    if sinks is not None:  # a key that only the first split has seen
        most = tl.where(split == 0, tl.maximum(most, tl.load(sinks + head) * _LOG2_E), most)
        weight = tl.where(split == 0, 1.0, weight)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(begin, end, KEYS):
        key = first + tl.arange(0, KEYS)
        page = tl.load(table + key // PAGE, key < end, other=0).to(tl.int64)
        place = (((page * kv_heads + kv_head) * PAGE + tl.arange(0, KEYS) % PAGE) * KEY_DIM)[:, None]
        # Pages before the window may be another sequence's, and a weight of zero would not hide their NaN.
        cached = ((key >= oldest) & (key < end))[:, None]
        key_tile = _cached(keys + place + column, cached & (column < DIM), HALF)
        scores = dot(queries, key_tile.trans(), tl.zeros((ROWS, KEYS), tl.float32))
        if KEY_DIM > DIM:
            scores = dot(rest_queries, _cached(keys + place + rest, cached & (rest < KEY_DIM), HALF).trans(), scores)
        distance = newest[:, None] - key[None, :]
        visible = distance.to(tl.uint32, bitcast=True) < span[:, None]  # nor negative
        scores = tl.where(visible, scores * score_scale, float("-inf"))
        new_most = tl.maximum(most, tl.max(scores, 1))
        shares, fading = tl.exp2(scores - new_most[:, None]), tl.exp2(most - new_most)
        most, weight = new_most, weight * fading + tl.sum(shares, 1)
        value_tile = key_tile if values is None else _cached(values + place + column, cached & (column < DIM), HALF)
        total = dot(narrow(shares, HALF), value_tile, total * fading[:, None])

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
def _queries(pointers: tl.tensor, mask: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    x = tl.load(pointers, mask, other=0.0)
    return x if x.dtype == HALF else narrow(x, HALF)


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
