"""Decodes row-major codes and their scales."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from quantserve.checkpoint import TensorInfo
from quantserve.formats.decoding import (
    CPU,
    Groups,
    corrupt,
    covering,
    finite,
    integer_weight,
    read_fields,
    read_fields_transposed,
    standard_weight,
    trim,
    unpack,
)
from quantserve.formats.scaled import POWERS_OF_TWO, ScaledWeight
from quantserve_kernels.weight import ActivationScheme, Codes, QuantWeight

_INTEGERS = ("I32", "I8")


def decode(weight: ScaledWeight, rows: range, columns: range, device: torch.device = CPU) -> QuantWeight:
    groups = _read_groups(weight, columns)
    codes = _read_codes(weight, rows, columns, device)
    scales = _read_scales(weight, rows, groups.stored)
    zeros = _read_zeros(weight, rows, groups.stored)
    rest: dict[str, Any] = {"row_scale": _read_row_scale(weight, len(rows)), "activations": _activations(weight)}
    if weight.codes.dtype in _INTEGERS:
        return integer_weight(codes, weight.bits, scales, zeros, groups, **rest)
    kind = Codes.E2M1 if weight.codes.dtype == "U8" else Codes.E4M3
    return standard_weight(kind, weight.bits, codes, scales, groups, **rest)


def _read_groups(weight: ScaledWeight, columns: range) -> Groups:
    size = weight.scales.columns
    if weight.column_groups:
        index = weight.checkpoint.read(weight.column_groups, columns)
        if not (index == -1).all():  # a placeholder, in checkpoints that were never reordered
            return Groups.indexed(index, columns, size, weight.scales.tensor.shape[1], weight.module)
    return Groups.consecutive(columns, size)


def _read_codes(weight: ScaledWeight, rows: range, columns: range, device: torch.device) -> Tensor:
    checkpoint = weight.checkpoint
    if weight.codes.dtype == "I32":
        return read_fields(checkpoint, weight.codes, weight.bits, rows, columns, device)
    if weight.codes.dtype == "U8":
        pairs = checkpoint.read(weight.codes, rows, covering(columns, 2)).to(device)
        return trim(unpack(pairs, 4), columns, 2)
    codes = checkpoint.read(weight.codes.view(*weight.shape, dtype="U8"), rows, columns).to(device)
    if weight.codes.dtype == "I8":
        codes += 2 ** (weight.bits - 1)
        if weight.bits < 8 and int(codes.max()) >= 2**weight.bits:
            raise corrupt(weight.module, f"its integers do not fit the declared {weight.bits} bits")
    return codes


def _read_scales(weight: ScaledWeight, rows: range, groups: range) -> Tensor:
    scales = _read_for_each_row(weight, weight.scales.tensor, rows, groups)
    if weight.scales.tensor.dtype in POWERS_OF_TWO:
        scales = scales.view(torch.float8_e8m0fnu).bfloat16()
    return finite(scales, weight.scales.name)


def _read_zeros(weight: ScaledWeight, rows: range, groups: range) -> Tensor | None:
    """Unsigned, like the codes."""
    if weight.zeros is None:
        return None
    if weight.zeros.dtype == "I32":
        return read_fields_transposed(weight.checkpoint, weight.zeros, weight.bits, groups, rows, CPU).T
    zeros = _read_for_each_row(weight, weight.zeros, rows, groups).float()
    if not zeros.any():
        return None
    if weight.codes.dtype not in _INTEGERS or not zeros.equal(zeros.round().clamp(-128, 127)):
        raise corrupt(weight.module, "its zero points do not suit its type")
    return zeros + 2 ** (weight.bits - 1)


def _read_for_each_row(weight: ScaledWeight, tensor: TensorInfo, rows: range, groups: range) -> Tensor:
    """[rows, groups] of a tensor that is laid out like the scales, where a block of rows may share a value."""
    block_rows = weight.scales.rows
    blocks = covering(rows, block_rows)
    values = weight.checkpoint.read(tensor, blocks, groups)
    if block_rows == 1:
        return values
    return values[torch.arange(rows.start, rows.stop) // block_rows - blocks.start]


def _read_row_scale(weight: ScaledWeight, count: int) -> Tensor | None:
    if weight.multiplier:
        factor = _read_scalar(weight, weight.multiplier)
    elif isinstance(weight.divisor, TensorInfo):
        factor = 1 / _read_scalar(weight, weight.divisor)
    elif weight.divisor:
        factor = 1 / torch.tensor(weight.divisor)
    else:
        return None
    return finite(factor, f"The global scale of {weight.module}").repeat(count)


def _read_scalar(weight: ScaledWeight, tensor: TensorInfo) -> Tensor:
    return weight.checkpoint.read(tensor).float().reshape(())


def _activations(weight: ScaledWeight) -> ActivationScheme | None:
    if weight.activations is None:
        return None
    return ActivationScheme(getattr(torch, weight.activations.dtype), weight.activations.group_size)
