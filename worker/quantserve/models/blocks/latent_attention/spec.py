"""Describe latent attention, and share it among ranks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from quantserve.models.describe.caches import FULL, CacheKind
from quantserve.models.describe.layer import BlockSpec
from quantserve.models.describe.rope import RopeSpec
from quantserve.models.describe.split import scale, split_evenly
from quantserve.models.describe.tensors import Matrix, Norm

if TYPE_CHECKING:
    from quantserve.models.run.block import Block
    from quantserve.models.run.loader import Loader


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(BlockSpec):
    """Ranks divide the heads. Each has the whole of the two projections down, and caches the whole latent."""

    module: str  # where a checkpoint keeps the scale of an fp8 cache
    heads: int
    plain_dim: int  # of a head's query and key, before the rotated dimensions
    q_down: Matrix | None  # without it and its norm, `q` takes the block's input
    q_norm: Norm | None
    q: Matrix
    kv_down: Matrix  # gives the latent, and then one rotated key for all heads
    kv_norm: Norm
    kv_up: Matrix  # gives each head's plain key, and then its value
    out: Matrix
    scale: float  # multiplies the scores
    rope: RopeSpec
    adjacent_pairs: bool  # whether RoPE turns neighbours, and not the two halves

    def __post_init__(self) -> None:
        if (
            len(self.q.rows) != self.heads * (self.plain_dim + self.rope_dim)
            or len(self.kv_up.rows) != self.heads * (self.plain_dim + self.value_dim)
            or len(self.kv_down.rows) != self.cache_elements
            or (self.q_down is None) != (self.q_norm is None)
        ):
            raise ValueError(f"The projections of {self.module} do not fit its heads.")

    @property
    def adaptable(self) -> list[Matrix]:
        """`kv_up` is folded into the queries and the output."""
        return [matrix for matrix in (self.q_down, self.q, self.kv_down, self.out) if matrix]

    @property
    def latent_dim(self) -> int:
        return len(self.kv_up.columns)

    @property
    def rope_dim(self) -> int:
        return 2 * len(self.rope.frequencies)

    @property
    def value_dim(self) -> int:
        return len(self.out.columns) // self.heads

    @property
    def most_ranks(self) -> int:
        return self.heads

    def shard(self, rank: int, ranks: int) -> LatentAttentionSpec:
        shares = split_evenly(self.heads, ranks)
        return replace(
            self,
            heads=len(shares[rank]),
            q=self.q.take(scale(shares[rank], self.plain_dim + self.rope_dim)),
            kv_up=self.kv_up.take(scale(shares[rank], self.plain_dim + self.value_dim)),
            out=self.out.take_inputs([scale(share, self.value_dim) for share in shares], rank),
        )

    @property
    def cache_kind(self) -> CacheKind:
        return FULL

    @property
    def cache_elements(self) -> int:
        return self.latent_dim + self.rope_dim

    @property
    def rope_table(self) -> RopeSpec:
        return self.rope

    @property
    def workspace_elements(self) -> int:
        # Each head's query and output, both as wide as the latent and as the head.
        by_head = self.cache_elements + self.latent_dim + self.value_dim
        return len(self.q.columns) + self.cache_elements + len(self.q.rows) + self.heads * by_head

    @property
    def sizes(self) -> Mapping[str, int]:
        return {"Heads": self.heads, "Latent": self.cache_elements}

    def build(self, loader: Loader) -> Block:
        from quantserve.models.blocks.latent_attention.layer import LatentAttention

        return LatentAttention(self, loader)
