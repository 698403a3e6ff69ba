"""Describe SigLIP and Gemma 3's projector."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from quantserve.models.describe.tensors import Norm, Vector
from quantserve.models.vision.images import Grid, Sizing
from quantserve.models.vision.layer_specs import VisionLayerSpec, VisionNormSpec
from quantserve.models.vision.spec import VisionSpec

if TYPE_CHECKING:
    from quantserve.models.run.loader import Loader
    from quantserve.models.vision.spec import Tower


@dataclass(frozen=True, kw_only=True)
class SquareSpec(Sizing):
    """Every picture is stretched to the same square."""

    side: int  # in tokens

    def grid(self, height: int, width: int, token_side: int) -> Grid:
        return self.side, self.side

    def most_tokens(self, token_side: int) -> int:
        return self.side**2

    def largest_grid(self, context: int, token_side: int) -> Grid:
        return self.side, self.side


@dataclass(frozen=True, kw_only=True)
class SiglipSpec(VisionSpec):
    patch_weight: Vector  # [hidden, channels, patch_size, patch_size]
    patch_bias: Vector
    position_table: Vector  # [patches, hidden], row by row
    layers: tuple[VisionLayerSpec, ...]
    norm: VisionNormSpec
    token_norm: Norm  # of the average of a token's patches
    projection: Vector  # [hidden, the text's hidden size]

    @property
    def most_ranks(self) -> int:
        return min(layer.attention.heads for layer in self.layers)

    def split(self, rank: int, ranks: int) -> Self:
        return replace(self, layers=tuple(layer.shard(rank, ranks) for layer in self.layers))

    def build(self, loader: Loader) -> Tower:
        from quantserve.models.vision.siglip.tower import Siglip

        return Siglip(self, loader)
