"""Read a rectangle of a GGUF matrix: whole blocks are decoded, and then cut to its columns."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from quantserve.formats.decoding import covering, finite, trim
from quantserve.formats.gguf import GgufWeight, HalvedWeight
from quantserve.formats.gguf.blocks import decode_blocks
from quantserve.formats.stored import StoredWeight
from quantserve_kernels.weight import QuantWeight, Weight


def decode(weight: GgufWeight, rows: range, columns: range) -> Weight:
    block_type, order = weight.block_type, weight.column_order
    stored = order.stored(columns) if order else torch.arange(columns.start, columns.stop, device="cpu")
    blocks = covering(range(int(stored.min()), int(stored.max()) + 1), block_type.block_size)
    span = range(blocks.start * block_type.block_bytes, blocks.stop * block_type.block_bytes)
    decoded = decode_blocks(block_type, weight.checkpoint.read(weight.blocks, rows, span))
    if order or len(columns) < decoded.shape[1]:
        decoded = _take_columns(decoded, stored - blocks.start * block_type.block_size)
    if isinstance(decoded, QuantWeight):
        finite(decoded.scales, weight.module)
        if decoded.offsets is not None:
            finite(decoded.offsets, weight.module)
    return decoded


def _take_columns(weight: Weight, columns: Tensor) -> Weight:
    """Groups that move whole stay consecutive, as the kernels like them."""
    if isinstance(weight, Tensor):
        return weight.index_select(1, columns)
    groups = columns // weight.group_size
    kept, group_index = groups[:: weight.group_size], None
    if not torch.equal(groups, kept.repeat_interleave(weight.group_size)[: len(columns)]):
        kept, group_index = groups.unique(return_inverse=True)
    return replace(
        weight,
        codes=weight.codes.gather(1, columns.expand(weight.shape[0], -1)),
        scales=weight.scales[:, kept],
        zeros=None if weight.zeros is None else weight.zeros[:, kept],
        offsets=None if weight.offsets is None else weight.offsets[:, kept],
        group_index=group_index,
    )


def join_halves(weight: HalvedWeight, rows: range, columns: range) -> Tensor:
    head_rows = weight.shape[0] // weight.heads
    heads = covering(rows, head_rows)
    keys = _of_heads(weight.transposed_keys, heads, weight.heads).transpose(1, 2)
    joined = torch.cat([keys, _of_heads(weight.values, heads, weight.heads)], 1).flatten(0, 1)
    return trim(joined[:, columns.start : columns.stop], rows, head_rows, 0)


def _of_heads(half: StoredWeight, heads: range, all_heads: int) -> Tensor:
    """In float32, [heads, a head's rows, columns]."""
    rows = half.shape[0] // all_heads
    loaded = half.load(range(heads.start * rows, heads.stop * rows), range(half.shape[1]))
    floats = loaded.dequantize() if isinstance(loaded, QuantWeight) else loaded.float()
    return floats.unflatten(0, (len(heads), rows))
