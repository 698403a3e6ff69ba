"""Compute a Gated DeltaNet."""

from __future__ import annotations

from itertools import chain

import torch
from torch import Tensor

from quantserve.models.blocks.delta_net.spec import DeltaNetSpec
from quantserve.models.describe.caches import RECURRENT
from quantserve.models.run.block import Block, StepContext
from quantserve.models.run.loader import Loader
from quantserve.models.run.norm import RmsNorm
from quantserve.models.run.recurrent import RecurrentCache
from quantserve_kernels.activations import Activation


class DeltaNet(Block):
    def __init__(self, spec: DeltaNetSpec, loader: Loader) -> None:
        self.ops = loader.ops
        self.spec = spec
        self.project = loader.linear(*chain(*spec.qkv, spec.z))
        self.projected_widths = [spec.channels, spec.value_width]
        self.gates = loader.linear(*spec.a, *spec.b)  # apart, as their odd width would misalign every row above
        self.convolution = torch.cat([loader.vector(part) for part in spec.convolution]).flatten(1)
        self.a_log = loader.vector(spec.a_log)
        self.dt_bias = loader.vector(spec.dt_bias)
        self.norm = RmsNorm(spec.norm, loader)
        self.out = loader.linear(spec.out)

    def new_cache(self, size: int) -> RecurrentCache:
        return RecurrentCache(size, self.spec.history_shape, self.spec.state_shape, self.ops.device)

    def __call__(self, x: Tensor, cache: RecurrentCache, step: StepContext) -> Tensor:
        batch = step.batches[RECURRENT]
        qkv, z = self.project(x).split(self.projected_widths, 1)
        a, b = self.gates(x).chunk(2, 1)
        qkv = self.ops.causal_conv(qkv, self.convolution, cache.history, batch)
        mixed = self.ops.gated_delta(qkv, a, b, self.a_log, self.dt_bias, cache.states, batch)
        self.norm(mixed, out=mixed)
        return self.out(self.ops.activate(Activation.SILU, z, mixed.flatten(1)))
