"""Decides each module's format from its own tensors, never from its neighbours or an exclusion list."""

from __future__ import annotations

from quantserve.checkpoint import Checkpoint
from quantserve.checkpoint.tensors import FLOATS
from quantserve.formats import awq, bitsandbytes, compressed_tensors, dense, fp8, gptq, meta, modelopt, on_load
from quantserve.formats.kv_cache import is_kv_scale
from quantserve.formats.module import Module
from quantserve.formats.stored import StoredWeight

# Each returns None unless the module is its own. The more particular come first.
_FORMATS = (
    meta.describe,
    bitsandbytes.describe,
    awq.describe,
    gptq.describe,
    compressed_tensors.describe,
    modelopt.describe,
    fp8.describe,
)


def describe_weight(
    checkpoint: Checkpoint, module: str, shape: tuple[int, int], quantize: str | None = None
) -> StoredWeight:
    """How a matrix [outputs, inputs] is stored. `quantize` is the scheme to round it to, if it is unquantized."""
    tensors = Module(checkpoint, module, shape)
    weight = next(filter(None, (describe(tensors) for describe in _FORMATS)), None) or _describe_dense(tensors)
    for suffix in sorted(tensors.tensors.keys() - tensors.claimed - {"bias"}):
        if not is_kv_scale(f"{module}.{suffix}"):
            raise tensors.unsupported(f"is {weight.format} with an extra tensor {module}.{suffix}")
    return on_load.describe(weight, quantize) if quantize and isinstance(weight, dense.DenseWeight) else weight


def _describe_dense(module: Module) -> dense.DenseWeight:
    others = [suffix for suffix in module.tensors if suffix not in ("bias", "weight") and "scale" not in suffix]
    if module.dtype_of("weight") not in (None, *FLOATS) or (others and "weight" not in module):
        found = ", ".join(f"{suffix} {info}" for suffix, info in module.tensors.items())
        raise module.unsupported(f"is in an unknown layout ({found})")
    return dense.describe(module)
