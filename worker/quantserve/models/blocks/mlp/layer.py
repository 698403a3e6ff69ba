"""Compute an MLP."""

from __future__ import annotations

from torch import Tensor

from quantserve.models.blocks.mlp.spec import MlpSpec
from quantserve.models.run.block import Block, StepContext
from quantserve.models.run.loader import Loader


class Mlp(Block):
    def __init__(self, spec: MlpSpec, loader: Loader) -> None:
        self.ops = loader.ops
        self.spec = spec
        self.project = loader.linear(spec.gate, spec.up) if spec.gate else loader.linear(spec.up)
        self.down = loader.linear(spec.down)

    def __call__(self, x: Tensor, cache: None, step: StepContext) -> Tensor:
        if self.spec.gate is None:
            return self.down(self.ops.activate(self.spec.activation, self.project(x)))
        return self.down(self.project.gated(x, self.spec.activation))
