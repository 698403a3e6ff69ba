"""What the stack asks of a block, and what it gives it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from quantserve.models.describe.caches import CacheKind
from quantserve.models.run.rope import PositionTable
from quantserve_kernels.ops import Batch


@dataclass(frozen=True, kw_only=True)
class StepContext:
    """What the blocks of one step share."""

    batches: Mapping[CacheKind, Batch] = field(default_factory=dict)
    at_positions: Mapping[PositionTable, Tensor] = field(default_factory=dict)  # each table's rows for the step
    live: Tensor | None = None  # as in `ModelInputs`
    ahead: Tensor | None = None  # likewise
    layer_embeddings: Tensor | None = None  # [T, layers * width]


class Block(ABC):
    def new_cache(self, size: int) -> Any:
        """For a block whose spec names a kind of cache. `size` counts pages, or state slots."""
        raise NotImplementedError

    @abstractmethod
    def __call__(self, x: Tensor, cache: Any, step: StepContext) -> Tensor:
        """This rank's term of a sum over the tensor ranks: a new tensor, [T, hidden].

        A step may be recorded and replayed, so only `Ops` and views may compute it.
        """
