"""Steps that the formats' `decode` modules share. Only they and this module import torch."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quantserve.checkpoint import Checkpoint, TensorInfo
from quantserve.errors import CheckpointError
from quantserve.formats.module import ceil_div, widened
from quantserve_kernels.weight import Codes, QuantWeight, standard_table

try:
    from quantserve_kernels.cpu import quantize as native
except ImportError:  # a GPU's kernels need no C extension
    native = None  # type: ignore[assignment]

CPU = torch.device("cpu")


def covering(span: range, size: int) -> range:
    """The blocks of this size that a span touches."""
    return range(span.start // size, ceil_div(span.stop, size))


def trim(values: Tensor, span: range, size: int, dim: int = -1) -> Tensor:
    """From the values of `covering(span, size)`, those of the span."""
    return values.narrow(dim, span.start % size, len(span)).contiguous()


def words_of(span: range, bits: int, total: int) -> range:
    """The 32-bit words to read for some fields. Every 32 fields end on a word, whatever their width."""
    runs = covering(span, 32)
    return range(runs.start * bits, min(runs.stop * bits, total))


def unpack(packed: Tensor, bits: int) -> Tensor:
    """The unsigned fields along the last dimension, least significant first, a byte each."""
    data = packed.contiguous().flatten().view(torch.uint8).view(*packed.shape[:-1], -1)
    if bits == 8:
        return data
    if bits == 4 and data.is_cpu and native is not None:
        return native.unpack_nibbles(data)
    if bits == 4:
        pairs = data.short()
        for part in pairs.view(-1).split(1 << 25):  # keeps the shifted copy small, and a GPU's launches few
            part.bitwise_or_(part << 4).bitwise_and_(0x0F0F)
        return pairs.view(torch.uint8)
    runs = torch.nn.functional.pad(data, (0, -data.shape[-1] % bits)).unflatten(-1, (-1, bits))  # of eight fields
    fields = runs.new_empty(*runs.shape[:-1], 8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        field = runs[..., byte] >> shift
        if shift + bits > 8:
            field |= runs[..., byte + 1] << (8 - shift)
        fields[..., index] = field
    return fields.bitwise_and_(2**bits - 1).flatten(-2)


def read_fields(
    checkpoint: Checkpoint, info: TensorInfo, bits: int, rows: range, columns: range, device: torch.device
) -> Tensor:
    """A rectangle of a matrix whose rows are packed into 32-bit words."""
    words = checkpoint.read(info, rows, words_of(columns, bits, info.shape[1])).to(device)
    return trim(unpack(words, bits), columns, 32)


def read_fields_transposed(
    checkpoint: Checkpoint, info: TensorInfo, bits: int, rows: range, columns: range, device: torch.device
) -> Tensor:
    """As `read_fields`, where the words are stored transposed."""
    words = checkpoint.read(info, words_of(columns, bits, info.shape[0]), rows).to(device)
    return trim(unpack(words.T, bits), columns, 32)


@dataclass(frozen=True)
class Groups:
    """The groups that a shard's columns belong to."""

    stored: range  # which of the checkpoint's groups
    size: int
    index: Tensor | None = None  # each column's group, from `stored.start`, unless it is column // size

    @classmethod
    def consecutive(cls, columns: range, size: int) -> Groups:
        stored = covering(columns, size)
        if len(stored) == 1:
            return cls(stored, len(columns))
        if columns.start % size == 0:
            return cls(stored, size)
        return cls(stored, size, torch.arange(columns.start, columns.stop) // size - stored.start)

    @classmethod
    def indexed(cls, index: Tensor, columns: range, size: int, count: int, name: str) -> Groups:
        """From the group of each of these columns, out of `count`."""
        index = index.long()
        if torch.equal(index, torch.arange(columns.start, columns.stop) // size):
            return cls.consecutive(columns, size)
        first, last = int(index.min()), int(index.max())
        if first < 0 or last >= count:
            raise corrupt(name, f"it refers to groups {first} to {last}, and there are {count}")
        return cls(range(first, last + 1), size, index - first)


def standard_weight(kind: Codes, bits: int, codes: Tensor, scales: Tensor, groups: Groups, **rest: Any) -> QuantWeight:
    table = standard_table(kind, bits)
    return QuantWeight(codes, bits, kind, table, scales.contiguous(), groups.size, groups.index, **rest)


def integer_weight(
    codes: Tensor, bits: int, scales: Tensor, zeros: Tensor | None, groups: Groups, **rest: Any
) -> QuantWeight:
    """From unsigned codes and zero points of any width. No zero points means the middle of the range."""
    middle = 2 ** (bits - 1)
    wide = widened(bits, symmetric=zeros is None)
    if wide != bits:
        codes += 2 ** (wide - 1) - middle
    if zeros is not None:
        zeros = (zeros.short() - middle).to(torch.int8).contiguous()
    return standard_weight(Codes.INTEGER, wide, codes, scales, groups, zeros=zeros, **rest)


def block_weight(
    codes: Tensor, table: Tensor, scales: Tensor, block: int, rows: range, columns: range, width: int
) -> QuantWeight:
    """A rectangle of a matrix that was flattened and then scaled in blocks, which may straddle rows.

    `scales` has those of the blocks that cover the whole of these rows.
    """
    size = math.gcd(width, block)
    groups = Groups.consecutive(columns, size)
    per_group = scales if size == block else scales.repeat_interleave(block // size)
    first = rows.start * width % block // size
    per_row = per_group[first : first + len(rows) * width // size].view(len(rows), -1)
    kept = per_row[:, groups.stored.start : groups.stored.stop].contiguous()
    return QuantWeight(codes, 4, Codes.LOOKUP, table, kept, groups.size, groups.index)


def finite(values: Tensor, name: str) -> Tensor:
    if not math.isfinite(values.float().abs().max()):
        raise corrupt(name, "it holds NaN or infinity")
    return values


def corrupt(name: str, why: str) -> CheckpointError:
    return CheckpointError.of("corrupt_tensor", f"{name} is corrupt: {why}. Download or export the checkpoint again.")
