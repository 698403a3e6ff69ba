"""Checks of a whole checkpoint's quantization: its method, its settings, and the `--quantization` flag."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from quantserve.checkpoint import Checkpoint
from quantserve.checkpoint.shards import some_of
from quantserve.errors import CheckpointError, Problem
from quantserve.formats import awq, bitsandbytes, compressed_tensors, gptq, meta, modelopt
from quantserve.formats.module import USE_ANOTHER, matches, names
from quantserve.formats.on_load import SCHEMES


@dataclass(frozen=True)
class Method:
    aliases: tuple[str, ...]  # vLLM's other names for it
    weight_types: Callable[[Checkpoint], set[str]]  # in the words of --quantization
    unsupported_feature: Callable[[dict[str, Any]], str | None] = lambda settings: None


_METHODS = {
    "gptq": Method(
        ("gptq-marlin", "marlin"), lambda c: {f"int{c.quantization.get('bits', 4)}"}, gptq.unsupported_feature
    ),
    "awq": Method(("awq-marlin", "marlin"), lambda c: {"int4"}, awq.unsupported_feature),
    "bitsandbytes": Method((), bitsandbytes.weight_types),
    "compressed-tensors": Method(
        (), lambda c: compressed_tensors.weight_types(c.quantization), compressed_tensors.unsupported_feature
    ),
    "fp8": Method((), lambda c: {"fp8"}),
    "meta": Method((), lambda c: {"int4"}, meta.unsupported_feature),
    "modelopt": Method(
        ("modelopt-fp4", "modelopt-mixed"),
        lambda c: modelopt.weight_types(c.quantization),
        modelopt.unsupported_feature,
    ),
}
_CODE_DTYPES = ("I8", "U8", "I32", "F8_E4M3")
_EXCLUSION_LISTS = ("modules_to_not_convert", "llm_int8_skip_modules", "ignore", "ignored_layers", "exclude_modules")


def check_quantization(checkpoint: Checkpoint, flag: str | None) -> tuple[str | None, list[Problem], list[Problem]]:
    """The scheme to round to while loading, if any; problems; and warnings."""
    quantized = _quantized_modules(checkpoint)
    problems, warnings, scheme = [], [], None
    try:
        _check_settings(checkpoint, quantized)
        warnings = _cross_check(checkpoint, quantized)
    except CheckpointError as error:
        problems += error.problems
    try:
        scheme = _scheme_to_apply(checkpoint, flag, bool(quantized)) if flag else None
    except CheckpointError as error:
        problems += [problem for problem in error.problems if problem not in problems]
    return scheme, problems, warnings


def _quantized_modules(checkpoint: Checkpoint) -> list[str]:
    parts = ((*name.rpartition("."), info) for name, info in checkpoint.tensors.items())
    return [
        module.removesuffix(".weight")
        for module, _, suffix, info in parts
        if suffix in ("qweight", "weight_packed", "absmax") or (suffix == "weight" and info.dtype in _CODE_DTYPES)
    ]


def _check_settings(checkpoint: Checkpoint, quantized: list[str]) -> None:
    settings = checkpoint.quantization
    name = settings.get("quant_method")
    if name is not None:
        method = _METHODS.get(name)
        if feature := method.unsupported_feature(settings) if method else f"the quantization method {name!r:.60}":
            message = f"{checkpoint.name} uses {feature}, which is not supported. {USE_ANOTHER}"
            raise CheckpointError.of("unsupported_format", message)
        only_the_cache = name in ("compressed-tensors", "modelopt") and not _METHODS[name].weight_types(checkpoint)
        if not (quantized or only_the_cache or checkpoint.problems):
            raise CheckpointError.of(
                "not_quantized",
                f"{checkpoint.name} declares {name} quantization, but its weights are not quantized. Remove the "
                "quantization settings from its config files; --quantization int4 then quantizes it while loading.",
            )
    if name in (None, "gptq"):
        gptq.check_zero_points(checkpoint)
    bitsandbytes.check_layouts(checkpoint)


def _cross_check(checkpoint: Checkpoint, quantized: list[str]) -> list[Problem]:
    """Settings that disagree with the tensors are worth a word, though the tensors decide."""
    if quantized and not checkpoint.quantization:
        message = "The weights are quantized, but no config file says how. Their format is taken from the tensors."
        return [Problem("undeclared_quantization", message)]
    entries = {entry for key in _EXCLUSION_LISTS for entry in names(checkpoint.quantization, key)}
    patterns = [entry[3:] for entry in entries if entry.startswith("re:")]
    listed = {
        module
        for module in quantized
        if module in entries or module.rpartition(".")[2] in entries or any(matches(each, module) for each in patterns)
    }
    if not listed:
        return []
    message = f"The settings exclude {some_of(sorted(listed))}, but the tensors are quantized, and are read as such."
    return [Problem("exclusion_list_disagrees", message)]


def _scheme_to_apply(checkpoint: Checkpoint, flag: str, is_quantized: bool) -> str | None:
    wanted = flag.strip().lower().replace("_", "-")
    name = checkpoint.quantization.get("quant_method")
    if not is_quantized and (name is None or not checkpoint.problems):
        if wanted in SCHEMES or wanted == "bitsandbytes":
            return wanted if wanted in SCHEMES else "nf4"
        raise CheckpointError.of(
            "quantization_mismatch",
            f"--quantization {flag} was given, but {checkpoint.name} is not quantized. Leave the flag out, or "
            f"quantize while loading with one of {', '.join(SCHEMES)}.",
        )
    method = _METHODS.get(name or "")
    types = method.weight_types(checkpoint) if method else set()
    if method and wanted in (name, *method.aliases, *types):
        return None
    held = f"{name} ({', '.join(sorted(types))})" if types else name or "a method that it does not name"
    raise CheckpointError.of(
        "quantization_mismatch",
        f"--quantization {flag} contradicts {checkpoint.name}, which is already quantized with {held}. "
        "Leave the flag out: the format is found from the checkpoint.",
    )
