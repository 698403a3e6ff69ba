"""The operands of a grouped matmul, in which each of T tokens goes through k of many matrices.

A token's j-th choice is pair `token * k + j`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

W = TypeVar("W", covariant=True)
P = TypeVar("P")


class Choices(NamedTuple):
    """What a router decided. Both are contiguous."""

    experts: Tensor  # int32 [T, k], best first; -1 in a row that pads a step
    weights: Tensor  # float32 [T, k]


class Grouping(NamedTuple):
    """The pairs, sorted by the matrix that they chose."""

    pairs: Tensor  # int32 [T * k]; entries past `starts[-1]` mean nothing
    starts: Tensor  # int32 [matrices + 1]: where each matrix's pairs begin
    top_k: int


@dataclass(frozen=True, kw_only=True)
class Member(Generic[W]):
    """Consecutive outputs of one of a group's matrices. Members may differ in format, within a matrix too."""

    index: int  # of the matrix
    first_output: int
    weight: W
    bias: Tensor | None = None  # float32, on the backend's device

    def holding(self, weight: P) -> Member[P]:
        """The same member, with its weight as a backend packed it."""
        return Member(index=self.index, first_output=self.first_output, weight=weight, bias=self.bias)
