"""A vision tower: patches in, one embedding for each square of `merge_size` patches out."""

from __future__ import annotations

from dataclasses import dataclass, replace

from quantserve.models.describe.layer import BlockSpec
from quantserve.models.describe.split import scale, split_evenly
from quantserve.models.describe.tensors import Matrix, Vector
from quantserve.models.vision.images import ImageSpec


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


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    images: ImageSpec
    patch_weight: Vector  # [hidden, channels, frames, patch_size, patch_size]
    patch_bias: Vector | None = None
    positions: Vector | None = None  # a learned square of embeddings, stretched over the image
    rope_theta: float
    layers: tuple[VisionLayerSpec, ...]
    merger_norm: VisionNormSpec
    merger: BlockSpec  # one that keeps no cache; it takes a token's patches side by side
    is_split: bool = False  # otherwise each rank has all of it

    @property
    def deep_layers(self) -> int:
        """After so many of the first layers, further features are added to an image's rows."""
        return 0

    def shard(self, rank: int, ranks: int) -> VisionSpec:
        if self.is_split:
            raise ValueError("This vision tower is sharded already.")
        if ranks > min(layer.attention.heads for layer in self.layers):
            return self
        layers = tuple(layer.shard(rank, ranks) for layer in self.layers)
        return replace(self, layers=layers, merger=self.merger.shard(rank, ranks), is_split=True)
