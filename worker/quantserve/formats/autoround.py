"""AutoRound's own format. Its tensors are GPTQ's or AWQ's, and only `packing_format` says how to read them."""

from __future__ import annotations

import re
from typing import Any

from quantserve.checkpoint import Checkpoint
from quantserve.formats import awq, gptq
from quantserve.formats.format import Format
from quantserve.formats.gptq.dialect import Dialect
from quantserve.formats.module import Module, section
from quantserve.formats.rules import Rules, compile_pattern, once_a_checkpoint
from quantserve.formats.stored import StoredWeight

_METHOD = "auto-round"
_GPTQ_V1, _GPTQ_V2, _AWQ = "auto_round:auto_gptq", "auto_round", "auto_round:auto_awq"
_OTHER_SPELLINGS = {
    "auto": _GPTQ_V1,
    "auto_round:gptq": _GPTQ_V1,
    "auto_round:gptqmodel": _GPTQ_V2,
    "auto_round:awq": _AWQ,
}
_MODULE_OF_A_LAYER = re.compile(r"[\w.]+\.\d+\.[\w.]+")


def describe(module: Module) -> StoredWeight | None:
    if module.method != _METHOD or "qweight" not in module:
        return None
    settings = _rules(module.checkpoint).settings_for(module.name_in_settings)
    if _packing(module.settings) == _AWQ:
        return awq.describe_packed(module, settings, "autoround-int4")
    return gptq.describe_packed(module, settings, _DIALECT)


def unsupported_feature(settings: dict[str, Any]) -> str | None:
    for scheme in _quantized_schemes(settings):
        if feature := _unsupported_scheme(scheme):
            return f"AutoRound {feature}"
    if _packing(settings) not in (_GPTQ_V1, _GPTQ_V2, _AWQ):
        return f"AutoRound with the packing_format {_packing(settings)!r:.60}"
    return None


def weight_types(checkpoint: Checkpoint) -> set[str]:
    return {f"int{scheme.get('bits', 4)}" for scheme in _quantized_schemes(checkpoint.quantization)}


def check_samples(checkpoint: Checkpoint) -> None:
    settings = checkpoint.quantization
    if settings.get("quant_method") == _METHOD and _packing(settings) != _AWQ:
        gptq.check_zero_points(checkpoint, _rules(checkpoint), _DIALECT)


def _unsupported_scheme(scheme: dict[str, Any]) -> str | None:
    data_type = str(scheme.get("data_type", "int"))
    if data_type not in ("int", "int_sym", "int_asym"):
        return f"with the data_type {data_type!r:.60} (its llm_compressor export of FP8, NVFP4 and MXFP4 is served)"
    if not _is_float_width(scheme.get("act_bits", 16)):
        return f"with activations of {scheme['act_bits']!s:.20} bits"
    for key in ("rotation_config", "spinquant_config"):
        if scheme.get(key):
            return f"with rotations ({key})"
    if "packing_format" not in scheme and not scheme.get("sym", True):
        return "with zero points and no packing_format to say how they are stored"
    if _packing(scheme) == _AWQ and str(scheme.get("bits", 4)) != "4":
        return f"at {scheme['bits']!s:.20} bits in AWQ's packing"
    return None


def _quantized_schemes(settings: dict[str, Any]) -> list[dict[str, Any]]:
    schemes = [settings, *_overrides(settings).values()]
    return [scheme for scheme in schemes if not _is_float_width(scheme.get("bits"))]


def _is_float_width(bits: Any) -> bool:
    return str(bits) in ("16", "32")


def _overrides(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The whole settings of each entry in `extra_config`, which writes null for what it leaves alone."""
    extra = section(settings, "extra_config")
    changes = {name: {key: value for key, value in section(extra, name).items() if value is not None} for name in extra}
    return {name: settings | changed for name, changed in changes.items() if changed}


def _packing(settings: dict[str, Any]) -> str:
    packing = str(settings.get("packing_format", _GPTQ_V1))
    return _OTHER_SPELLINGS.get(packing, packing)


@once_a_checkpoint
def _rules(checkpoint: Checkpoint) -> Rules:
    """A key is a module's name, or else a pattern that may match anywhere in one."""
    overrides = _overrides(checkpoint.quantization)
    # A checkpoint may name every expert's matrix, and trying each name as a pattern on the rest would take minutes.
    patterns = [key for key in overrides if not _MODULE_OF_A_LAYER.fullmatch(key)]
    by_pattern = [(compile_pattern(f".*(?:{key})"), overrides[key]) for key in patterns]
    return Rules(by_name=overrides, by_pattern=by_pattern, otherwise=checkpoint.quantization)


_DIALECT = Dialect(
    name="autoround",
    widths=(2, 3, 4, 5, 6, 7, 8),
    label_key="packing_format",
    label_files="config.json",
    read_label=_packing,
    version_1=_GPTQ_V1,
    version_2=_GPTQ_V2,
)

FORMAT = Format(
    method=_METHOD,
    aliases=("autoround", "inc"),
    marker="qweight",
    describe=describe,
    weight_types=weight_types,
    unsupported_feature=unsupported_feature,
    check_samples=check_samples,
)
