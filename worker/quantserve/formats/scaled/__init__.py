"""Row-major codes times a scale for each tensor, row, group or block: the layout that most newer formats share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from quantserve.checkpoint import Checkpoint, TensorInfo
from quantserve.checkpoint.tensors import FLOATS
from quantserve.formats.module import Module, ceil_div, fitting_group_size, widened
from quantserve.formats.stored import StoredWeight

SCALAR = ((), (1,), (1, 1))
POWERS_OF_TWO = ("U8", "F8_E8M0")  # a biased exponent
USUAL_BLOCK = [128, 128]


@dataclass(frozen=True)
class Scales:
    name: str
    tensor: TensorInfo  # two-dimensional
    rows: int  # that share a scale
    columns: int

    @classmethod
    def claim(
        cls, module: Module, suffix: str, dtypes: tuple[str, ...], *, group: Any = None, block: Any = None
    ) -> Scales:
        """The shape shows what shares a scale. A declared group or block settles it where the last one is partial."""
        info = module.claim(suffix, dtypes)
        outputs, inputs = module.shape
        height, width = (*info.shape, 1, 1)[:2] if len(info.shape) <= 2 else (0, 0)
        if (height, width) == (1, 1):
            sharing = outputs, inputs
        elif _is_block(block) and (height, width) == (ceil_div(outputs, block[0]), ceil_div(inputs, block[1])):
            sharing = block[0], block[1]
        elif height == outputs and (size := fitting_group_size(inputs, width, group)):
            sharing = 1, size
        else:
            blocks = f"block of {block}" if _is_block(block) else "block of a declared size"
            raise module.mismatch(suffix, f"one scale, or one for each row, group or {blocks}")
        return cls(f"{module.name}.{suffix}", info.view(height, width), *sharing)


@dataclass(frozen=True)
class Activations:
    dtype: str  # torch's name
    group_size: int | None = None


@dataclass(frozen=True, kw_only=True)
class ScaledWeight(StoredWeight):
    decoder = "quantserve.formats.scaled.decode:decode"
    unpacks_anywhere = True

    checkpoint: Checkpoint
    codes: TensorInfo  # I32: packed integers; I8: integers; U8: pairs of E2M1; F8_E4M3
    bits: int
    scales: Scales
    zeros: TensorInfo | None = None  # shaped like the scales, or I32 and packed along the outputs
    column_groups: TensorInfo | None = None
    multiplier: TensorInfo | None = None  # one for the whole matrix
    divisor: TensorInfo | float | None = None
    activations: Activations | None = None


def summary(module: Module, format: str, bits: int, scales: Scales, zeros: TensorInfo | None = None) -> dict[str, Any]:
    """ScaledWeight's fields, but for the codes and what only some formats have."""
    group_bits = max(8 * scales.tensor.itemsize, 16)  # kernels widen 8-bit scales
    if zeros:
        group_bits += 8
    width = widened(bits, symmetric=zeros is None)
    common = module.summary(format, bits=width, group_size=scales.columns, group_bits=group_bits)
    return common | {"bits": bits, "scales": scales, "zeros": zeros}


def skip_input_scale(module: Module) -> None:
    """Kernels that round their inputs scale each token by itself."""
    suffix = "activation_scale" if "activation_scale" in module else "input_scale"  # the first is transformers' name
    module.claim_if_present(suffix, FLOATS, *SCALAR)


def _is_block(block: Any) -> bool:
    return isinstance(block, list) and len(block) == 2 and all(type(side) is int and side > 0 for side in block)
