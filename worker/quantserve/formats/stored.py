"""A matrix as a checkpoint stores it: what the plan and the loader know of any format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from quantserve_kernels.weight import Weight


def check_slice(span: range, size: int) -> None:
    """The readers go by a range's ends alone, so they would ignore a step."""
    if span.step != 1 or not 0 <= span.start <= span.stop <= size:
        raise IndexError(f"{span} is not a slice of {size} elements")


@dataclass(frozen=True, kw_only=True)
class StoredWeight(ABC):
    """Made from headers alone, without torch. It can be pickled."""

    module: str
    shape: tuple[int, int]  # outputs, inputs
    format: str  # as `inspect` shows it
    tensors: frozenset[str]  # every stored tensor that it accounts for, the bias aside
    bits_per_weight: float  # as stored, scales included
    resident_bits: float  # as a kernel will hold it
    group_size: int = 1  # cutting the inputs at a multiple of this cuts no group
    hadamard_size: int | None = None  # the input must first go through `Ops.hadamard`
    has_low_rank: bool = False

    @abstractmethod
    def load(self, rows: range, columns: range) -> Weight:
        """Any rectangle of the matrix, reading little more than that."""

    def check_rectangle(self, rows: range, columns: range) -> None:
        check_slice(rows, self.shape[0])
        check_slice(columns, self.shape[1])

    def load_low_rank(self, rows: range, columns: range) -> tuple[Tensor, Tensor]:
        """A [rank, columns] and B [rows, rank], scaled so that the layer adds `B @ A @ x`."""
        raise TypeError(f"{self.module} has no low-rank part")
