"""Describe attention, and read it from a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from quantserve.models.describe.caches import CacheKind
from quantserve.models.describe.layer import BlockSpec
from quantserve.models.describe.rope import RopeSpec
from quantserve.models.describe.split import scale, split_heads
from quantserve.models.describe.tensors import Matrix, Norm, Vector

if TYPE_CHECKING:
    from quantserve.models.run.block import Block
    from quantserve.models.run.loader import Loader


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(BlockSpec):
    module: str  # where a checkpoint keeps the scales of an fp8 cache
    heads: int
    kv_heads: int
    head_dim: int
    q: Matrix
    k: Matrix
    v: Matrix
    out: Matrix
    scale: float  # multiplies the scores
    rope: RopeSpec | None
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    norms_span_heads: bool = False  # q_norm and k_norm each take all heads as one vector, not a head at a time
    v_norm_eps: float | None = None  # each head of v passes a norm that has no weight
    sinks: Vector | None = None  # for each head, a logit in its softmax that has no value
    sees_whole_images: bool = False  # an image's tokens attend to its later ones too
    two_way: bool = False  # every token attends to its whole prompt
    kv_copies: int = 1  # how many ranks hold these KV heads; `shard` sets it
    window: int | None = None  # how many tokens a token sees, its own included
    gated: bool = False  # each head's rows of q are followed by as many that gate its output

    def __post_init__(self) -> None:
        kv_rows = self.kv_heads * self.head_dim
        if (
            len(self.q.rows) != self.heads * self._q_rows_per_head
            or len(self.k.rows) != kv_rows
            or len(self.v.rows) != kv_rows
        ):
            raise ValueError(f"The projections of {self.module} do not fit its heads.")
        if not self._norms_fit:
            raise ValueError(f"The q and k norms of {self.module} do not fit its heads.")
        if self.rope and 2 * len(self.rope.frequencies) > self.head_dim:
            raise ValueError(f"The RoPE of {self.module} is wider than its heads.")
        if self.window is not None and self.window < 1:
            raise ValueError(f"The window of {self.module} holds no token.")
        if self.two_way and self.window is not None:
            raise ValueError(f"{self.module} attends both ways, so it takes no window.")

    @property
    def _norms_fit(self) -> bool:
        widths = [len(norm.weight.rows) for norm in (self.q_norm, self.k_norm) if norm]
        if self.norms_span_heads:
            return widths == [self.heads * self.head_dim, self.kv_heads * self.head_dim]
        return all(width == self.head_dim for width in widths)

    @property
    def _q_rows_per_head(self) -> int:
        return 2 * self.head_dim if self.gated else self.head_dim

    @property
    def most_ranks(self) -> int:
        return self.heads

    def shard(self, rank: int, ranks: int) -> AttentionSpec:
        shares = split_heads(self.heads, self.kv_heads, ranks)
        heads, kv_heads = shares[rank]
        return replace(
            self,
            heads=len(heads),
            kv_heads=len(kv_heads),
            q=self.q.take(scale(heads, self._q_rows_per_head)),
            k=self.k.take(scale(kv_heads, self.head_dim)),
            v=self.v.take(scale(kv_heads, self.head_dim)),
            out=self.out.take_inputs([scale(share, self.head_dim) for share, _ in shares], rank),
            q_norm=self._norm_of(self.q_norm, heads),
            k_norm=self._norm_of(self.k_norm, kv_heads),
            sinks=self.sinks and self.sinks.take(heads),
            kv_copies=[share for _, share in shares].count(kv_heads),
        )

    def _norm_of(self, norm: Norm | None, heads: range) -> Norm | None:
        if norm is None or not self.norms_span_heads:
            return norm
        return replace(norm, weight=norm.weight.take(scale(heads, self.head_dim)))

    @property
    def cache_kind(self) -> CacheKind:
        return CacheKind(window=self.window)

    @property
    def cache_elements(self) -> int:
        return 2 * self.kv_heads * self.head_dim

    @property
    def rope_table(self) -> RopeSpec | None:
        return self.rope

    @property
    def looks_ahead(self) -> bool:
        return self.sees_whole_images

    @property
    def sees_whole_prompts(self) -> bool:
        return self.two_way

    @property
    def workspace_elements(self) -> int:
        # The output, and its gated copy if there is one, take as much as q.
        return 2 * len(self.q.rows) + len(self.k.rows) + len(self.v.rows)

    @property
    def sizes(self) -> Mapping[str, int]:
        return {"Heads": self.heads, "KV heads": self.kv_heads}

    def build(self, loader: Loader) -> Block:
        from quantserve.models.blocks.attention.layer import Attention

        return Attention(self, loader)
