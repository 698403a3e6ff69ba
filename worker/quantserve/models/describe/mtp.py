"""A multi-token-prediction head: one more layer, which shares the model's embedding and output head."""

from __future__ import annotations

from dataclasses import dataclass, replace

from quantserve.models.describe.layer import LayerSpec
from quantserve.models.describe.tensors import Matrix, Norm


@dataclass(frozen=True, kw_only=True)
class MtpSpec:
    embedding_norm: Norm
    hidden_norm: Norm
    join: Matrix  # takes the outputs of those two norms, side by side
    layer: LayerSpec
    norm: Norm

    def shard(self, rank: int, ranks: int) -> MtpSpec:
        return replace(self, layer=self.layer.shard(rank, ranks))
