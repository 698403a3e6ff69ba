"""Compute the per-layer embeddings."""

from __future__ import annotations

import math

from torch import Tensor

from quantserve.models.describe.layer_embeddings import LayerEmbeddingsSpec
from quantserve.models.interface import ModelInputs
from quantserve.models.run.loader import Loader
from quantserve.models.run.norm import RmsNorm


class LayerEmbeddings:
    def __init__(self, spec: LayerEmbeddingsSpec, loader: Loader) -> None:
        self.ops = loader.ops
        self.spec = spec
        self.table = loader.embedding(spec.table)
        self.projection = loader.linear(spec.projection)
        self.norm = RmsNorm(spec.norm, loader)

    def __call__(self, inputs: ModelInputs, embedded: Tensor) -> Tensor:
        """[T, layers * width]. `embedded` is the first layer's input, images included."""
        token_ids = inputs.token_ids
        if inputs.image_rows is not None:
            token_ids = token_ids.index_fill(0, inputs.image_rows, self.spec.image_token)
        total = self.table(token_ids)
        self.ops.scale(total, math.sqrt(self.spec.width))

        projected = self.projection(embedded)
        self.ops.scale(projected, embedded.shape[1] ** -0.5)
        by_layer = projected.unflatten(1, (-1, self.spec.width))
        self.norm(by_layer, out=by_layer)

        self.ops.add(total, projected)
        self.ops.scale(total, math.sqrt(0.5))
        return total
