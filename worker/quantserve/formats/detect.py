"""Decides each module's format from its own tensors, never from its neighbours or an exclusion list."""

from __future__ import annotations

from quantserve.checkpoint import Checkpoint
from quantserve.checkpoint.tensors import FLOATS
from quantserve.formats import dense, on_load
from quantserve.formats.kv_cache import is_kv_scale
from quantserve.formats.module import Module
from quantserve.formats.registry import FORMATS
from quantserve.formats.stored import StoredWeight

_NOT_OF_THE_MATRIX = {"bias", "e_score_correction_bias"}  # a family reads these, or they are reported as unused


def describe_weight(
    checkpoint: Checkpoint, module: str, shape: tuple[int, int], quantize: str | None = None
) -> StoredWeight:
    """How a matrix [outputs, inputs] is stored. `quantize` is the scheme to quantize it to, if it is unquantized."""
    return describe_module(Module(checkpoint, module, shape), quantize)


def describe_module(module: Module, quantize: str | None) -> StoredWeight:
    weight = _describe(module)
    for suffix in sorted(module.tensors.keys() - module.claimed - _NOT_OF_THE_MATRIX):
        if not is_kv_scale(f"{module.name}.{suffix}"):
            raise module.unsupported(f"is {weight.format} with an extra tensor {module.name}.{suffix}")
    if quantize and isinstance(weight, dense.DenseWeight):
        return on_load.describe(weight, quantize)
    return weight


def _describe(module: Module) -> StoredWeight:
    for format in FORMATS:
        if weight := format.describe(module):
            return weight
    return _describe_dense(module)


def _describe_dense(module: Module) -> dense.DenseWeight:
    others = [suffix for suffix in module.tensors if suffix not in ("bias", "weight") and "scale" not in suffix]
    if module.dtype_of("weight") not in (None, *FLOATS) or (others and "weight" not in module):
        found = ", ".join(f"{suffix} {info}" for suffix, info in module.tensors.items())
        raise module.unsupported(f"is in an unknown layout ({found})")
    return dense.describe(module)
