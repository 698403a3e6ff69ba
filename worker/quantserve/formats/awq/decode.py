"""Decodes AWQ, whose words hold eight outputs each, interleaved."""

from __future__ import annotations

import torch
from torch import Tensor

from quantserve.checkpoint import Checkpoint, TensorInfo
from quantserve.formats.awq import AwqWeight
from quantserve.formats.decoding import CPU, Groups, covering, finite, integer_weight, trim
from quantserve_kernels.weight import QuantWeight

_OUTPUT_OF_NIBBLE = (0, 2, 4, 6, 1, 3, 5, 7)


def decode(weight: AwqWeight, rows: range, columns: range, device: torch.device = CPU) -> QuantWeight:
    checkpoint = weight.checkpoint
    groups = Groups.consecutive(columns, weight.columns_per_group)
    scales = finite(checkpoint.read(weight.scales, groups.stored, rows).T, f"{weight.module}.scales")
    codes = _read_nibbles(checkpoint, weight.qweight, rows, columns, device)
    zeros = _read_nibbles(checkpoint, weight.qzeros, rows, groups.stored, device)
    return integer_weight(codes, 4, scales, zeros, groups)


def _read_nibbles(
    checkpoint: Checkpoint, packed: TensorInfo, rows: range, columns: range, device: torch.device
) -> Tensor:
    words = checkpoint.read(packed, columns, covering(rows, 8)).to(device).T.contiguous()
    nibbles = torch.empty(len(words), 8, len(columns), dtype=torch.uint8, device=device)
    for nibble, output in enumerate(_OUTPUT_OF_NIBBLE):
        nibbles[:, output] = words >> 4 * nibble
    return trim(nibbles.bitwise_and_(15).flatten(0, 1), rows, 8, dim=0)
