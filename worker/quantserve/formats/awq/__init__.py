"""AWQ in the GEMM layout, as AutoAWQ writes it. Its activation scales are already folded into other weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from quantserve.checkpoint import Checkpoint, TensorInfo
from quantserve.checkpoint.tensors import FLOATS
from quantserve.formats.format import Format
from quantserve.formats.module import Module, ceil_div, fitting_group_size, matrix_shape
from quantserve.formats.stored import StoredWeight


@dataclass(frozen=True, kw_only=True)
class AwqWeight(StoredWeight):
    decoder = "quantserve.formats.awq.decode:decode"
    unpacks_anywhere = True

    checkpoint: Checkpoint
    columns_per_group: int
    qweight: TensorInfo
    qzeros: TensorInfo
    scales: TensorInfo


def describe(module: Module) -> AwqWeight | None:
    """GPTQ uses the same names, and packs the other dimension."""
    outputs, inputs = module.shape
    if "qweight" not in module or "g_idx" in module:
        return None
    shape = module.tensors["qweight"].shape
    if shape[1:] == (outputs,) or (module.method != "awq" and shape[:1] != (inputs,)):
        return None
    return describe_packed(module, module.settings, "awq-int4")


def describe_packed(module: Module, settings: dict[str, Any], name: str) -> AwqWeight:
    """`settings` are this module's own, and `name` is the format's in `inspect`."""
    outputs, inputs = module.shape
    if module.tensors["qweight"].shape == (outputs, ceil_div(inputs, 8)) and outputs != inputs:
        raise module.unsupported("is AWQ in the GEMV layout")
    qweight = module.claim("qweight", ["I32"], (inputs, ceil_div(outputs, 8)))
    scales = module.claim("scales", FLOATS)
    count, width = matrix_shape(scales)
    size = fitting_group_size(inputs, count, settings.get("group_size"))
    if size is None or width != outputs:
        raise module.mismatch("scales", f"[{inputs} / group_size, {outputs}] (AWQ's GEMM layout; GEMV is unsupported)")
    qzeros = module.claim("qzeros", ["I32"], (count, ceil_div(outputs, 8)))
    summary = module.summary(name, bits=4, group_size=size, group_bits=8 * scales.itemsize + 8)
    return AwqWeight(**summary, columns_per_group=size, qweight=qweight, qzeros=qzeros, scales=scales)


def unsupported_feature(settings: dict[str, Any]) -> str | None:
    for key in ("version", "format", "checkpoint_format"):
        if settings.get(key, "gemm") != "gemm":
            return f"AWQ in the {settings[key].upper()} layout (only GEMM is read)"
    if str(settings.get("backend")).lower() == "llm-awq":
        return "AWQ in the llm-awq layout (only GEMM is read)"
    if str(settings.get("bits", 4)) != "4":
        return f"AWQ at {settings['bits']} bits"
    return None


FORMAT = Format(
    method="awq",
    aliases=("awq-marlin", "marlin"),
    marker="qweight",
    describe=describe,
    weight_types=lambda checkpoint: {"int4"},
    unsupported_feature=unsupported_feature,
)
