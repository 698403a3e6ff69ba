"""compressed-tensors, as llmcompressor writes it: packed integers, W8A8, FP8, NVFP4 and MXFP4."""

from __future__ import annotations

from typing import Any

from quantserve.checkpoint import Checkpoint, TensorInfo
from quantserve.checkpoint.tensors import FLOATS
from quantserve.formats.format import Format
from quantserve.formats.module import Module, ceil_div, fitting_bits, matrix_shape, names, section
from quantserve.formats.rules import Rules, compile_pattern, once_a_checkpoint
from quantserve.formats.scaled import (
    POWERS_OF_TWO,
    SCALAR,
    USUAL_BLOCK,
    Activations,
    ScaledWeight,
    Scales,
    skip_input_scale,
    summary,
)

_LAYOUTS = (
    "dense",
    "mixed-precision",
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
)
_FOLDED_TRANSFORMS = ("weight_input", "weight_output")


def describe(module: Module) -> ScaledWeight | None:
    is_unpacked = module.method == "compressed-tensors" and module.dtype_of("weight") in ("I8", "F8_E4M3")
    is_packed = any(suffix in module for suffix in ("weight_packed", "weight_global_scale"))
    if not (is_packed or is_unpacked or ("weight_shape" in module and "weight" not in module)):
        return None
    scheme = _rules(module.checkpoint).settings_for(module.name_in_settings)
    weights = section(scheme, "weights")
    module.claim_if_present("weight_shape", ["I64", "I32"], (2,))
    if module.dtype_of("weight_packed") == "U8" or "weight_global_scale" in module:
        return _describe_fp4(module)

    if is_unpacked:
        codes = module.claim("weight", ["I8", "F8_E4M3"], module.shape)
        bits = 4 if codes.dtype == "I8" and weights.get("num_bits") == 4 else 8
    else:
        codes, bits = _claim_packed(module, weights.get("num_bits"))
    block = weights.get("block_structure") or USUAL_BLOCK
    scales = Scales.claim(module, "weight_scale", FLOATS, group=weights.get("group_size"), block=block)
    zeros = None
    if "weight_zero_point" in module or _is_asymmetric(weights):
        zeros = _claim_zeros(module, scales, bits)
    reordered = weights.get("actorder") is True or _word(weights, "actorder") in ("group", "dynamic")
    column_groups = None
    if reordered or "weight_g_idx" in module:
        column_groups = module.claim("weight_g_idx", ["I32", "I64"], module.shape[1:])
    activations = _activations(module, section(scheme, "input_activations"))
    name = "fp8" if codes.dtype == "F8_E4M3" else f"int{bits}"
    return ScaledWeight(
        **summary(module, f"compressed-tensors-{name}", bits, scales, zeros),
        codes=codes,
        act_order=reordered,
        column_groups=column_groups,
        activations=activations,
    )


def unsupported_feature(settings: dict[str, Any]) -> str | None:
    sparsity = _word(section(settings, "sparsity_config"), "format")
    if sparsity not in ("", "dense"):
        return f"compressed-tensors with the sparsity format {sparsity}"
    for scheme in [settings, *_schemes(settings)]:
        if _word(scheme, "format") not in ("", *_LAYOUTS):
            return f"compressed-tensors in the {scheme['format']} layout"
    transforms = section(section(settings, "transform_config"), "config_groups")
    for name in transforms:
        transform = section(transforms, name)
        uses = transform.get("apply")
        for use in uses if isinstance(uses, list) else [uses]:
            location = _word(use, "location") if isinstance(use, dict) else "unknown"
            if location not in _FOLDED_TRANSFORMS:
                return f"the online {transform.get('type')} transform {name!r} (a rotation at location {location})"
    return None


def weight_types(checkpoint: Checkpoint) -> set[str]:
    types = set()
    for scheme in _schemes(checkpoint.quantization):
        if weights := section(scheme, "weights"):
            kind = "fp" if _word(weights, "type") == "float" else "int"
            types.add(f"{kind}{weights.get('num_bits')}")
    return types


def _describe_fp4(module: Module) -> ScaledWeight:
    outputs, inputs = module.shape
    codes = module.claim("weight_packed", ["U8"], (outputs, ceil_div(inputs, 2)))
    if module.dtype_of("weight_scale") in POWERS_OF_TWO:
        name = "mxfp4"
        divisor = None
        scales = Scales.claim(module, "weight_scale", POWERS_OF_TWO, group=32)
    else:
        name = "nvfp4"
        divisor = module.claim("weight_global_scale", FLOATS, *SCALAR)
        scales = Scales.claim(module, "weight_scale", ("F8_E4M3",), group=16)
    return ScaledWeight(**summary(module, f"compressed-tensors-{name}", 4, scales), codes=codes, divisor=divisor)


def _claim_packed(module: Module, declared_bits: Any) -> tuple[TensorInfo, int]:
    outputs, inputs = module.shape
    codes = module.claim("weight_packed", ["I32"])
    height, words = matrix_shape(codes)
    bits = fitting_bits(inputs, words, declared_bits, range(2, 9))
    # Other widths than the declared one are believed only where no padding could explain them.
    if bits is None or height != outputs or (bits != declared_bits and 32 % bits):
        raise module.mismatch("weight_packed", f"I32 [{outputs}, {inputs} * {declared_bits or 'bits'} / 32]")
    return codes, bits


def _claim_zeros(module: Module, scales: Scales, bits: int) -> TensorInfo:
    height, width = scales.tensor.shape
    if module.dtype_of("weight_zero_point") == "I32":
        return module.claim("weight_zero_point", ["I32"], (ceil_div(module.shape[0] * bits, 32), width))
    shape = module.tensors["weight_scale"].shape
    return module.claim("weight_zero_point", ["I8", "F8_E4M3", *FLOATS], shape).view(height, width)


def _activations(module: Module, inputs: dict[str, Any]) -> Activations | None:
    """None for any scheme that QuantWeight cannot describe: the weights are right without it."""
    if inputs.get("num_bits") != 8 or _is_asymmetric(inputs):
        return None
    group_size = inputs.get("group_size")
    dtype = "float8_e4m3fn" if _word(inputs, "type") == "float" else "int8"
    skip_input_scale(module)
    return Activations(dtype, group_size if type(group_size) is int else None)


@once_a_checkpoint
def _rules(checkpoint: Checkpoint) -> Rules:
    schemes = _schemes(checkpoint.quantization)
    if len(schemes) == 1:  # its targets may be the names in the writer's memory, which differ from the stored ones
        return Rules(otherwise=schemes[0])
    by_name: dict[str, dict[str, Any]] = {}
    by_pattern = []
    for scheme in schemes:
        for target in names(scheme, "targets"):
            if target.startswith("re:"):
                by_pattern.append((compile_pattern(target[3:]), scheme))
            else:
                by_name.setdefault(target, scheme)
    return Rules(by_name=by_name, by_pattern=by_pattern, otherwise=by_name.get("Linear", {}))


def _schemes(settings: dict[str, Any]) -> list[dict[str, Any]]:
    groups = section(settings, "config_groups")
    return [section(groups, name) for name in groups]


def _is_asymmetric(arguments: dict[str, Any]) -> bool:
    return arguments.get("symmetric") is False


def _word(arguments: dict[str, Any], key: str) -> str:
    return str(arguments.get(key) or "").lower()


FORMAT = Format(
    method="compressed-tensors",
    marker="weight_packed",
    describe=describe,
    weight_types=weight_types,
    unsupported_feature=unsupported_feature,
    may_quantize_only_kv_cache=True,
)
