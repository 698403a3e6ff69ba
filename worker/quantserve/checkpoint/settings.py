"""A checkpoint's quantization settings, gathered from every place where tools leave them."""

from __future__ import annotations

from typing import Any

from quantserve.checkpoint.files import Files
from quantserve.errors import CheckpointError

_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
_OLD_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}
_OTHER_NAMES = {
    "auto_round": "auto-round",
    "compressed_tensors": "compressed-tensors",
    "modelopt_fp4": "modelopt",
    "modelopt_fp8": "modelopt",
}
_TELLING_KEYS = {  # for settings without a quant_method; the more particular come first
    "auto-round": ("packing_format",),
    "bitsandbytes": ("load_in_4bit", "load_in_8bit"),
    "modelopt": ("quant_algo",),
    "compressed-tensors": ("config_groups",),
    "fp8": ("activation_scheme", "weight_block_size"),
    "awq": ("zero_point", "version"),
    "gptq": ("desc_act", "bits"),
}
_CASELESS = (
    "quant_method",
    "version",
    "format",
    "checkpoint_format",
    "packing_format",
    "pack_dtype",
    "quant_algo",
    "activation_scheme",
)


def read_quantization(files: Files, config: dict[str, Any]) -> dict[str, Any]:
    """Empty if nothing declares any. Otherwise `quant_method` is set, and names are in lower case."""
    text_config = config.get("text_config")
    declared = (
        config.get("quantization_config")
        or config.get("compression_config")
        or (isinstance(text_config, dict) and text_config.get("quantization_config"))
    )
    settings = _normalized(declared or {}, "config.json")
    for file, method in _SIDE_FILES.items():
        side = files.read_json(file)
        if not side:
            continue
        side = {"quant_method": method} | _normalized(side, file)
        if settings.get("quant_method", side["quant_method"]) != side["quant_method"]:
            continue  # left over from an earlier conversion
        # No tensor shows which of these is right, and the wrong one shifts every weight.
        ours, theirs = _checkpoint_format(settings), _checkpoint_format(side)
        if ours and theirs and ours != theirs:
            message = f"checkpoint_format is {ours} in config.json and {theirs} in {file}. Correct the wrong one."
            raise CheckpointError.of("invalid_config", message)
        settings = side | settings
    if settings and "quant_method" not in settings:
        settings["quant_method"] = _unnamed_method(settings, config)
    return settings


def _checkpoint_format(settings: dict[str, Any]) -> str | None:
    """GPTQ's writers also call it `format`, a key that other methods use for other things."""
    if "checkpoint_format" not in settings and settings.get("format") in ("gptq", "gptq_v2"):
        return settings["format"]
    return settings.get("checkpoint_format")


def _normalized(settings: Any, file: str) -> dict[str, Any]:
    if not isinstance(settings, dict):
        message = f"The quantization settings in {file} must be a JSON object. Correct them."
        raise CheckpointError.of("invalid_config", message)
    for key in ("quantization", "quantization_config"):  # as ModelOpt and older compressed-tensors nest them
        if isinstance(settings.get(key), dict):
            settings = settings | settings[key]
    result = {_OLD_KEYS.get(key, str(key)): value for key, value in settings.items() if value is not None}
    result |= {key: str(result[key]).strip().lower() for key in _CASELESS if key in result}
    if result.get("quant_method") in _OTHER_NAMES:
        result["quant_method"] = _OTHER_NAMES[result["quant_method"]]
    return result


def _unnamed_method(settings: dict[str, Any], config: dict[str, Any]) -> str:
    if "quantization" in config and "bits" in settings:
        return "mlx"
    for method, keys in _TELLING_KEYS.items():
        if any(key in settings for key in keys):
            return method
    message = "The quantization settings in config.json name no method. Add quant_method to them, or remove them."
    raise CheckpointError.of("invalid_config", message)
