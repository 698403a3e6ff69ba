"""The resident layout of a group of matrices, such as a layer's experts.

Members that have the same form and give the same outputs make a bank, and one launch serves a bank. Most groups are
one bank. Each member is packed as a lone weight is, and their steps are laid end to end, so their widths may differ.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from quantserve_kernels.cuda.gpu import Gpu
from quantserve_kernels.cuda.packing import STEP, Form, PackedWeight, pack, pack_unquantized
from quantserve_kernels.cuda.truth import Truth
from quantserve_kernels.grouped import Grouping, Member
from quantserve_kernels.weight import Weight


class Entry(NamedTuple):
    """Where a bank keeps its member of one matrix. The kernels read the fields in this order."""

    steps: int = 0  # none if the bank has no member of this matrix
    number: int = 0  # among the bank's members
    first_step: int = 0
    first_group: int = 0
    group_shift: int = 0


@dataclass(frozen=True, eq=False, kw_only=True)
class Bank:
    """`form`, `table` and the tensors are as in `PackedWeight`."""

    form: Form
    table: tuple[int, ...]
    outputs: range  # of the group's
    matrices: range  # from its first member's index to its last one's
    most_steps: int  # of one member
    entries: Tensor  # int32 [len(matrices), fields of Entry]
    words: Tensor  # [all members' steps, padded rows, words]
    scales: Tensor  # [all members' groups, padded rows]
    row_scale: Tensor  # [members, padded rows]
    bias: Tensor | None  # float32 [members, padded rows]
    sources: Tensor | None  # [members, most_steps * STEP], if each has its own column order

    @property
    def nbytes(self) -> int:
        parts = self.entries, self.words, self.scales, self.row_scale, self.bias, self.sources
        return sum(part.nbytes for part in parts if part is not None)

    @cached_property
    def signature(self) -> str:
        """Banks that share it run the same kernels."""
        form, outputs = self.form, self.outputs
        details = [f"{len(self.matrices)} experts", f"outputs {outputs.start} to {outputs.stop}"]
        details += [f"{self.most_steps * STEP} inputs", f"{form.kind_name}/{form.bits}", f"span {form.span}"]
        details += ["zeros"] if form.has_zeros else []
        details += [] if self.sources is None else ["reordered"]
        return ", ".join(details)


@dataclass(frozen=True, eq=False)
class PackedGroup:
    shape: tuple[int, int]
    dtype: torch.dtype  # the 16-bit float that its inputs must have
    banks: Sequence[Bank]

    @property
    def nbytes(self) -> int:
        return sum(bank.nbytes for bank in self.banks)

    def check_operands(self, x: Tensor, grouping: Grouping) -> None:
        """A kernel would read past their ends without a word."""
        pairs, matrices = grouping.pairs.shape[0], grouping.starts.shape[0] - 1
        if x.shape[1] != self.shape[1] or x.shape[0] not in (pairs, pairs // grouping.top_k):
            raise ValueError(f"Inputs of {list(x.shape)} do not fit {pairs} pairs and matrices of {list(self.shape)}.")
        if any(bank.matrices.stop > matrices for bank in self.banks):
            raise ValueError(f"The pairs were sorted among {matrices} matrices, and the group has later ones.")


def pack_group(
    gpu: Gpu, members: Iterable[Member[Weight]], shape: tuple[int, int], dtype: torch.dtype
) -> tuple[PackedGroup, list[Truth]]:
    """Also returns the truth of each bank's first member. Joining a bank holds its packed members twice."""
    alike: dict[tuple, list[Member[PackedWeight]]] = defaultdict(list)
    truths = []
    for member in members:
        weight = member.weight
        outputs, inputs = weight.shape
        if inputs != shape[1] or member.index < 0 or not 0 <= member.first_output <= shape[0] - outputs:
            raise ValueError(f"Matrix {member.index} does not fit a group of {shape[0]} x {shape[1]}.")
        packed = pack_unquantized(gpu, weight, dtype) if isinstance(weight, Tensor) else pack(gpu, weight, dtype)
        key = packed.form, packed.table, member.first_output, outputs, packed.source is None
        if key not in alike:
            truths.append(Truth.of(weight))
        alike[key].append(member.holding(packed))
    banks = [_joined(alike.pop(key)) for key in list(alike)]
    return PackedGroup(shape, dtype, banks), truths


def _joined(members: Sequence[Member[PackedWeight]]) -> Bank:
    weights = [member.weight for member in members]
    first, first_output = weights[0], members[0].first_output
    matrices = range(members[0].index, members[-1].index + 1)
    most_steps = max(len(weight.words) for weight in weights)
    sources = [_padded(weight.source, most_steps * STEP, -1) for weight in weights if weight.source is not None]
    return Bank(
        form=first.form,
        table=first.table,
        outputs=range(first_output, first_output + first.shape[0]),
        matrices=matrices,
        most_steps=most_steps,
        entries=torch.tensor(_entries(members, matrices), dtype=torch.int32, device=first.words.device),
        words=torch.cat([weight.words for weight in weights]),
        scales=torch.cat([weight.scales for weight in weights]),
        row_scale=torch.stack([weight.row_scale for weight in weights]),
        bias=_biases(members),
        sources=torch.stack(sources) if sources else None,
    )


def _entries(members: Sequence[Member[PackedWeight]], matrices: range) -> list[Entry]:
    entries = [Entry()] * len(matrices)
    first_step = first_group = 0
    for number, member in enumerate(members):
        weight = member.weight
        entries[matrices.index(member.index)] = Entry(
            steps=len(weight.words),
            number=number,
            first_step=first_step,
            first_group=first_group,
            group_shift=weight.group_shift,
        )
        first_step += len(weight.words)
        first_group += len(weight.scales)
    return entries


def _biases(members: Sequence[Member[PackedWeight]]) -> Tensor | None:
    if all(member.bias is None for member in members):
        return None
    zeros = torch.zeros_like(members[0].weight.row_scale)
    return torch.stack([zeros if member.bias is None else _padded(member.bias, len(zeros), 0) for member in members])


def _padded(vector: Tensor, length: int, value: int) -> Tensor:
    return F.pad(vector, (0, length - len(vector)), value=value)
