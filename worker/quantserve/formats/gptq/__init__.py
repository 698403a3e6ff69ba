"""GPTQ, as AutoGPTQ, GPTQModel and transformers write it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from quantserve.checkpoint import Checkpoint, TensorInfo
from quantserve.checkpoint.tensors import FLOATS
from quantserve.formats.format import Format
from quantserve.formats.gptq.dialect import Dialect
from quantserve.formats.module import (
    Module,
    a_few_modules,
    ceil_div,
    fitting_bits,
    fitting_group_size,
    matrix_shape,
    section,
    widened,
)
from quantserve.formats.rules import Rules, compile_pattern, once_a_checkpoint
from quantserve.formats.stored import StoredWeight

_SAMPLED_ZEROS = 256


@dataclass(frozen=True, kw_only=True)
class GptqWeight(StoredWeight):
    decoder = "quantserve.formats.gptq.decode:decode"
    unpacks_anywhere = True

    checkpoint: Checkpoint
    dialect: Dialect
    bits: int
    columns_per_group: int
    symmetric: bool
    zeros_minus_one: bool  # version 1
    qweight: TensorInfo
    qzeros: TensorInfo
    scales: TensorInfo
    g_idx: TensorInfo | None


def describe(module: Module) -> GptqWeight | None:
    if not any(suffix in module for suffix in ("qweight", "qzeros", "g_idx")):
        return None
    return describe_packed(module, _rules(module.checkpoint).settings_for(module.name_in_settings), _GPTQ)


def describe_packed(module: Module, settings: dict[str, Any], dialect: Dialect) -> GptqWeight:
    """`settings` are this module's own."""
    outputs, inputs = module.shape
    qweight = module.claim("qweight", ["I32"])
    scales = module.claim("scales", FLOATS)
    words, width = matrix_shape(qweight)
    bits = fitting_bits(inputs, words, settings.get("bits"), dialect.widths)
    if bits is None or width != outputs:
        widths = f"{', '.join(map(str, dialect.widths[:-1]))} or {dialect.widths[-1]}"
        raise module.mismatch("qweight", f"GPTQ's I32 [{inputs} * bits / 32, {outputs}] at {widths} bits")
    count, width = matrix_shape(scales)
    size = fitting_group_size(inputs, count, settings.get("group_size"))
    if size is None or width != outputs:
        raise module.mismatch("scales", f"[{inputs} / group_size, {outputs}]")
    qzeros = module.claim("qzeros", ["I32"], (count, ceil_div(outputs * bits, 32)))
    needs_order = settings.get("desc_act") and count > 1 and not settings.get("static_groups")
    g_idx = None
    if needs_order or "g_idx" in module:
        g_idx = module.claim("g_idx", ["I32", "I64"], (inputs,))
    symmetric = bool(settings.get("sym", True))
    group_bits = 8 * scales.itemsize
    if not symmetric:
        group_bits += 8
    return GptqWeight(
        **module.summary(f"{dialect.name}-int{bits}", bits=widened(bits), group_size=size, group_bits=group_bits),
        act_order=bool(needs_order),
        dialect=dialect,
        bits=bits,
        columns_per_group=size,
        symmetric=symmetric,
        zeros_minus_one=dialect.read_label(settings) == dialect.version_1,
        qweight=qweight,
        qzeros=qzeros,
        scales=scales,
        g_idx=g_idx,
    )


def unsupported_feature(settings: dict[str, Any]) -> str | None:
    if settings.get("is_marlin_format"):
        return "GPTQ in the marlin layout"
    if _layout(settings) not in ("gptq", "gptq_v2"):
        return f"GPTQ in the {_layout(settings)} layout"
    if settings.get("pack_dtype", "int32") not in ("int32", "torch.int32"):
        return f"GPTQ packed into {settings['pack_dtype']}"
    rules = section(settings, "dynamic")
    overrides = [section(rules, pattern) for pattern in rules if not pattern.startswith("-:")]
    for each in (settings, *overrides):
        for key in ("rotation", "adapter"):
            if each.get(key):
                return f"GPTQ with the {key} {each[key]!r:.80}"
    return None


def weight_types(checkpoint: Checkpoint) -> set[str]:
    return {f"int{checkpoint.quantization.get('bits', 4)}"}


def check_samples(checkpoint: Checkpoint) -> None:
    if checkpoint.quantization.get("quant_method") in (None, "gptq"):  # other methods' tensors have the same names
        check_zero_points(checkpoint, _rules(checkpoint), _GPTQ)


def check_zero_points(checkpoint: Checkpoint, rules: Rules, dialect: Dialect) -> None:
    """A symmetric checkpoint shows which version it is. Loading checks every module; this checks a few beforehand."""
    for module in a_few_modules(checkpoint, "qzeros"):
        settings = rules.settings_for(module)
        qzeros = checkpoint.tensors[f"{module}.qzeros"]
        scales = checkpoint.tensors.get(f"{module}.scales")
        if not (settings.get("sym", True) and scales and len(scales.shape) == len(qzeros.shape) == 2):
            continue
        bits = fitting_bits(scales.shape[1], qzeros.shape[1], settings.get("bits"), dialect.widths)
        if bits is None:
            continue
        count = min(scales.shape[1], _SAMPLED_ZEROS)
        packed = int.from_bytes(checkpoint.read_bytes(f"{module}.qzeros", ceil_div(count * bits, 8)), "little")
        fields = {packed >> (index * bits) & (2**bits - 1) for index in range(count)}
        if len(fields) == 1:
            zero = fields.pop()
            minus_one = dialect.read_label(settings) == dialect.version_1
            if minus_one:
                zero += 1
            dialect.check_label(module, zero, bits, minus_one)


def _layout(settings: dict[str, Any]) -> str:
    return settings.get("checkpoint_format") or settings.get("format") or "gptq"


_GPTQ = Dialect(
    name="gptq",
    widths=(2, 3, 4, 8),
    label_key="checkpoint_format",
    label_files="config.json and quantize_config.json",
    read_label=_layout,
    version_1="gptq",
    version_2="gptq_v2",
)


@once_a_checkpoint
def _rules(checkpoint: Checkpoint) -> Rules:
    """The `dynamic` ones. Which modules were skipped, the tensors show."""
    settings = checkpoint.quantization
    dynamic = section(settings, "dynamic")
    by_pattern = [
        (compile_pattern(pattern.removeprefix("+:")), settings | section(dynamic, pattern))
        for pattern in dynamic
        if not pattern.startswith("-:")
    ]
    return Rules(by_pattern=by_pattern, otherwise=settings)


FORMAT = Format(
    method="gptq",
    aliases=("gptq-marlin", "marlin"),
    marker="qweight",
    describe=describe,
    weight_types=weight_types,
    unsupported_feature=unsupported_feature,
    check_samples=check_samples,
)
