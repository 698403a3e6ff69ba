"""Compute attention on another layer's cache."""

from __future__ import annotations

from torch import Tensor

from quantserve.models.blocks.shared_attention.spec import SharedAttentionSpec
from quantserve.models.run.block import Block, StepContext
from quantserve.models.run.loader import Loader
from quantserve.models.run.norm import RmsNorm
from quantserve_kernels.ops import KVCache


class SharedAttention(Block):
    def __init__(self, spec: SharedAttentionSpec, loader: Loader) -> None:
        self.ops = loader.ops
        self.spec = spec
        self.project = loader.linear(spec.q)
        self.norm = RmsNorm(spec.q_norm, loader)
        self.rope = loader.rope(spec.rope)
        self.out = loader.linear(spec.out)

    def __call__(self, x: Tensor, cache: KVCache, step: StepContext) -> Tensor:
        spec = self.spec
        q = self.project(x).unflatten(1, (spec.heads, -1))
        self.norm(q, out=q)
        self.ops.rotate(q, step.at_positions[self.rope], q)
        ahead = step.ahead if spec.sees_whole_images else None
        batch = step.batches[spec.cache_kind]
        return self.out(self.ops.attention(q, cache, batch, spec.scale, spec.window, ahead=ahead))
