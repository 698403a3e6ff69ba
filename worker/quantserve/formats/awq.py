"""AWQ in the GEMM layout, as AutoAWQ writes it. Its activation scales are already folded into other weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from quantserve.checkpoint import Checkpoint, TensorInfo
from quantserve.checkpoint.tensors import FLOATS
from quantserve.formats.module import Module, ceil_div, fitting_group_size
from quantserve.formats.stored import StoredWeight

if TYPE_CHECKING:
    from torch import Tensor

    from quantserve_kernels.weight import QuantWeight

_OUTPUT_OF_NIBBLE = (0, 2, 4, 6, 1, 3, 5, 7)


@dataclass(frozen=True, kw_only=True)
class AwqWeight(StoredWeight):
    checkpoint: Checkpoint
    columns_per_group: int
    qweight: TensorInfo
    qzeros: TensorInfo
    scales: TensorInfo

    def load(self, rows: range, columns: range) -> QuantWeight:
        from quantserve.formats.decoding import Groups, finite, integer_weight

        self.check_rectangle(rows, columns)
        groups = Groups.consecutive(columns, self.columns_per_group)
        scales = finite(self.checkpoint.read(self.scales, groups.stored, rows).T, f"{self.module}.scales")
        codes, zeros = self._nibbles(self.qweight, rows, columns), self._nibbles(self.qzeros, rows, groups.stored)
        return integer_weight(codes, 4, scales, zeros, groups)

    def _nibbles(self, packed: TensorInfo, rows: range, columns: range) -> Tensor:
        import torch

        from quantserve.formats.decoding import covering, trim

        words = self.checkpoint.read(packed, columns, covering(rows, 8)).T.contiguous()
        nibbles = torch.empty(len(words), 8, len(columns), dtype=torch.uint8)
        for nibble, output in enumerate(_OUTPUT_OF_NIBBLE):
            nibbles[:, output] = words >> 4 * nibble
        return trim(nibbles.bitwise_and_(15).flatten(0, 1), rows, 8, dim=0)


def describe(module: Module) -> AwqWeight | None:
    """GPTQ uses the same names, and packs the other dimension."""
    outputs, inputs = module.shape
    if "qweight" not in module or "g_idx" in module:
        return None
    shape = module.tensors["qweight"].shape
    if shape[1:] == (outputs,) or (module.method != "awq" and shape[:1] != (inputs,)):
        return None
    if shape == (outputs, ceil_div(inputs, 8)) and outputs != inputs:
        raise module.unsupported("is AWQ in the GEMV layout")
    qweight = module.claim("qweight", ["I32"], (inputs, ceil_div(outputs, 8)))
    scales = module.claim("scales", FLOATS)
    count, width = scales.shape if len(scales.shape) == 2 else (0, 0)
    size = fitting_group_size(inputs, count, module.settings.get("group_size"))
    if size is None or width != outputs:
        raise module.mismatch("scales", f"[{inputs} / group_size, {outputs}] (AWQ's GEMM layout; GEMV is unsupported)")
    qzeros = module.claim("qzeros", ["I32"], (count, ceil_div(outputs, 8)))
    summary = module.summary("awq-int4", bits=4, group_size=size, group_bits=8 * scales.itemsize + 8)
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
