"""Compute the gate on a per-layer embedding."""

from __future__ import annotations

from torch import Tensor

from quantserve.models.blocks.embedding_gate.spec import EmbeddingGateSpec
from quantserve.models.run.block import Block, StepContext
from quantserve.models.run.loader import Loader


class EmbeddingGate(Block):
    def __init__(self, spec: EmbeddingGateSpec, loader: Loader) -> None:
        self.ops = loader.ops
        self.spec = spec
        self.gate = loader.linear(spec.gate)
        self.down = loader.linear(spec.down)

    def __call__(self, x: Tensor, cache: None, step: StepContext) -> Tensor:
        assert step.layer_embeddings is not None
        embedding = step.layer_embeddings[:, self.spec.columns]
        return self.down(self.ops.activate(self.spec.activation, self.gate(x), embedding))
