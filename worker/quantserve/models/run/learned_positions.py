"""Add an encoder's positions and token types to its embeddings."""

from __future__ import annotations

import torch
from torch import Tensor

from quantserve.models.describe.learned_positions import LearnedPositionsSpec
from quantserve.models.interface import ModelInputs
from quantserve.models.run.loader import Loader
from quantserve.models.run.norm import LayerNormOfSum


class LearnedPositions:
    def __init__(self, spec: LearnedPositionsSpec, loader: Loader) -> None:
        self.ops = loader.ops
        self.padding_id = spec.padding_id
        self.positions = loader.dense(spec.positions).to(self.ops.dtype)
        self.token_types = loader.dense(spec.token_types).to(self.ops.dtype)
        self.norm = LayerNormOfSum(spec.norm, loader)

    def __call__(self, inputs: ModelInputs, embedded: Tensor) -> Tensor:
        types = torch.zeros_like(inputs.token_ids) if inputs.token_types is None else inputs.token_types
        self.ops.add(embedded, self.ops.embed(types, self.token_types, 0))
        return self.norm(embedded, self.ops.embed(self._positions(inputs), self.positions, 0))

    def _positions(self, inputs: ModelInputs) -> Tensor:
        if self.padding_id is None:
            return inputs.positions
        counts = (inputs.token_ids != self.padding_id).int()
        so_far = counts.cumsum(0)
        first_rows = torch.arange(len(counts), device=counts.device) - inputs.positions
        in_prompt = so_far - (so_far - counts)[first_rows]
        return (in_prompt * counts + self.padding_id).int()
