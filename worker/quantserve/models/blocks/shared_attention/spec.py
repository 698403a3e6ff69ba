"""Describe attention that has only queries of its own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from quantserve.models.blocks.attention.spec import AttentionSpec
from quantserve.models.describe.caches import CacheKind
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.layer import BlockSpec
from quantserve.models.describe.rope import RopeSpec
from quantserve.models.describe.split import scale, split_heads
from quantserve.models.describe.tensors import Matrix, Norm

if TYPE_CHECKING:
    from quantserve.models.run.block import Block
    from quantserve.models.run.loader import Loader


@dataclass(frozen=True, kw_only=True)
class SharedAttentionSpec(BlockSpec):
    """Its fields mean what an `AttentionSpec`'s do."""

    heads: int
    kv_heads: int
    q: Matrix
    q_norm: Norm
    out: Matrix
    scale: float
    rope: RopeSpec
    window: int | None
    sees_whole_images: bool

    def __post_init__(self) -> None:
        if len(self.q.rows) != self.heads * self.head_dim or self.heads % self.kv_heads:
            raise ValueError(f"{self.q.stored.module} does not fit its heads.")
        if 2 * len(self.rope.frequencies) != self.head_dim or self.rope.query_scale:
            raise ValueError(f"The RoPE of {self.q.stored.module} must turn whole heads, and do nothing else.")

    @property
    def head_dim(self) -> int:
        return len(self.q_norm.weight.rows)

    @property
    def most_ranks(self) -> int:
        return self.heads

    def shard(self, rank: int, ranks: int) -> SharedAttentionSpec:
        shares = split_heads(self.heads, self.kv_heads, ranks)
        heads, kv_heads = shares[rank]
        rows = [scale(share, self.head_dim) for share, _ in shares]
        q, out = self.q.take(rows[rank]), self.out.take_inputs(rows, rank)
        return replace(self, heads=len(heads), kv_heads=len(kv_heads), q=q, out=out)

    @property
    def cache_kind(self) -> CacheKind:
        return CacheKind(window=self.window)

    @property
    def borrows_cache(self) -> bool:
        return True

    def can_read_cache_of(self, lender: BlockSpec) -> bool:
        return isinstance(lender, AttentionSpec) and (lender.kv_heads, lender.head_dim) == (
            self.kv_heads,
            self.head_dim,
        )

    @property
    def looks_ahead(self) -> bool:
        return self.sees_whole_images

    @property
    def rope_table(self) -> RopeSpec:
        return self.rope

    @property
    def workspace_elements(self) -> int:
        return 2 * len(self.q.rows)

    @property
    def sizes(self) -> Mapping[str, int]:
        return {"Heads": self.heads}

    def build(self, loader: Loader) -> Block:
        from quantserve.models.blocks.shared_attention.layer import SharedAttention

        return SharedAttention(self, loader)


def read_shared_attention(decoder: Decoder, module: str, lender: AttentionSpec) -> SharedAttentionSpec:
    """It attends as the `lender` of its cache does. Checkpoints may hold keys and values for it, which are not used."""
    inventory, hidden = decoder.inventory, decoder.hidden_size
    for unused in ("k_proj", "v_proj", "k_norm", "v_norm"):
        inventory.skip(f"{module}.{unused}")
    inventory.use_kv_scales(module)
    width, bias = lender.heads * lender.head_dim, decoder.config.flag("attention_bias")
    assert lender.rope
    return SharedAttentionSpec(
        heads=lender.heads,
        kv_heads=lender.kv_heads,
        q=inventory.matrix(f"{module}.q_proj", width, hidden, bias=bias),
        q_norm=decoder.norm(f"{module}.q_norm", lender.head_dim),
        out=inventory.matrix(f"{module}.o_proj", hidden, width, bias=bias),
        scale=lender.scale,
        rope=lender.rope,
        window=lender.window,
        sees_whole_images=lender.sees_whole_images,
    )
