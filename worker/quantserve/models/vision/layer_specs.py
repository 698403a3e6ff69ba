"""The layer of a plain vision transformer, which most towers are made of."""

from __future__ import annotations

from dataclasses import dataclass, replace

from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.layer import BlockSpec
from quantserve.models.describe.split import scale, split_evenly
from quantserve.models.describe.tensors import Matrix, Vector


@dataclass(frozen=True, kw_only=True)
class VisionNormSpec:
    """A LayerNorm if it has a bias, and otherwise an RMS norm."""

    weight: Vector
    bias: Vector | None
    eps: float


@dataclass(frozen=True, kw_only=True)
class VisionAttentionSpec:
    """Every patch attends to every other of its window, and nothing is cached."""

    heads: int
    q: Matrix
    k: Matrix
    v: Matrix
    out: Matrix
    window_side: int | None = None  # in tokens, of the squares that the picture is tiled with; None for all of it

    @property
    def head_dim(self) -> int:
        return len(self.q.rows) // self.heads

    def shard(self, rank: int, ranks: int) -> VisionAttentionSpec:
        heads = split_evenly(self.heads, ranks)
        rows = [scale(share, self.head_dim) for share in heads]
        return replace(
            self,
            heads=len(heads[rank]),
            q=self.q.take(rows[rank]),
            k=self.k.take(rows[rank]),
            v=self.v.take(rows[rank]),
            out=self.out.take_inputs(rows, rank),
        )


@dataclass(frozen=True, kw_only=True)
class VisionLayerSpec:
    attention_norm: VisionNormSpec
    attention: VisionAttentionSpec
    feed_forward_norm: VisionNormSpec
    feed_forward: BlockSpec  # one that keeps no cache

    def shard(self, rank: int, ranks: int) -> VisionLayerSpec:
        attention = self.attention.shard(rank, ranks)
        return replace(self, attention=attention, feed_forward=self.feed_forward.shard(rank, ranks))


def read_layer_norm(inventory: Inventory, module: str, width: int, eps: float) -> VisionNormSpec:
    weight, bias = (inventory.vector(f"{module}.{name}", width) for name in ("weight", "bias"))
    return VisionNormSpec(weight=weight, bias=bias, eps=eps)
