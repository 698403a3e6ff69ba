"""A vision tower: patches in, one embedding for each square of `merge_size` patches out."""

from __future__ import annotations

from dataclasses import dataclass, replace

from quantserve.models.describe.blocks import LayerSpec, MlpSpec
from quantserve.models.describe.images import ImageSpec
from quantserve.models.describe.tensors import Norm, Vector


@dataclass(frozen=True)
class VisionSpec:
    images: ImageSpec
    heads: int
    head_dim: int
    rope_theta: float
    patch_weight: Vector
    patch_bias: Vector | None
    positions: Vector | None  # a learned square of embeddings, stretched over the image
    layers: tuple[LayerSpec, ...]  # a layer's `window` is the side, in tokens, of the squares that it attends within
    merger_norm: Norm
    merger: MlpSpec
    is_split: bool = False  # otherwise each rank has all of it

    def shard(self, rank: int, ranks: int) -> VisionSpec:
        if ranks > self.heads:
            return self
        layers = tuple(layer.shard(rank, ranks) for layer in self.layers)
        return replace(self, layers=layers, merger=self.merger.shard(rank, ranks), is_split=True)
