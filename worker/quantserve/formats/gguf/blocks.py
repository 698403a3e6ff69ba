"""Decodes rows of GGUF's blocks, with nothing lost."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from quantserve.checkpoint.gguf.types import BlockType
from quantserve.checkpoint.tensors import DTYPES
from quantserve.formats.gguf import grids, layouts
from quantserve.formats.gguf.bits import Array, Decoded
from quantserve_kernels.weight import Codes, QuantWeight, Weight, standard_table

_WEIGHTS_AT_ONCE = 1 << 19  # so that every pass but the first and the last stays in the processor's cache


class _Layout(NamedTuple):
    decode: Callable[[Array], Decoded]
    kind: Codes
    scale_dtype: torch.dtype  # the narrowest that holds every scale


_LAYOUTS = {
    "Q1_0": _Layout(layouts.q1_0, Codes.INTEGER, torch.float16),
    "Q2_0": _Layout(layouts.q2_0, Codes.INTEGER, torch.float16),
    "Q4_0": _Layout(layouts.q4_0, Codes.INTEGER, torch.float16),
    "Q4_1": _Layout(layouts.q4_1, Codes.INTEGER, torch.float16),
    "Q5_0": _Layout(layouts.q5_0, Codes.INTEGER, torch.float16),
    "Q5_1": _Layout(layouts.q5_1, Codes.INTEGER, torch.float16),
    "Q8_0": _Layout(layouts.q8_0, Codes.INTEGER, torch.float16),
    "Q2_K": _Layout(layouts.q2_k, Codes.INTEGER, torch.float32),
    "Q3_K": _Layout(layouts.q3_k, Codes.INTEGER, torch.float32),
    "Q4_K": _Layout(layouts.q4_k, Codes.INTEGER, torch.float32),
    "Q5_K": _Layout(layouts.q5_k, Codes.INTEGER, torch.float32),
    "Q6_K": _Layout(layouts.q6_k, Codes.INTEGER, torch.float32),
    "TQ1_0": _Layout(layouts.tq1_0, Codes.INTEGER, torch.float16),
    "TQ2_0": _Layout(layouts.tq2_0, Codes.INTEGER, torch.float16),
    "MXFP4": _Layout(layouts.mxfp4, Codes.E2M1, torch.bfloat16),
    "NVFP4": _Layout(layouts.nvfp4, Codes.E2M1, torch.float16),
    "IQ4_NL": _Layout(layouts.q4_0, Codes.LOOKUP, torch.float16),
    "IQ4_XS": _Layout(layouts.iq4_xs, Codes.LOOKUP, torch.float32),
    "IQ1_S": _Layout(grids.iq1_s, Codes.LOOKUP, torch.float32),
    "IQ1_M": _Layout(grids.iq1_m, Codes.LOOKUP, torch.float32),
    "IQ2_XXS": _Layout(grids.iq2_xxs, Codes.LOOKUP, torch.float32),
    "IQ2_XS": _Layout(grids.iq2_xs, Codes.LOOKUP, torch.float32),
    "IQ2_S": _Layout(grids.iq2_s, Codes.LOOKUP, torch.float32),
    "IQ3_XXS": _Layout(grids.iq3_xxs, Codes.LOOKUP, torch.float32),
    "IQ3_S": _Layout(grids.iq3_s, Codes.LOOKUP, torch.float32),
}


def decode_blocks(block_type: BlockType, raw: Tensor) -> Weight:
    """`raw` is uint8 [N, bytes], with whole blocks in each row. Plain floats come back as a tensor."""
    raw = raw.contiguous()
    if block_type.is_float:
        return raw.view(getattr(torch, DTYPES[block_type.name][1]))
    rows, row_bytes = raw.shape
    if row_bytes % block_type.block_bytes:
        raise ValueError(f"rows of {row_bytes} bytes are not whole blocks of {block_type}")
    layout = _LAYOUTS[block_type.name]
    columns = row_bytes // block_type.block_bytes * block_type.block_size
    groups = columns // block_type.group_size
    weight = QuantWeight(
        codes=raw.new_empty(rows, columns),
        bits=block_type.bits,
        kind=layout.kind,
        table=_table(block_type, layout.kind),
        scales=raw.new_empty(rows, groups, dtype=layout.scale_dtype),
        offsets=raw.new_empty(rows, groups, dtype=torch.float32) if block_type.has_offsets else None,
        group_size=block_type.group_size,
    )
    if columns == 0:
        return weight
    step = max(1, _WEIGHTS_AT_ONCE // columns)
    for start in range(0, rows, step):
        span = slice(start, start + step)
        with np.errstate(invalid="ignore"):  # a scale that is not finite is for verification to find
            decoded = layout.decode(raw[span].numpy().reshape(-1, block_type.block_bytes))
        _store(weight.codes[span], decoded.codes)
        _store(weight.scales[span], decoded.scales)
        if weight.offsets is not None and decoded.offsets is not None:
            _store(weight.offsets[span], decoded.offsets)
    return weight


def _store(target: Tensor, values: Array) -> None:
    """By numpy where it has the type, since waking torch's threads costs more than so small a copy."""
    if target.dtype == torch.bfloat16:
        target.view(-1).copy_(torch.from_numpy(values))
    else:
        target.numpy().ravel()[:] = values


def _table(block_type: BlockType, kind: Codes) -> Tensor:
    if kind is not Codes.LOOKUP:
        return standard_table(kind, block_type.bits)
    if block_type.name.startswith("IQ4"):
        return torch.tensor(layouts.IQ4_VALUES, dtype=torch.float32)
    return torch.tensor(grids.grid_table(block_type.name), dtype=torch.float32)
