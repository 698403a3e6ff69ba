"""GGUF's block types, and the two tensors in which it keeps latent attention's `kv_b_proj`."""

from __future__ import annotations

from dataclasses import dataclass, replace

from quantserve.checkpoint import Checkpoint, TensorInfo
from quantserve.checkpoint.gguf.types import BLOCK_TYPES, BlockType
from quantserve.checkpoint.rearranged import Order
from quantserve.formats import dense
from quantserve.formats.format import Format
from quantserve.formats.module import Module
from quantserve.formats.stored import StoredWeight


@dataclass(frozen=True, kw_only=True)
class GgufWeight(StoredWeight):
    decoder = "quantserve.formats.gguf.decode:decode"

    checkpoint: Checkpoint
    block_type: BlockType
    blocks: TensorInfo  # U8 [outputs, the bytes of a row]
    column_order: Order | None  # columns can be moved only once they are decoded


@dataclass(frozen=True, kw_only=True)
class HalvedWeight(StoredWeight):
    """Each head's keys and then its values. The keys are quantized along the other axis, so it loads as floats."""

    decoder = "quantserve.formats.gguf.decode:join_halves"

    checkpoint: Checkpoint
    heads: int
    transposed_keys: StoredWeight  # [heads * inputs, a head's keys]
    values: StoredWeight  # [heads * a head's values, inputs]


def describe(module: Module) -> StoredWeight | None:
    if "transposed_keys" in module:
        return _describe_halves(module)
    return _describe_blocks(module)


def _describe_blocks(module: Module) -> GgufWeight | None:
    if "weight" not in module or not (block_type := module.tensors["weight"].block_type):
        return None
    info = module.claim("weight", [block_type.name], module.shape)
    outputs, inputs = module.shape
    blocks = replace(info.view(outputs, block_type.row_bytes(inputs), dtype="U8"), column_order=None)
    summary = module.summary(f"gguf-{block_type.name.lower()}", bits=0, group_size=block_type.group_size, group_bits=0)
    summary["resident_bits"] = block_type.resident_bits
    return GgufWeight(**summary, block_type=block_type, blocks=blocks, column_order=info.column_order)


def _describe_halves(module: Module) -> HalvedWeight:
    outputs, inputs = module.shape
    heads, key_dim = module.tensors["transposed_keys"].shape[0], module.tensors["transposed_keys"].shape[-1]
    if outputs % heads:
        raise module.mismatch("transposed_keys", "a number of heads that divides its rows")

    def describe_half(suffix: str, rows: int, columns: int) -> StoredWeight:
        info = module.claim(suffix, list(BLOCK_TYPES), (heads, rows, columns)).view(heads * rows, columns)
        half = Module(module.checkpoint, f"{module.name}.{suffix}", (heads * rows, columns), {"weight": info})
        return _describe_blocks(half) or dense.describe(half)

    keys = describe_half("transposed_keys", inputs, key_dim)
    values = describe_half("values", outputs // heads - key_dim, inputs)
    summary = module.summary(values.format, bits=32, group_size=1, group_bits=0)
    return HalvedWeight(**summary, heads=heads, transposed_keys=keys, values=values)


def weight_types(checkpoint: Checkpoint) -> set[str]:
    return {info.dtype.lower().replace("_", "-") for info in checkpoint.tensors.values() if info.block_type}


FORMAT = Format(method="gguf", describe=describe, weight_types=weight_types)
