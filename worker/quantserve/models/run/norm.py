"""The RMS norm and LayerNorm."""

from __future__ import annotations

from torch import Tensor

from quantserve.models.describe.tensors import LayerNorm, Norm
from quantserve.models.run.loader import Loader


class RmsNorm:
    def __init__(self, spec: Norm, loader: Loader) -> None:
        self.ops = loader.ops
        self.weight = loader.norm_weight(spec)
        self.eps = spec.eps
        self.adapt = loader.adapters.norm(spec)

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return self._adapted(self.ops.rms_norm(x, self.weight, self.eps, out))

    def of_sum(self, residual: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
        """`residual + update` and its norm. The sum overwrites `update`, so a step's input is never changed."""
        if update is None:
            return residual, self(residual)
        return update, self._adapted(self.ops.add_rms_norm(residual, update, self.weight, self.eps))

    def _adapted(self, normed: Tensor) -> Tensor:
        if self.adapt:
            self.adapt(normed, normed)
        return normed


class LayerNormOfSum:
    def __init__(self, spec: LayerNorm, loader: Loader) -> None:
        self.ops = loader.ops
        self.weight = loader.vector(spec.weight)
        self.bias = loader.vector(spec.bias)
        self.eps = spec.eps

    def __call__(self, x: Tensor, addend: Tensor) -> Tensor:
        return self.ops.layer_norm_of_sum(x, addend, self.weight, self.bias, self.eps)
