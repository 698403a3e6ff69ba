"""Rotary embedding and cache writes. For keys and values they are one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantserve_kernels.cuda.gpu import Gpu, ceil_div, power_of_two_above
from quantserve_kernels.cuda.numerics import load, store, to_e4m3
from quantserve_kernels.ops import KVCache, LatentCache

_ELEMENTS = 1024  # of one program


def rope_and_cache(gpu: Gpu, q: Tensor, k: Tensor, v: Tensor, angles: Tensor, cache: KVCache, slots: Tensor) -> None:
    tokens, heads, dim = q.shape
    keys, values = _writable(cache.keys), _writable(cache.values)
    columns = power_of_two_above(dim)
    at_once = max(1, _ELEMENTS // columns)
    gpu.launch(
        _rope_and_cache, (tokens, ceil_div(heads, at_once) + ceil_div(cache.kv_heads, at_once)),
        q, k, v, angles, keys, values, slots, cache.key_scale, cache.value_scale, heads, cache.kv_heads,
        *q.stride()[:2], *k.stride()[:2], *v.stride()[:2], angles.stride(0),
        DIM=dim, HALF=angles.shape[1] // 2, PAGE=cache.block_size, HEADS=at_once, COLUMNS=columns,
    )  # fmt: skip


def rotate(gpu: Gpu, x: Tensor, angles: Tensor, out: Tensor, adjacent: bool) -> None:
    tokens, heads, dim = x.shape
    columns = power_of_two_above(dim)
    at_once = max(1, _ELEMENTS // columns)
    gpu.launch(
        _rotate, (tokens, ceil_div(heads, at_once)),
        x, angles, out, heads, *x.stride()[:2], *out.stride()[:2], angles.stride(0),
        HALF=dim // 2, ADJACENT=adjacent, HEADS=at_once, COLUMNS=columns,
    )  # fmt: skip


def cache_latent(gpu: Gpu, latent: Tensor, cache: LatentCache, slots: Tensor) -> None:
    gpu.launch(
        _cache_latent, (latent.shape[0],),
        latent, _writable(cache.pages), slots, float(cache.scale), latent.stride(0),
        WIDTH=cache.width, COLUMNS=power_of_two_above(cache.width),
    )  # fmt: skip


def _writable(pages: Tensor) -> Tensor:
    """fp8 is written as bytes, which every chip has."""
    return pages.view(torch.uint8) if pages.dtype == torch.float8_e4m3fn else pages


@triton.jit(do_not_specialize=["slots", "heads", "kv_heads"])
def _rope_and_cache(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, angles: tl.tensor, keys: tl.tensor, values: tl.tensor, slots: tl.tensor,
    key_scale: tl.tensor, value_scale: tl.tensor, heads: tl.tensor, kv_heads: tl.tensor, q_stride: tl.tensor,
    q_head_stride: tl.tensor, k_stride: tl.tensor, k_head_stride: tl.tensor, v_stride: tl.tensor,
    v_head_stride: tl.tensor, angles_stride: tl.tensor,
    DIM: tl.constexpr, HALF: tl.constexpr, PAGE: tl.constexpr, HEADS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A token's first programs rotate its queries, and the rest store its keys and values."""
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    column = tl.arange(0, COLUMNS)[None, :]
    query_parts = tl.cdiv(heads, HEADS)
    angles += token * angles_stride
    if part < query_parts:
        head = part * HEADS + tl.arange(0, HEADS)[:, None]
        inside = (head < heads) & (column < 2 * HALF)
        queries = q + token * q_stride + head * q_head_stride
        rotated = _rotated(queries, angles, column, inside, HALF)
        tl.debug_barrier()  # another thread still needs the partner that this one overwrites
        store(queries + column, rotated, inside)
    else:
        head = (part - query_parts) * HEADS + tl.arange(0, HEADS)[:, None]
        inside = (head < kv_heads) & (column < DIM)
        slot = tl.load(slots + token).to(tl.int64)
        key = _rotated(k + token * k_stride + head * k_head_stride, angles, column, inside, HALF)
        value = load(v + token * v_stride + head * v_head_stride + column, inside)
        place = ((slot // PAGE * kv_heads + head) * PAGE + slot % PAGE) * DIM + column
        _keep(keys + place, key, key_scale, inside & (slot >= 0))
        _keep(values + place, value, value_scale, inside & (slot >= 0))


@triton.jit(do_not_specialize=["heads"])
def _rotate(
    x: tl.tensor, angles: tl.tensor, out: tl.tensor, heads: tl.tensor, x_stride: tl.tensor, x_head_stride: tl.tensor,
    out_stride: tl.tensor, out_head_stride: tl.tensor, angles_stride: tl.tensor,
    HALF: tl.constexpr, ADJACENT: tl.constexpr, HEADS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64) * HEADS + tl.arange(0, HEADS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (head < heads) & (column < 2 * HALF)
    x += token * x_stride + head * x_head_stride
    angles += token * angles_stride
    if ADJACENT:
        pair = tl.arange(0, COLUMNS // 2)[None, :]
        cos, sin = load(angles + pair, pair < HALF), load(angles + HALF + pair, pair < HALF)
        even, odd = load(x + column, inside).reshape(HEADS, COLUMNS // 2, 2).split()
        rotated = tl.join(even * cos - odd * sin, odd * cos + even * sin).reshape(HEADS, COLUMNS)
    else:
        rotated = _rotated(x, angles, column, inside, HALF)
    tl.debug_barrier()  # out may be x
    store(out + token * out_stride + head * out_head_stride + column, rotated, inside)


@triton.jit(do_not_specialize=["slots"])
def _cache_latent(
    latent: tl.tensor, pages: tl.tensor, slots: tl.tensor, scale: tl.tensor, latent_stride: tl.tensor,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    slot = tl.load(slots + token).to(tl.int64)
    values = load(latent + token * latent_stride + column, column < WIDTH)
    _keep(pages + slot * WIDTH + column, values, scale, (column < WIDTH) & (slot >= 0))


@triton.jit
def _rotated(
    heads: tl.tensor, angles: tl.tensor, column: tl.tensor, inside: tl.tensor, HALF: tl.constexpr
) -> tl.tensor:
    first, second = column < HALF, (column >= HALF) & (column < 2 * HALF)
    cos = load(angles + column, first) + load(angles + column - HALF, second)
    sin = load(angles + column, second) - load(angles + column + HALF, first)
    partner = load(heads + column + HALF, inside & first) + load(heads + column - HALF, inside & second)
    return load(heads + column, inside) * tl.where(first | second, cos, 1.0) + partner * sin


@triton.jit
def _keep(pointers: tl.tensor, x: tl.tensor, scale: tl.tensor, mask: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.uint8:
        tl.store(pointers, to_e4m3(tl.div_rn(x, scale)), mask)
    else:
        store(pointers, x, mask)
