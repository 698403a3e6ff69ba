"""gpt-oss's MXFP4: E2M1 codes in blocks of 32, each with a power of two for its scale."""

from __future__ import annotations

from quantserve.formats.format import Format
from quantserve.formats.module import Module, ceil_div
from quantserve.formats.scaled import POWERS_OF_TWO, ScaledWeight, Scales, summary

_BLOCK = 32


def describe(module: Module) -> ScaledWeight | None:
    if "blocks" not in module:
        return None
    outputs, inputs = module.shape
    blocks = ceil_div(inputs, _BLOCK)
    codes = module.claim("blocks", ["U8"], (outputs, blocks, _BLOCK // 2))
    module.claim("scales", POWERS_OF_TWO, (outputs, blocks))
    scales = Scales.claim(module, "scales", POWERS_OF_TWO, group=_BLOCK)
    return ScaledWeight(**summary(module, "mxfp4", 4, scales), codes=codes.view(outputs, blocks * _BLOCK // 2))


FORMAT = Format(method="mxfp4", describe=describe, weight_types=lambda checkpoint: {"fp4"})
