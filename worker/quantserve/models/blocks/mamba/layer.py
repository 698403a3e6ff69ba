"""Compute a Mamba-2 block."""

from __future__ import annotations

import torch
from torch import Tensor

from quantserve.models.blocks.mamba.spec import MambaSpec
from quantserve.models.describe.caches import RECURRENT
from quantserve.models.run.block import Block, StepContext
from quantserve.models.run.loader import Loader
from quantserve.models.run.recurrent import RecurrentCache
from quantserve_kernels.activations import Activation


class Mamba(Block):
    def __init__(self, spec: MambaSpec, loader: Loader) -> None:
        self.ops = loader.ops
        self.spec = spec
        self.project = loader.linear(spec.z, *spec.xbc, spec.dt)
        self.convolution = torch.cat([loader.vector(part) for part in spec.convolution]).flatten(1)
        biases = [loader.vector(part) for part in spec.convolution_bias]
        self.convolution_bias = torch.cat(biases) if biases else None
        self.dt_bias = loader.vector(spec.dt_bias)
        self.a_log = loader.vector(spec.a_log)
        self.skip = loader.vector(spec.skip)
        self.norm_weight = loader.norm_weight(spec.norm).unflatten(0, (spec.groups, -1))
        self.out = loader.linear(spec.out)

    def new_cache(self, size: int) -> RecurrentCache:
        return RecurrentCache(size, self.spec.history_shape, self.spec.state_shape, self.ops.device)

    def __call__(self, x: Tensor, cache: RecurrentCache, step: StepContext) -> Tensor:
        spec, batch = self.spec, step.batches[RECURRENT]
        z, xbc, dt = self.project(x).split([spec.width, spec.channels, spec.heads], 1)
        xbc = self.ops.causal_conv(xbc, self.convolution, cache.history, batch, self.convolution_bias)
        scanned = self.ops.selective_scan(xbc, dt, self.a_log, self.dt_bias, self.skip, cache.states, batch)
        gated = self.ops.activate(Activation.SILU, z, scanned)
        by_group = gated.unflatten(1, (spec.groups, -1))
        self.ops.rms_norm(by_group, self.norm_weight, spec.norm.eps, out=by_group)
        return self.out(gated)
