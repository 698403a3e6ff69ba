"""Compute attention."""

from __future__ import annotations

import torch
from torch import Tensor

from quantserve.models.blocks.attention.norms import build_norms
from quantserve.models.blocks.attention.spec import AttentionSpec
from quantserve.models.describe.caches import BLOCK_SIZE
from quantserve.models.describe.tensors import Matrix
from quantserve.models.run.block import Block, StepContext
from quantserve.models.run.loader import Loader
from quantserve_kernels.activations import Activation
from quantserve_kernels.ops import KVCache


class Attention(Block):
    def __init__(self, spec: AttentionSpec, loader: Loader) -> None:
        self.ops = loader.ops
        self.spec = spec
        queries, gates = _queries_and_gates(spec)
        self.project = loader.linear(*queries, spec.k, spec.v, *gates)
        self.projected_heads = [spec.heads, spec.kv_heads, spec.kv_heads, len(gates)]
        self.out = loader.linear(spec.out)
        self.normalize = build_norms(spec, loader)
        self.v_weight = torch.ones(spec.head_dim, device=self.ops.device) if spec.v_norm_eps else None
        self.sinks = loader.vector(spec.sinks) if spec.sinks else None
        self.rope = loader.rope(spec.rope) if spec.rope else None
        self.cache_kind = spec.cache_kind
        self.cache_scales = loader.cache_scales(spec.module)
        if not (spec.window or spec.sinks or self.cache_scales):
            self.ops.expect_attention(spec.heads, spec.kv_heads, spec.head_dim, BLOCK_SIZE)

    def new_cache(self, size: int) -> KVCache:
        return self.ops.new_cache(size, BLOCK_SIZE, self.spec.kv_heads, self.spec.head_dim, self.cache_scales)

    def __call__(self, x: Tensor, cache: KVCache, step: StepContext) -> Tensor:
        spec, batch = self.spec, step.batches[self.cache_kind]
        q, k, v, gate = self.project(x).unflatten(1, (-1, spec.head_dim)).split(self.projected_heads, 1)
        self.normalize(q, k)
        if spec.v_norm_eps and self.v_weight is not None:
            self.ops.rms_norm(v, self.v_weight, spec.v_norm_eps, out=v)
        if self.rope and self.rope.query_scale:
            self.ops.scale_rows(q.flatten(1), step.at_positions[self.rope.query_scale])
        angles = step.at_positions[self.rope] if self.rope else None
        self.ops.rope_and_cache(q, k, v, angles, cache, batch)
        ahead = step.ahead if spec.sees_whole_images or spec.two_way else None
        mixed = self.ops.attention(q, cache, batch, spec.scale, spec.window, sinks=self.sinks, ahead=ahead)
        if spec.gated:
            mixed = self.ops.activate(Activation.SIGMOID, gate.flatten(1), mixed)
        return self.out(mixed)


def _queries_and_gates(spec: AttentionSpec) -> tuple[list[Matrix], list[Matrix]]:
    """A gated q alternates between a head's query and its gate. The kernels want each kind in one run."""
    if not spec.gated:
        return [spec.q], []
    runs = [spec.q.take(range(row, row + spec.head_dim)) for row in range(0, len(spec.q.rows), spec.head_dim)]
    return runs[::2], runs[1::2]
