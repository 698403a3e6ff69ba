"""Check tensors and spell them as the kernels' structs. C sees only addresses, so it cannot check them itself."""

from __future__ import annotations

import torch
from torch import Tensor

from quantserve_kernels.cpu.processor import TYPES, Argument
from quantserve_kernels.grouped import Choices, Grouping
from quantserve_kernels.low_rank import LowRank
from quantserve_kernels.ops import Batch, KVCache, LatentCache

Fields = tuple[Argument, ...]


def checked(x: Tensor, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
    if x.dtype != dtype or x.shape != shape or not x.is_cpu or (x.stride(-1) != 1 and shape[-1] > 1 and x.numel()):
        raise ValueError(
            f"The native kernels expected {dtype} {list(shape)} with a contiguous last dimension on the CPU, "
            f"not {x.dtype} {list(x.shape)} with strides {list(x.stride())} on {x.device}."
        )
    return x


def whole(x: Tensor, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
    if not checked(x, shape, dtype).is_contiguous():
        raise ValueError(f"The native kernels expected a contiguous tensor, not strides {list(x.stride())}.")
    return x


def indices(x: Tensor, count: int) -> Tensor:
    return checked(x, (count,), torch.int32)


def rows(x: Tensor, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Fields:
    return checked(x, shape, dtype), x.stride(0)


def heads(x: Tensor, shape: tuple[int, ...]) -> Fields:
    return checked(x, shape), x.stride(0), x.stride(-2)


def choices(chosen: Choices) -> Fields:
    shape = chosen.experts.shape
    return whole(chosen.experts, shape, torch.int32), whole(chosen.weights, shape), *shape


def grouping(groups: Grouping) -> Fields:
    count, matrices = groups.pairs.shape[0], groups.starts.shape[0] - 1
    return indices(groups.pairs, count), indices(groups.starts, matrices + 1), count, matrices


def low_rank(layer: LowRank) -> Fields:
    slots, segments, fields = layer.entries.shape
    table = (layer.entries, slots, layer.entries.stride(0) // fields, segments)
    return layer.pool, TYPES[layer.pool.dtype], *table, layer.starts, layer.widest, layer.most_rank


def cache(pages: KVCache) -> Fields:
    layout = (TYPES[pages.keys.dtype], pages.keys.shape[0], pages.kv_heads, pages.head_dim)
    return pages.keys, pages.values, *layout, float(pages.key_scale), float(pages.value_scale)


def latent_cache(latents: LatentCache) -> Fields:
    """As a cache of one head, whose keys are its values."""
    pages, scale = latents.pages, latents.scale
    return cache(KVCache(pages, pages, 1, latents.width, latents.block_size, scale, scale))


def sequences(batch: Batch, tokens: int) -> Fields:
    count = batch.query_starts.shape[0] - 1
    return indices(batch.query_starts, count + 1), count, tokens


def contexts(batch: Batch, tokens: int) -> Fields:
    count, pages = batch.query_starts.shape[0] - 1, batch.block_tables.shape[1]
    tables = rows(batch.block_tables, (count, pages), torch.int32)
    return *sequences(batch, tokens), indices(batch.context_lengths, count), *tables, pages


def states(slots: Tensor, slot_shape: tuple[int, ...], batch: Batch, tokens: int) -> Fields:
    reads, writes = indices(batch.state_reads, batch.query_starts.shape[0] - 1), indices(batch.state_writes, tokens)
    return *sequences(batch, tokens), whole(slots, (slots.shape[0], *slot_shape)), slots.shape[0], reads, writes
