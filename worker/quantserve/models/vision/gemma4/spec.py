"""Describe Gemma 4's tower."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from quantserve.models.describe.split import scale, split_evenly, split_width
from quantserve.models.describe.tensors import Matrix, Vector
from quantserve.models.vision.layer_specs import VisionNormSpec
from quantserve.models.vision.spec import VisionSpec
from quantserve_kernels.activations import Activation

if TYPE_CHECKING:
    from quantserve.models.run.loader import Loader
    from quantserve.models.vision.spec import Tower

Bounds = tuple[Vector, Vector]
"""The least value and the greatest."""


@dataclass(frozen=True, kw_only=True)
class ClippedSpec:
    """A linear layer whose inputs and outputs may be clamped, as E2B's and E4B's were in training."""

    matrix: Matrix
    input_bounds: Bounds | None = None
    output_bounds: Bounds | None = None

    def take(self, rows: range) -> ClippedSpec:
        return replace(self, matrix=self.matrix.take(rows))

    def take_inputs(self, shares: Sequence[range], rank: int) -> ClippedSpec:
        return replace(self, matrix=self.matrix.take_inputs(shares, rank))


@dataclass(frozen=True, kw_only=True)
class Gemma4AttentionSpec:
    """Scores are not scaled. Each head of q and k has a norm, and each of v one without a weight."""

    q: ClippedSpec
    k: ClippedSpec
    v: ClippedSpec
    out: ClippedSpec
    q_norm: VisionNormSpec
    k_norm: VisionNormSpec
    v_norm_eps: float

    @property
    def head_dim(self) -> int:
        return len(self.q_norm.weight.rows)

    @property
    def heads(self) -> int:
        return len(self.q.matrix.rows) // self.head_dim

    def shard(self, rank: int, ranks: int) -> Gemma4AttentionSpec:
        shares = [scale(share, self.head_dim) for share in split_evenly(self.heads, ranks)]
        q, k, v = (each.take(shares[rank]) for each in (self.q, self.k, self.v))
        return replace(self, q=q, k=k, v=v, out=self.out.take_inputs(shares, rank))


@dataclass(frozen=True, kw_only=True)
class Gemma4MlpSpec:
    gate: ClippedSpec
    up: ClippedSpec
    down: ClippedSpec
    activation: Activation

    def shard(self, rank: int, ranks: int) -> Gemma4MlpSpec:
        shares = split_width(len(self.up.matrix.rows), ranks, self.down.matrix.stored.group_size)
        gate, up = self.gate.take(shares[rank]), self.up.take(shares[rank])
        return replace(self, gate=gate, up=up, down=self.down.take_inputs(shares, rank))


@dataclass(frozen=True, kw_only=True)
class Gemma4LayerSpec:
    norm_before_attention: VisionNormSpec
    attention: Gemma4AttentionSpec
    norm_after_attention: VisionNormSpec
    norm_before_mlp: VisionNormSpec
    mlp: Gemma4MlpSpec
    norm_after_mlp: VisionNormSpec

    def shard(self, rank: int, ranks: int) -> Gemma4LayerSpec:
        return replace(self, attention=self.attention.shard(rank, ranks), mlp=self.mlp.shard(rank, ranks))


@dataclass(frozen=True, kw_only=True)
class Gemma4TowerSpec(VisionSpec):
    patch_projection: Matrix  # its inputs go pixel by pixel
    position_table: Vector  # [2, places, hidden]: for a patch's column, and for its row
    rope_theta: float
    layers: tuple[Gemma4LayerSpec, ...]
    standardization: tuple[Vector, Vector] | None  # a token becomes (token - the first) * the second
    token_norm_eps: float  # of a norm without a weight
    projection: Matrix

    @property
    def most_ranks(self) -> int:
        return min(layer.attention.heads for layer in self.layers)

    def split(self, rank: int, ranks: int) -> Self:
        return replace(self, layers=tuple(layer.shard(rank, ranks) for layer in self.layers))

    def build(self, loader: Loader) -> Tower:
        from quantserve.models.vision.gemma4.tower import Gemma4Tower

        return Gemma4Tower(self, loader)
