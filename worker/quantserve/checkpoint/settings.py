"""A checkpoint's quantization settings, gathered from every place where tools leave them."""

from __future__ import annotations

from typing import Any

from quantserve.checkpoint.files import Files
from quantserve.errors import CheckpointError

_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
_OLD_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}
_CASELESS = ("quant_method", "version", "format", "checkpoint_format", "pack_dtype", "quant_algo", "activation_scheme")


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
        side = {"quant_method": method} | _normalized(side.get("quantization", side), file)
        if settings.get("quant_method", side["quant_method"]) != side["quant_method"]:
            continue  # left over from an earlier conversion
        # No tensor shows which of these is right, and the wrong one shifts every weight.
        ours, theirs = settings.get("checkpoint_format"), side.get("checkpoint_format")
        if ours and theirs and ours != theirs:
            message = f"checkpoint_format is {ours} in config.json and {theirs} in {file}. Correct the wrong one."
            raise CheckpointError.of("invalid_config", message)
        settings = side | settings
    if settings:
        settings.setdefault("quant_method", _unnamed_method(settings, config))
    return settings


def _normalized(settings: Any, file: str) -> dict[str, Any]:
    if not isinstance(settings, dict):
        raise CheckpointError.of("invalid_config", f"The quantization settings in {file} must be a JSON object.")
    result = {_OLD_KEYS.get(key, str(key)): value for key, value in settings.items() if value is not None}
    result |= {key: str(result[key]).strip().lower() for key in _CASELESS if key in result}
    if result.get("quant_method") == "compressed_tensors":
        result["quant_method"] = "compressed-tensors"
    return result


def _unnamed_method(settings: dict[str, Any], config: dict[str, Any]) -> str:
    if "load_in_4bit" in settings or "load_in_8bit" in settings:
        return "bitsandbytes"
    if "quant_algo" in settings:
        return "modelopt"
    if "desc_act" in settings:
        return "gptq"
    return "mlx" if "quantization" in config else "unnamed"
