"""Unquantized matrices that `--quantization` quantizes while they load."""

from __future__ import annotations

import math
from dataclasses import dataclass

from quantserve.formats.dense import DenseWeight
from quantserve.formats.module import ceil_div
from quantserve.formats.stored import StoredWeight

SCHEMES = ("int4", "int8", "nf4", "fp4", "fp8")
INT4_GROUP = 32
LOOKUP_BLOCK = 64


@dataclass(frozen=True, kw_only=True)
class QuantizedOnLoad(StoredWeight):
    """Any rectangle of it is that rectangle of the whole matrix quantized, so the layout changes no weight."""

    decoder = "quantserve.formats.on_load.decode:decode"

    source: DenseWeight


def describe(source: DenseWeight, scheme: str) -> QuantizedOnLoad:
    inputs = source.shape[1]
    if scheme == "int4":
        group_size = INT4_GROUP
        bits = 4 + 16 * ceil_div(inputs, INT4_GROUP) / inputs
    elif scheme in ("nf4", "fp4"):
        group_size = math.gcd(inputs, LOOKUP_BLOCK)
        bits = 4 + 32 / group_size
    else:
        group_size = 1
        bits = 8 + 32 / inputs
    return QuantizedOnLoad(
        module=source.module,
        shape=source.shape,
        format=scheme,
        tensors=source.tensors,
        bits_per_weight=bits,
        resident_bits=bits,
        group_size=group_size,
        source=source,
    )
