"""Give a GGUF file's tensors the names and shapes that a family asks for."""

from __future__ import annotations

import math
import re
from dataclasses import replace

from quantserve.checkpoint.gguf.names import Names, Shape, Table, Target
from quantserve.checkpoint.gguf.stored_model import USE_SAFETENSORS, StoredModel, misshapen
from quantserve.checkpoint.shards import some_of
from quantserve.checkpoint.tensors import TensorInfo
from quantserve.errors import CheckpointError

_IN_A_BLOCK = re.compile(r"blk\.(0|[1-9][0-9]{0,3})\.(.+)")
_FUSED_QKV = re.compile(r"(blk\.[0-9]+\.)attn_qkv\.(weight|bias)")


def rename(stored: StoredModel, names: Names) -> dict[str, TensorInfo]:
    tensors = {}
    unknown = []
    for stored_name, tensor in stored.tensors.items():
        if _is_skipped_mtp(stored_name, stored, names):
            continue
        for name, part in _unfused(stored_name, tensor, stored, names).items():
            target = _target(name, stored, names)
            if target is None or target.name in tensors:
                unknown.append(stored_name)
            else:
                tensors[target.name] = _view(name, part, target)
    if unknown:
        message = (
            f"The GGUF file has {some_of(unknown)}, which quantserve has no place for in a {stored.architecture} "
            f"model, and ignoring it could change the output. {USE_SAFETENSORS}"
        )
        raise CheckpointError.of("unexpected_tensor", message)
    return tensors


def _is_skipped_mtp(name: str, stored: StoredModel, names: Names) -> bool:
    """They only draft tokens, and at most the first is run."""
    match = _IN_A_BLOCK.fullmatch(name)
    first_skipped = stored.depth + 1 if names.mtp_layer else stored.depth
    return match is not None and first_skipped <= int(match[1]) < stored.blocks


def _unfused(name: str, tensor: TensorInfo, stored: StoredModel, names: Names) -> dict[str, TensorInfo]:
    """The converter's --fuse-qkv puts the rows of q, k and v in one tensor."""
    match = _FUSED_QKV.fullmatch(name)
    output = stored.tensors.get(f"{match[1]}attn_output.weight") if match else None
    if match is None or output is None or "attn_q" not in names.layer:
        return {name: tensor}
    queries = 2 * output.shape[-1] if names.gated_queries else output.shape[-1]
    keys, odd = divmod(tensor.shape[0] - queries, 2)
    if keys <= 0 or odd:
        raise misshapen(name, tensor, f"{queries} rows of queries, and then as many of keys as of values")
    parts = {}
    for letter, start, rows in (("q", 0, queries), ("k", queries, keys), ("v", queries + keys, keys)):
        offset = tensor.offset + start * tensor.nbytes // tensor.shape[0]
        parts[f"{match[1]}attn_{letter}.{match[2]}"] = replace(tensor, shape=(rows, *tensor.shape[1:]), offset=offset)
    return parts


def _target(name: str, stored: StoredModel, names: Names) -> Target | None:
    match = _IN_A_BLOCK.fullmatch(name)
    if match is None:
        return _look_up(name, names.model)
    number = int(match[1])
    if number >= stored.blocks:
        return None
    if target := _look_up(match[2], names.layer):
        layer = f"model.layers.{number}" if number < stored.depth else names.mtp_layer
        return replace(target, name=f"{layer}.{target.name}")
    return _look_up(match[2], names.model) if number == stored.depth else None


def _look_up(name: str, table: Table) -> Target | None:
    module, _, suffix = name.rpartition(".")
    if name in table:
        return _as_target(table[name])
    if module in table and suffix in ("weight", "bias"):
        target = _as_target(table[module])
        return replace(target, name=f"{target.name}.{suffix}")
    return None


def _as_target(entry: str | Target) -> Target:
    return Target(entry) if isinstance(entry, str) else entry


def _view(name: str, tensor: TensorInfo, target: Target) -> TensorInfo:
    shape = _reshaped(tensor.shape, target.shape)
    columns = target.columns if len(shape) > 1 else None  # a bias has none
    if (target.rows and not target.rows.fits(shape[0])) or (columns and not columns.fits(shape[1])):
        raise misshapen(name, tensor, "made of whole heads, of the sizes that the file's keys give")
    if tensor.block_type and (target.values or len(shape) == 1):
        raise misshapen(name, tensor, "unquantized")
    return replace(tensor, shape=shape, row_order=target.rows, column_order=columns, values=target.values)


def _reshaped(shape: tuple[int, ...], change: Shape) -> tuple[int, ...]:
    match change:
        case Shape.VECTOR:
            return (math.prod(shape),)
        case Shape.ROW:
            return 1, math.prod(shape)
        case Shape.CONVOLUTION:
            return shape[0], 1, *shape[1:]
        case Shape.STACKED:
            return math.prod(shape[:2]), *shape[2:]
    return shape
