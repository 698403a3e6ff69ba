"""What a converter did to a tensor's order and values, and undoing it while the tensor is read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Order:
    """From `start` on, an axis is a series of grids [outer, inner] of items, and each grid is stored transposed."""

    outer: int
    inner: int
    item: int = 1  # the indices of one item, which stay together
    start: int = 0

    @classmethod
    def of_pairs(cls, head_dim: int) -> Order:
        """RoPE's pairs are stored adjacent, and not in the two halves of each head."""
        return cls(outer=2, inner=head_dim // 2)

    def fits(self, size: int) -> bool:
        grid = self.outer * self.inner * self.item
        return grid > 0 and size > self.start and (size - self.start) % grid == 0

    def stored(self, span: range) -> Tensor:
        """Where each of these indices is stored."""
        import torch

        indices = torch.arange(span.start, span.stop, device="cpu")
        place = (indices - self.start) // self.item % (self.outer * self.inner)
        stored_place = place % self.inner * self.outer + place // self.inner
        return indices.where(indices < self.start, indices + (stored_place - place) * self.item)

    def read(self, span: range, read_run: Callable[[range], Tensor], dim: int) -> Tensor:
        """These indices of dimension `dim`, gathered from the stored runs that hold them and no others."""
        import torch

        if not span:
            return read_run(span)
        ascending, order = self.stored(span).sort()
        cuts = (ascending.diff() > 1).nonzero().flatten() + 1
        runs = [range(int(run[0]), int(run[-1]) + 1) for run in ascending.tensor_split(cuts)]
        return torch.cat([read_run(run) for run in runs], dim).index_select(dim, order.argsort())


class Values(Enum):
    """What is stored in place of a tensor's values, w."""

    PLUS_ONE = "1 + w"
    NEGATED_EXP = "-exp(w)"

    def undo(self, stored: Tensor) -> Tensor:
        return stored.float() - 1 if self is Values.PLUS_ONE else stored.float().neg().log()
