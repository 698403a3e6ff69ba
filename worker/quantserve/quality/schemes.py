"""How one matrix may be stored in a compressed-tensors checkpoint."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from quantserve.formats.on_load import INT4_GROUP

GROUP_SIZES = (32, 64, 128)


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """Symmetric codes, times a bfloat16 scale for each group of inputs or else a float32 one for each row."""

    bits: int
    group_size: int | None = None
    is_float: bool = False
    is_packed: bool = True  # into 32-bit words, if they are integers

    def size_bits(self, shape: tuple[int, int]) -> int:
        outputs, inputs = shape
        scale_bits = 16 * (inputs // self.group_size) if self.group_size else 32
        return outputs * (inputs * self.bits + scale_bits)

    @property
    def layout(self) -> str:
        if self.is_float:
            return "float-quantized"
        return "pack-quantized" if self.is_packed else "naive-quantized"

    def settings(self) -> dict[str, Any]:
        return {
            "num_bits": self.bits,
            "type": "float" if self.is_float else "int",
            "symmetric": True,
            "strategy": "group" if self.group_size else "channel",
            "group_size": self.group_size,
            "dynamic": False,
        }


# Those of `--quantization` that the format can hold. It has no place for the lookup tables of nf4 and fp4.
PLAIN_SCHEMES = {
    "int4": Scheme(bits=4, group_size=INT4_GROUP),
    "int8": Scheme(bits=8),
    "fp8": Scheme(bits=8, is_float=True),
}
