"""GPTQ, as AutoGPTQ, GPTQModel and transformers write it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from quantserve.checkpoint import Checkpoint, TensorInfo
from quantserve.checkpoint.tensors import FLOATS
from quantserve.errors import CheckpointError
from quantserve.formats.module import (
    Module,
    a_few_modules,
    ceil_div,
    fitting_bits,
    fitting_group_size,
    matches,
    section,
    widened,
)
from quantserve.formats.stored import StoredWeight

if TYPE_CHECKING:
    from torch import Tensor

    from quantserve_kernels.weight import QuantWeight

_BITS = (2, 3, 4, 8)
_ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


@dataclass(frozen=True, kw_only=True)
class GptqWeight(StoredWeight):
    checkpoint: Checkpoint
    bits: int
    columns_per_group: int
    symmetric: bool
    zeros_minus_one: bool  # version 1
    qweight: TensorInfo
    qzeros: TensorInfo
    scales: TensorInfo
    g_idx: TensorInfo | None

    def load(self, rows: range, columns: range) -> QuantWeight:
        from quantserve.formats import decoding

        self.check_rectangle(rows, columns)
        read, size = self.checkpoint.read, self.columns_per_group
        if self.g_idx:
            name = f"{self.module}.g_idx"
            groups = decoding.Groups.indexed(read(self.g_idx, columns), columns, size, self.scales.shape[0], name)
        else:
            groups = decoding.Groups.consecutive(columns, size)
        codes = decoding.read_fields_transposed(self.checkpoint, self.qweight, self.bits, rows, columns)
        scales = decoding.finite(read(self.scales, groups.stored, rows).T, f"{self.module}.scales")
        return decoding.integer_weight(codes, self.bits, scales, self._zeros(rows, groups.stored), groups)

    def _zeros(self, rows: range, groups: range) -> Tensor | None:
        from quantserve.formats.decoding import unpack

        words = self.checkpoint.read(self.qzeros, groups)
        if not self.zeros_minus_one:
            zeros = unpack(words, self.bits)
        elif self.bits == 3:
            zeros = (unpack(words, 3) + 1) & 7
        else:  # the ones were subtracted from whole words, so a zero point of 0 borrowed from its neighbour
            zeros = unpack(words + _ONE_IN_EACH_FIELD[self.bits], self.bits)
        zeros = zeros[:, : self.shape[0]]
        if self.symmetric and (value := int(zeros.min())) == int(zeros.max()):
            _check_label(self.module, value, self.bits, self.zeros_minus_one)
            if value == 2 ** (self.bits - 1):
                return None
        return zeros[:, rows.start : rows.stop].T


def describe(module: Module) -> GptqWeight | None:
    if not any(suffix in module for suffix in ("qweight", "qzeros", "g_idx")):
        return None
    outputs, inputs = module.shape
    settings = _settings_for(module.settings, module.name)
    qweight, scales = module.claim("qweight", ["I32"]), module.claim("scales", FLOATS)
    words, width = qweight.shape if len(qweight.shape) == 2 else (0, 0)
    bits = fitting_bits(inputs, words, settings.get("bits"), _BITS)
    if bits is None or width != outputs:
        raise module.mismatch("qweight", f"GPTQ's I32 [{inputs} * bits / 32, {outputs}] at 2, 3, 4 or 8 bits")
    count, width = scales.shape if len(scales.shape) == 2 else (0, 0)
    size = fitting_group_size(inputs, count, settings.get("group_size"))
    if size is None or width != outputs:
        raise module.mismatch("scales", f"[{inputs} / group_size, {outputs}]")
    qzeros = module.claim("qzeros", ["I32"], (count, ceil_div(outputs * bits, 32)))
    needs_order = settings.get("desc_act") and count > 1 and not settings.get("static_groups")
    g_idx = module.claim("g_idx", ["I32", "I64"], (inputs,)) if needs_order or "g_idx" in module else None
    symmetric = bool(settings.get("sym", True))
    group_bits = 8 * scales.itemsize + (0 if symmetric else 8)
    return GptqWeight(
        **module.summary(f"gptq-int{bits}", bits=widened(bits), group_size=size, group_bits=group_bits),
        bits=bits,
        columns_per_group=size,
        symmetric=symmetric,
        zeros_minus_one=_layout(settings) == "gptq",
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


def check_zero_points(checkpoint: Checkpoint) -> None:
    """A symmetric checkpoint shows which version it is. Loading checks every module; this checks a few beforehand."""
    for module in a_few_modules(checkpoint, "qzeros"):
        settings = _settings_for(checkpoint.quantization, module)
        qzeros, scales = checkpoint.tensors[f"{module}.qzeros"], checkpoint.tensors.get(f"{module}.scales")
        if not (settings.get("sym", True) and scales and len(scales.shape) == len(qzeros.shape) == 2):
            continue
        if bits := fitting_bits(scales.shape[1], qzeros.shape[1], settings.get("bits"), _BITS):
            count = min(scales.shape[1], 256)
            stream = int.from_bytes(checkpoint.read_bytes(f"{module}.qzeros", ceil_div(count * bits, 8)), "little")
            fields = {stream >> (index * bits) & (2**bits - 1) for index in range(count)}
            if len(fields) == 1:
                minus_one = _layout(settings) == "gptq"
                _check_label(module, fields.pop() + minus_one, bits, minus_one)


def _check_label(module: str, zero: int, bits: int, minus_one: bool) -> None:
    middle = 2 ** (bits - 1)
    if zero == middle + (1 if minus_one else -1):
        label, truth = ("gptq", "gptq_v2") if minus_one else ("gptq_v2", "gptq")
        raise CheckpointError.of(
            "mislabelled_zero_points",
            f"{module}.qzeros holds the zero points of checkpoint_format {truth}, but the checkpoint is labelled "
            f'{label}: every weight would be off by one step. Set "checkpoint_format": "{truth}" in its '
            "quantization settings (config.json and quantize_config.json).",
        )


def _layout(settings: dict[str, Any]) -> str:
    return settings.get("checkpoint_format") or settings.get("format") or "gptq"


def _settings_for(settings: dict[str, Any], module: str) -> dict[str, Any]:
    """With the first of the `dynamic` rules that matches. Which modules were skipped, the tensors show."""
    rules = section(settings, "dynamic")
    for pattern in rules:
        if not pattern.startswith("-:") and matches(pattern.removeprefix("+:"), module):
            return settings | section(rules, pattern)
    return settings
