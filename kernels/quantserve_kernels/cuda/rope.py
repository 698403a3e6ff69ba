"""Rotary embedding and the cache write, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantserve_kernels.cuda.gpu import Gpu, ceil_div, power_of_two_above
from quantserve_kernels.cuda.numerics import load, store, to_e4m3
from quantserve_kernels.ops import KVCache


def rope_and_cache(gpu: Gpu, q: Tensor, k: Tensor, v: Tensor, angles: Tensor, cache: KVCache, slots: Tensor) -> None:
    tokens, heads, dim = q.shape
    keys, values = cache.keys, cache.values
    if keys.dtype == torch.float8_e4m3fn:
        keys, values = keys.view(torch.uint8), values.view(torch.uint8)
    columns = power_of_two_above(dim)
    at_once = max(1, 1024 // columns)
    gpu.launch(
        _rope_and_cache, (tokens, ceil_div(heads, at_once) + ceil_div(cache.kv_heads, at_once)),
        q, k, v, angles, keys, values, slots, cache.key_scale, cache.value_scale, heads, cache.kv_heads,
        *q.stride()[:2], *k.stride()[:2], *v.stride()[:2], angles.stride(0),
        DIM=dim, HALF=angles.shape[1] // 2, PAGE=cache.block_size, HEADS=at_once, COLUMNS=columns,
    )  # fmt: skip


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
