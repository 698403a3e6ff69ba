"""A layer is a sequence of sublayers, each of which adds one block's output to the residual."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from quantserve.models.describe.caches import CacheKind
from quantserve.models.describe.rope import RopeSpec
from quantserve.models.describe.tensors import LayerNorm, Matrix, Norm, Vector, bytes_of, views

if TYPE_CHECKING:
    from quantserve.models.run.block import Block
    from quantserve.models.run.loader import Loader


class BlockSpec(ABC):
    """All that the plan and the stack know of a block. Each kind is a frozen dataclass of views and settings."""

    @property
    @abstractmethod
    def most_ranks(self) -> int:
        """How many tensor ranks can share it."""

    @property
    def shared_units(self) -> str:
        """What `most_ranks` counts, for a message."""
        return "heads"

    @abstractmethod
    def shard(self, rank: int, ranks: int) -> BlockSpec:
        """A smaller block of the same kind. The outputs of all ranks' shards add up to this block's."""

    @property
    def cache_kind(self) -> CacheKind | None:
        return None

    @property
    def cache_elements(self) -> int:
        """The values that it keeps for one token, or in one recurrent state."""
        return 0

    @property
    def borrows_cache(self) -> bool:
        """Whether it keeps nothing, and reads the cache of the last block before it that keeps its kind."""
        return False

    def can_read_cache_of(self, lender: BlockSpec) -> bool:
        return False

    @property
    def rope_table(self) -> RopeSpec | None:
        """The RoPE that it needs a table of. Blocks with equal ones share it."""
        return None

    @property
    def looks_ahead(self) -> bool:
        """Whether an image's tokens see the rest of that image, which must then be in the same step."""
        return False

    @property
    def sees_whole_prompts(self) -> bool:
        """Whether every token sees all the others. No later step reads its cache, so such blocks share one."""
        return False

    @property
    @abstractmethod
    def workspace_elements(self) -> int:
        """The activations that it holds at once for one token."""

    @property
    @abstractmethod
    def sizes(self) -> Mapping[str, int]:
        """What `inspect` shows of a rank's share, by column heading."""

    @property
    def adaptable(self) -> list[Matrix]:
        """The matrices that a LoRA may change: those that it builds into linear layers over all of a step's rows."""
        return [view for view in views(self) if isinstance(view, Matrix)]

    @property
    def idle_parameters(self) -> int:
        """Those that any one token does not pass through."""
        return 0

    @abstractmethod
    def build(self, loader: Loader) -> Block:
        """Load its weights. Only this method may import torch."""


@dataclass(frozen=True, kw_only=True)
class BranchSpec:
    """A second block in a sublayer, whose update becomes `norm_of_sum(update + norm_after(block(residual)))`."""

    block: BlockSpec  # one that keeps no cache
    norm_after: Norm
    norm_of_sum: Norm


@dataclass(frozen=True, kw_only=True)
class SublayerSpec:
    """`residual += residual_scale * norm_after(block(norm_before(residual)))`."""

    norm_before: Norm | None
    block: BlockSpec
    norm_after: Norm | None = None
    branch: BranchSpec | None = None
    residual_scale: float = 1.0
    residual_norm: LayerNorm | None = None  # then replaces the residual with its norm, as in BERT

    def shard(self, rank: int, ranks: int) -> SublayerSpec:
        branch = self.branch and replace(self.branch, block=self.branch.block.shard(rank, ranks))
        return replace(self, block=self.block.shard(rank, ranks), branch=branch)


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    index: int
    sublayers: tuple[SublayerSpec, ...]
    output_scale: Vector | None = None  # one number, which multiplies the residual after the last sublayer

    @property
    def blocks(self) -> list[BlockSpec]:
        blocks = []
        for sublayer in self.sublayers:
            blocks.append(sublayer.block)
            if sublayer.branch:
                blocks.append(sublayer.branch.block)
        return blocks

    def shard(self, rank: int, ranks: int) -> LayerSpec:
        return replace(self, sublayers=tuple(sublayer.shard(rank, ranks) for sublayer in self.sublayers))

    @cached_property
    def weight_bytes(self) -> int:
        return bytes_of(self.sublayers)
