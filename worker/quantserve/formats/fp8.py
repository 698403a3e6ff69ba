"""Plain FP8, as transformers, AutoFP8 and DeepSeek write it."""

from __future__ import annotations

from quantserve.checkpoint.tensors import FLOATS
from quantserve.formats.format import Format
from quantserve.formats.module import Module
from quantserve.formats.scaled import (
    POWERS_OF_TWO,
    USUAL_BLOCK,
    Activations,
    ScaledWeight,
    Scales,
    skip_input_scale,
    summary,
)


def describe(module: Module) -> ScaledWeight | None:
    if module.dtype_of("weight") != "F8_E4M3":
        return None
    codes = module.claim("weight", ["F8_E4M3"], module.shape)
    block = module.settings.get("weight_block_size")
    # Despite its name, weight_scale_inv multiplies too.
    inverse = "weight_scale_inv" in module or (block and "weight_scale" not in module)
    suffix = "weight_scale_inv" if inverse else "weight_scale"
    scales = Scales.claim(module, suffix, FLOATS + POWERS_OF_TWO, block=block or USUAL_BLOCK)
    group_size = scales.columns if scales.columns < module.shape[1] else None
    skip_input_scale(module)
    activations = Activations("float8_e4m3fn", group_size)
    name = "modelopt-fp8" if module.method == "modelopt" else "fp8"
    return ScaledWeight(**summary(module, name, 8, scales), codes=codes, activations=activations)


FORMAT = Format(method="fp8", describe=describe, weight_types=lambda checkpoint: {"fp8"})
