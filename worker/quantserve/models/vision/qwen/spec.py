"""Describe Qwen's tower."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from quantserve.models.describe.layer import BlockSpec
from quantserve.models.describe.tensors import Vector
from quantserve.models.vision.layer_specs import VisionLayerSpec, VisionNormSpec
from quantserve.models.vision.qwen.positions import mrope_positions
from quantserve.models.vision.spec import VisionSpec

if TYPE_CHECKING:
    from numpy import ndarray

    from quantserve.models.interface import ImageSpan
    from quantserve.models.run.loader import Loader
    from quantserve.models.vision.spec import Tower


@dataclass(frozen=True, kw_only=True)
class MergerSpec:
    """Makes one embedding of a token's patches, side by side."""

    after_layer: int  # whose output it takes
    norm: VisionNormSpec  # as wide as one patch, or as all of a token's
    mlp: BlockSpec  # one that keeps no cache


@dataclass(frozen=True, kw_only=True)
class QwenTowerSpec(VisionSpec):
    patch_weight: Vector  # [hidden, channels, frames, patch_size, patch_size]
    patch_bias: Vector | None = None
    position_table: Vector | None = None  # a learned square of embeddings, stretched over the image
    rope_theta: float
    layers: tuple[VisionLayerSpec, ...]
    mergers: tuple[MergerSpec, ...]  # the first gives the embeddings, and each other a deep layer's features

    @property
    def deep_layers(self) -> int:
        return len(self.mergers) - 1

    def positions(self, images: Sequence[ImageSpan], count: int) -> ndarray:
        return mrope_positions(images, count)

    @property
    def most_ranks(self) -> int:
        return min(layer.attention.heads for layer in self.layers)

    def split(self, rank: int, ranks: int) -> Self:
        return replace(
            self,
            layers=tuple(layer.shard(rank, ranks) for layer in self.layers),
            mergers=tuple(replace(merger, mlp=merger.mlp.shard(rank, ranks)) for merger in self.mergers),
        )

    def build(self, loader: Loader) -> Tower:
        from quantserve.models.vision.qwen.tower import QwenTower

        return QwenTower(self, loader)
