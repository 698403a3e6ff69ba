"""Unquantized matrices that `--quantization` rounds while they load."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from quantserve.formats.dense import DenseWeight
from quantserve.formats.module import ceil_div
from quantserve.formats.stored import StoredWeight

if TYPE_CHECKING:
    from quantserve_kernels.weight import QuantWeight

SCHEMES = ("int4", "int8", "nf4", "fp4", "fp8")
INT4_GROUP = 32
LOOKUP_BLOCK = 64


@dataclass(frozen=True, kw_only=True)
class RoundedWeight(StoredWeight):
    """Any rectangle of it is that rectangle of the whole matrix rounded, so the layout changes no weight."""

    source: DenseWeight

    def load(self, rows: range, columns: range) -> QuantWeight:
        from quantserve.formats import rounding

        self.check_rectangle(rows, columns)
        if self.format == "int4":
            return rounding.to_int4(self.source, rows, columns, INT4_GROUP)
        if self.format in ("nf4", "fp4"):
            return rounding.to_lookup(self.source, rows, columns, self.format, LOOKUP_BLOCK)
        return rounding.to_8_bits(self.source, rows, columns, self.format)


def describe(source: DenseWeight, scheme: str) -> RoundedWeight:
    inputs = source.shape[1]
    if scheme == "int4":
        group_size, bits = INT4_GROUP, 4 + 16 * ceil_div(inputs, INT4_GROUP) / inputs
    elif scheme in ("nf4", "fp4"):
        group_size = math.gcd(inputs, LOOKUP_BLOCK)
        bits = 4 + 32 / group_size
    else:
        group_size, bits = 1, 8 + 32 / inputs
    return RoundedWeight(
        module=source.module,
        shape=source.shape,
        format=scheme,
        tensors=source.tensors,
        bits_per_weight=bits,
        resident_bits=bits,
        group_size=group_size,
        source=source,
    )
