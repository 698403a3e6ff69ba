"""Unquantized matrices."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from quantserve.checkpoint import Checkpoint, TensorInfo
from quantserve.checkpoint.tensors import DTYPES, FLOATS
from quantserve.formats.module import Module
from quantserve.formats.stored import StoredWeight

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class DenseWeight(StoredWeight):
    checkpoint: Checkpoint
    weight: TensorInfo

    def load(self, rows: range, columns: range) -> Tensor:
        return self.checkpoint.read(self.weight, rows, columns)


def describe(module: Module) -> DenseWeight:
    weight = module.claim("weight", FLOATS, module.shape)
    summary = module.summary(DTYPES[weight.dtype][1], bits=8 * weight.itemsize, group_size=1, group_bits=0)
    return DenseWeight(**summary, weight=weight)
