"""Paged causal attention for steps that mix prefill and decode.

A tile's rows are (token, head) pairs that share a KV head, so keys and values are read once for a
whole group. Short queries take narrow tiles and split long contexts among several programs; long
ones take wide tiles. Each launch skips the other's sequences, and no grid depends on device data.

Latent attention is the case of one KV head whose values are its keys' first columns.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantserve_kernels.cuda.attention_tiles import AttentionTile, Heads, long_tile, short_tile
from quantserve_kernels.cuda.attention_work import LEAST_PIECE, MOST_SPLITS, find_piece, find_tile
from quantserve_kernels.cuda.gpu import Gpu, ceil_div, power_of_two_above
from quantserve_kernels.cuda.numerics import dot, from_e4m3, load, narrow, store
from quantserve_kernels.cuda.sequences import SHORT_QUERY, clear_padding, most_long, rows_of
from quantserve_kernels.ops import Batch, KVCache, LatentCache

_LOG_ROOM = tl.constexpr(16)  # for one number, in a way that keeps rows aligned
_ROWS_A_PROCESSOR = 64  # what splitting aims at
_NO_WINDOW = 2**30
_LOG2_E = tl.constexpr(math.log2(math.e))


class _Pieces(NamedTuple):
    """Where the short launch leaves the pieces of split contexts."""

    partials: Tensor | None = None  # for each piece, token and head: its normalized output, then the log of its weight
    owners: Tensor | None = None  # for a context's first piece: its sequence, and how many pieces it has
    pieces: int = 0
    short_tokens: int = 0


def attend(
    gpu: Gpu,
    q: Tensor,
    cache: KVCache | LatentCache,
    batch: Batch,
    scale: float,
    out: Tensor,
    *,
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
    # Steps with and without pictures share one kernel, so that neither is compiled while serving.
    rows_ahead = batch.slots if ahead is None else ahead

    def launch(programs: int, tile: AttentionTile, pieces: _Pieces) -> None:
        gpu.launch(
            _attend, (programs * kv_heads,),
            q, keys, values, sinks, out, batch.query_starts, batch.context_lengths, batch.block_tables,
            rows_ahead, int(ahead is not None), scale * key_scale * _LOG2_E.value, value_scale, window or _NO_WINDOW,
            sequences, kv_heads, group, batch.block_tables.stride(0), q.stride(0), q.stride(1), *pieces,
            KEY_DIM=key_dim, DIM=dim, COLUMNS=columns, REST_COLUMNS=_columns(key_dim - dim), PAGE=cache.block_size,
            ROWS=tile.rows, KEYS=tile.keys,
            num_warps=tile.warps, num_stages=tile.stages, maxnreg=_registers(gpu, shape, tile),
        )  # fmt: skip

    if long_queries := most_long(batch, tokens):
        tile = long_tile(gpu, shape)
        launch(tokens * group // tile.rows + long_queries, tile, _Pieces())

    tile = short_tile(gpu, shape)
    short_tokens = min(batch.longest_query, SHORT_QUERY.value)
    longest = min(batch.block_tables.shape[1] * cache.block_size, window or _NO_WINDOW)
    wanted = _ROWS_A_PROCESSOR * gpu.processors // (ceil_div(group, tile.rows) * tile.rows * kv_heads)
    count = max(1, min(wanted, sequences * min(longest // LEAST_PIECE.value, MOST_SPLITS.value)))
    pieces = _Pieces(
        partials=gpu.empty(count, short_tokens, heads, dim + _LOG_ROOM.value, dtype=torch.float32),
        owners=gpu.empty(count, 2, dtype=torch.int32),
        pieces=count,
        short_tokens=short_tokens,
    )
    launch((count + sequences) * ceil_div(short_tokens * group, tile.rows), tile, pieces)
    gpu.launch(
        _combine, (count, heads),
        out, batch.query_starts, sequences, tokens, pieces.partials, pieces.owners, short_tokens,
        DIM=dim, COLUMNS=columns, AT_ONCE=32 if columns <= 128 else 16, num_warps=4 if columns <= 256 else 8,
    )  # fmt: skip


def _registers(gpu: Gpu, heads: Heads, tile: AttentionTile) -> int | None:
    """Where ptxas would spill to fit one more program on a processor, it is told to take what it needs."""
    is_near_128 = tile.rows == 16 and (heads.key_dim <= 64 or (heads.is_wide and not heads.is_latent))
    return 255 if is_near_128 or (gpu.capability == 80 and heads.is_wide) else None


def _readable(gpu: Gpu, pages: Tensor) -> Tensor:
    return pages.view(torch.uint8) if pages.dtype == torch.float8_e4m3fn and not gpu.has_fp8 else pages


def _columns(dim: int) -> int:
    """Of a tile that holds so many. A dot takes at least 16."""
    return max(16, power_of_two_above(dim))


@triton.jit(
    do_not_specialize=[
        "starts", "lengths", "tables", "ahead", "has_ahead", "window", "sequences", "kv_heads", "group", "table_stride",
        "pieces", "short_tokens",
    ]
)  # fmt: skip
def _attend(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, sinks: tl.tensor, out: tl.tensor, starts: tl.tensor,
    lengths: tl.tensor, tables: tl.tensor, ahead: tl.tensor, has_ahead: tl.tensor, score_scale: tl.tensor,
    value_scale: tl.tensor, window: tl.tensor, sequences: tl.tensor, kv_heads: tl.tensor, group: tl.tensor,
    table_stride: tl.tensor, q_stride: tl.tensor, q_head_stride: tl.tensor, partials: tl.tensor, owners: tl.tensor,
    pieces: tl.tensor, short_tokens: tl.tensor,
    KEY_DIM: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr, REST_COLUMNS: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """The short launch is the one that has `partials`.

    A value has DIM columns. The rest of a wider key has a tile of its own, so that 576 is not padded to 1,024.
    """
    HALF: tl.constexpr = q.dtype.element_ty
    index, kv_head = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads
    if partials is None:
        # A prompt's last tiles take longest, so they start first.
        sequence, tile = find_tile(tl.num_programs(0) // kv_heads - 1 - index, starts, sequences, group, ROWS)
        split = 0
    else:
        tiles_each = tl.cdiv(short_tokens * group, ROWS)
        index, tile = index // tiles_each, index % tiles_each
        sequence, split, splits = find_piece(index, starts, lengths, sequences, window, pieces)
        if (index < pieces) & (tile == 0) & (kv_head == 0):
            tl.store(owners + 2 * index, tl.where(split == 0, sequence, sequences))
            tl.store(owners + 2 * index + 1, splits)
    if sequence >= sequences:
        return
    start = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - start
    not_mine = count <= SHORT_QUERY if partials is None else count > SHORT_QUERY
    if not_mine | (tile * ROWS >= count * group):
        return

    length = tl.load(lengths + sequence)
    row = tile * ROWS + tl.arange(0, ROWS)
    token, head = row // group, kv_head * group + row % group
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (token < count)[:, None] & (column < DIM)
    flat_token = (start + token).to(tl.int64)
    query_rows = q + (flat_token * q_stride + head * q_head_stride)[:, None]
    queries = tl.load(query_rows + column, inside, other=0.0)
    if KEY_DIM > DIM:
        rest = DIM + tl.arange(0, REST_COLUMNS)[None, :]
        rest_queries = tl.load(query_rows + rest, (token < count)[:, None] & (rest < KEY_DIM), other=0.0)

    later = tl.load(ahead + flat_token, (token < count) & (has_ahead != 0), other=0)
    newest = length - count + token + later
    span = (window + later).to(tl.uint32, bitcast=True)
    oldest = tl.maximum(length - count + tile * ROWS // group - window + 1, 0)
    begin = oldest // KEYS * KEYS
    end = tl.minimum(tl.max(newest) + 1, length)
    if partials is not None:
        share = tl.cdiv(end - begin, splits * KEYS) * KEYS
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
        results = partials + ((index.to(tl.int64) * short_tokens + token) * heads + head) * (DIM + _LOG_ROOM)
        tl.store(results[:, None] + column, total, inside)
        tl.store(results + DIM, most + tl.log2(weight), token < count)
    else:
        store(out + ((flat_token * heads + head) * DIM)[:, None] + column, total, inside)


@triton.jit
def _cached(pointers: tl.tensor, mask: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    x = tl.load(pointers, mask, other=0.0)
    return x if x.dtype == HALF else from_e4m3(x, HALF)


@triton.jit(do_not_specialize=["starts", "sequences", "tokens", "short_tokens"])
def _combine(
    out: tl.tensor, starts: tl.tensor, sequences: tl.tensor, tokens: tl.tensor, partials: tl.tensor, owners: tl.tensor,
    short_tokens: tl.tensor, DIM: tl.constexpr, COLUMNS: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    """The program of a context's first piece adds all of its pieces up, in order."""
    piece, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    column = tl.arange(0, COLUMNS)
    outputs = out + head * DIM + column
    start, count = rows_of(starts, tl.load(owners + 2 * piece), sequences)
    splits = tl.load(owners + 2 * piece + 1)
    piece_stride = short_tokens * heads * (DIM + _LOG_ROOM)
    for token in range(count):
        results = partials + piece * piece_stride + (token * heads + head) * (DIM + _LOG_ROOM)
        every = tl.arange(0, MOST_SPLITS)
        logs = tl.load(results + every * piece_stride + DIM, every < splits, other=float("-inf"))
        most = tl.max(logs)
        total = tl.zeros((COLUMNS,), tl.float32)
        for first in range(0, splits, AT_ONCE):
            split = first + tl.arange(0, AT_ONCE)[:, None]
            weights = tl.exp2(tl.load(results + split * piece_stride + DIM, split < splits, float("-inf")) - most)
            parts = load(results + split * piece_stride + column[None, :], (split < splits) & (column < DIM)[None, :])
            total += tl.sum(parts * weights, 0)
        store(outputs + (start + token).to(tl.int64) * heads * DIM, total / tl.sum(tl.exp2(logs - most)), column < DIM)
    clear_padding(outputs, column < DIM, heads * DIM, starts, sequences, tokens)
