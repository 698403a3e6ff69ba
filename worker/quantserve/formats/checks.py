"""Checks of a whole checkpoint's quantization: its method, its settings, and the `--quantization` flag."""

from __future__ import annotations

from quantserve.checkpoint import Checkpoint
from quantserve.checkpoint.shards import some_of
from quantserve.errors import CheckpointError, Problem
from quantserve.formats.format import Format
from quantserve.formats.module import USE_ANOTHER, names
from quantserve.formats.on_load import SCHEMES
from quantserve.formats.registry import FORMATS
from quantserve.formats.rules import compile_pattern

_BY_METHOD = {format.method: format for format in FORMATS}
_MARKERS = {format.marker for format in FORMATS if format.marker}
_CODE_DTYPES = ("I8", "U8", "I32", "F8_E4M3")
_EXCLUSION_LISTS = ("modules_to_not_convert", "llm_int8_skip_modules", "ignore", "ignored_layers", "exclude_modules")


def check_quantization(checkpoint: Checkpoint, flag: str | None) -> tuple[str | None, list[Problem], list[Problem]]:
    """The scheme to quantize to while loading, if any; problems; and warnings."""
    quantized = _quantized_modules(checkpoint)
    problems: list[Problem] = []
    warnings: list[Problem] = []
    scheme = None
    try:
        _check_settings(checkpoint, quantized)
        warnings = _cross_check(checkpoint, quantized)
    except CheckpointError as error:
        problems += error.problems
    if flag:
        try:
            scheme = _scheme_to_apply(checkpoint, flag, bool(quantized))
        except CheckpointError as error:
            problems += [problem for problem in error.problems if problem not in problems]
    return scheme, problems, warnings


def _quantized_modules(checkpoint: Checkpoint) -> list[str]:
    modules = []
    for name, info in checkpoint.tensors.items():
        module, _, suffix = name.rpartition(".")
        if suffix in _MARKERS or info.block_type or (suffix == "weight" and info.dtype in _CODE_DTYPES):
            modules.append(module.removesuffix(".weight"))
        elif suffix.endswith(("_proj", "_proj_blocks")) and info.dtype in _CODE_DTYPES:  # fused experts
            modules.append(name)
    return modules


def _check_settings(checkpoint: Checkpoint, quantized: list[str]) -> None:
    method = checkpoint.quantization.get("quant_method")
    if method is not None:
        format = _supported_format(checkpoint, method)
        only_kv_cache = format.may_quantize_only_kv_cache and not format.weight_types(checkpoint)
        if not (quantized or only_kv_cache or checkpoint.problems):
            raise CheckpointError.of(
                "not_quantized",
                f"{checkpoint.name} declares {method} quantization, but its weights are not quantized. Remove the "
                "quantization settings from its config files; --quantization int4 then quantizes it while loading.",
            )
    for format in FORMATS:
        if format.check_samples:
            format.check_samples(checkpoint)


def _supported_format(checkpoint: Checkpoint, method: str) -> Format:
    format = _BY_METHOD.get(method)
    if format is None:
        raise _unsupported(checkpoint, f"the quantization method {method!r:.60}")
    if format.unsupported_feature and (feature := format.unsupported_feature(checkpoint.quantization)):
        raise _unsupported(checkpoint, feature)
    return format


def _unsupported(checkpoint: Checkpoint, feature: str) -> CheckpointError:
    message = f"{checkpoint.name} uses {feature}, which is not supported. {USE_ANOTHER}"
    return CheckpointError.of("unsupported_format", message)


def _cross_check(checkpoint: Checkpoint, quantized: list[str]) -> list[Problem]:
    """Settings that disagree with the tensors are worth a word, though the tensors decide."""
    if quantized and not checkpoint.quantization:
        message = "The weights are quantized, but no config file says how. Their format is taken from the tensors."
        return [Problem("undeclared_quantization", message)]
    entries = {entry for key in _EXCLUSION_LISTS for entry in names(checkpoint.quantization, key)}
    patterns = [compile_pattern(entry[3:]) for entry in entries if entry.startswith("re:")]
    listed = {
        module
        for module in quantized
        if module in entries or module.rpartition(".")[2] in entries or any(each.match(module) for each in patterns)
    }
    if not listed:
        return []
    message = f"The settings exclude {some_of(sorted(listed))}, but the tensors are quantized, and are read as such."
    return [Problem("exclusion_list_disagrees", message)]


def _scheme_to_apply(checkpoint: Checkpoint, flag: str, is_quantized: bool) -> str | None:
    wanted = flag.strip().lower().replace("_", "-")
    method = checkpoint.quantization.get("quant_method")
    if not is_quantized and (method is None or not checkpoint.problems):
        if wanted in SCHEMES:
            return wanted
        if wanted == "bitsandbytes":  # as in vLLM
            return "nf4"
        raise CheckpointError.of(
            "quantization_mismatch",
            f"--quantization {flag} was given, but {checkpoint.name} is not quantized. Leave the flag out, or "
            f"quantize while loading with one of {', '.join(SCHEMES)}.",
        )
    held = method or "a method that it does not name"
    if format := _BY_METHOD.get(method or ""):
        types = format.weight_types(checkpoint)
        if wanted in (format.method, *format.aliases, *types):
            return None
        if types:
            held += f" ({', '.join(sorted(types))})"
    raise CheckpointError.of(
        "quantization_mismatch",
        f"--quantization {flag} contradicts {checkpoint.name}, which is already quantized with {held}. "
        "Leave the flag out: the format is found from the checkpoint.",
    )
