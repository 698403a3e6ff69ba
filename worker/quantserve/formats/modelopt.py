"""NVIDIA ModelOpt's NVFP4, and its FP8 in blocks. Its other FP8 modules are laid out as plain FP8 is."""

from __future__ import annotations

from typing import Any

from quantserve.checkpoint import Checkpoint
from quantserve.checkpoint.tensors import FLOATS
from quantserve.formats.format import Format
from quantserve.formats.module import Module, ceil_div, section
from quantserve.formats.scaled import SCALAR, USUAL_BLOCK, ScaledWeight, Scales, summary

_WEIGHT_TYPES = {
    "nvfp4": "fp4",
    "w4a16_nvfp4": "fp4",
    "fp8": "fp8",
    "fp8_per_channel_per_token": "fp8",
    "fp8_pb_wo": "fp8",
}


def describe(module: Module) -> ScaledWeight | None:
    scale = module.tensors.get("weight_scale")
    if module.dtype_of("weight") == "F8_E4M3" and scale and len(scale.shape) == 4:
        return _describe_blocks(module)
    if module.dtype_of("weight") != "U8" or not (module.method == "modelopt" or "weight_scale_2" in module):
        return None
    outputs, inputs = module.shape
    codes = module.claim("weight", ["U8"], (outputs, ceil_div(inputs, 2)))
    scales = Scales.claim(module, "weight_scale", ("F8_E4M3",), group=module.settings.get("group_size", 16))
    multiplier = module.claim("weight_scale_2", FLOATS, *SCALAR)  # where compressed-tensors divides
    return ScaledWeight(**summary(module, "modelopt-nvfp4", 4, scales), codes=codes, multiplier=multiplier)


def _describe_blocks(module: Module) -> ScaledWeight:
    """FP8_PB_WO. Its scales keep a dimension of size 1 for a block's rows, and one for its columns."""
    outputs, inputs = module.shape
    side = module.settings.get("group_size")
    if side not in (32, 64, 256):  # in a mixed checkpoint it is NVFP4's
        side = USUAL_BLOCK[0]
    height, width = ceil_div(outputs, side), ceil_div(inputs, side)
    codes = module.claim("weight", ["F8_E4M3"], module.shape)
    stored = module.claim("weight_scale", FLOATS, (height, 1, width, 1))
    scales = Scales(f"{module.name}.weight_scale", stored.view(height, width), side, min(side, inputs))
    return ScaledWeight(**summary(module, "modelopt-fp8", 8, scales), codes=codes)


def unsupported_feature(settings: dict[str, Any]) -> str | None:
    unknown = sorted(_algorithms(settings) - set(_WEIGHT_TYPES))
    return f"ModelOpt's algorithm {unknown[0].upper()}" if unknown else None


def weight_types(checkpoint: Checkpoint) -> set[str]:
    return {_WEIGHT_TYPES.get(algorithm, algorithm) for algorithm in _algorithms(checkpoint.quantization)}


def _algorithms(settings: dict[str, Any]) -> set[str]:
    layers = section(settings, "quantized_layers")
    found = [settings.get("quant_algo"), *(section(layers, name).get("quant_algo") for name in layers)]
    return {str(algorithm).lower() for algorithm in found} - {"none", "mixed_precision"}


FORMAT = Format(
    method="modelopt",
    aliases=("modelopt-fp4", "modelopt-mixed"),
    describe=describe,
    weight_types=weight_types,
    unsupported_feature=unsupported_feature,
    may_quantize_only_kv_cache=True,
)
