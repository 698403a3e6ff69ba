"""Decodes GPTQ, whose words hold consecutive inputs."""

from __future__ import annotations

import torch
from torch import Tensor

from quantserve.formats.decoding import CPU, Groups, finite, integer_weight, read_fields_transposed, unpack
from quantserve.formats.gptq import GptqWeight
from quantserve_kernels.weight import QuantWeight

_ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


def decode(weight: GptqWeight, rows: range, columns: range, device: torch.device = CPU) -> QuantWeight:
    groups = _read_groups(weight, columns)
    codes = read_fields_transposed(weight.checkpoint, weight.qweight, weight.bits, rows, columns, device)
    scales = finite(weight.checkpoint.read(weight.scales, groups.stored, rows).T, f"{weight.module}.scales")
    zeros = _read_zeros(weight, rows, groups.stored)
    return integer_weight(codes, weight.bits, scales, zeros, groups)


def _read_groups(weight: GptqWeight, columns: range) -> Groups:
    if weight.g_idx is None:
        return Groups.consecutive(columns, weight.columns_per_group)
    index = weight.checkpoint.read(weight.g_idx, columns)
    count = weight.scales.shape[0]
    return Groups.indexed(index, columns, weight.columns_per_group, count, f"{weight.module}.g_idx")


def _read_zeros(weight: GptqWeight, rows: range, groups: range) -> Tensor | None:
    """None if all are the middle code."""
    bits = weight.bits
    words = weight.checkpoint.read(weight.qzeros, groups)
    if not weight.zeros_minus_one:
        zeros = unpack(words, bits)
    elif bits not in _ONE_IN_EACH_FIELD:
        zeros = (unpack(words, bits) + 1) & (2**bits - 1)
    else:  # the ones were subtracted from whole words, so a zero point of 0 borrowed from its neighbour
        zeros = unpack(words + _ONE_IN_EACH_FIELD[bits], bits)
    zeros = zeros[:, : weight.shape[0]]
    if weight.symmetric and zeros.min() == zeros.max():
        zero = int(zeros.min())
        weight.dialect.check_label(weight.module, zero, bits, weight.zeros_minus_one)
        if zero == 2 ** (bits - 1):
            return None
    return zeros[:, rows.start : rows.stop].T
