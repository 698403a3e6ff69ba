"""Gemma 4's per-layer embeddings: for each token, a short vector for each layer."""

from __future__ import annotations

from dataclasses import dataclass, replace

from quantserve.models.describe.split import split_width
from quantserve.models.describe.tensors import Matrix, Norm


@dataclass(frozen=True, kw_only=True)
class LayerEmbeddingsSpec:
    """`(table[token] * sqrt(width) + norm(projection(embedding) / sqrt(hidden))) / sqrt(2)`, layers side by side."""

    table: Matrix
    projection: Matrix
    norm: Norm  # takes each layer's vector alone
    image_token: int  # is looked up for the rows of an image

    @property
    def width(self) -> int:
        """Of one layer's vector."""
        return len(self.norm.weight.rows)

    @property
    def weight_bytes(self) -> int:
        return self.table.nbytes + self.projection.nbytes

    def shard(self, rank: int, ranks: int) -> LayerEmbeddingsSpec:
        return replace(self, table=self.table.take(split_width(len(self.table.rows), ranks)[rank]))
