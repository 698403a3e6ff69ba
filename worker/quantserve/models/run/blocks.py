"""The blocks of a decoder layer. Each returns its rank's term of a sum over the stage."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from quantserve.models.describe.blocks import AttentionSpec, DeltaNetSpec, MlpSpec
from quantserve.models.describe.caches import BLOCK_SIZE, RECURRENT, CacheKind
from quantserve.models.describe.tensors import Norm
from quantserve.models.run.loader import Loader
from quantserve_kernels.activations import Activation
from quantserve_kernels.ops import Batch, KVCache


class RmsNorm:
    def __init__(self, spec: Norm, loader: Loader) -> None:
        self.ops = loader.ops
        self.weight = loader.norm_weight(spec)
        self.eps = spec.eps

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.eps, out)

    def of_sum(self, stream: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
        """`stream + update` and its norm. The sum overwrites `update`, so a step's input is never changed."""
        if update is None:
            return stream, self(stream)
        return update, self.ops.add_rms_norm(stream, update, self.weight, self.eps)


class Attention:
    def __init__(self, spec: AttentionSpec, loader: Loader) -> None:
        self.ops, self.spec = loader.ops, spec
        queries, gates = [spec.q], []
        if spec.gated:
            runs = [spec.q.take(range(row, row + spec.head_dim)) for row in range(0, len(spec.q.rows), spec.head_dim)]
            queries, gates = runs[::2], runs[1::2]
        self.project = loader.linear(*queries, spec.k, spec.v, *gates)
        self.out = loader.linear(spec.out)
        self.q_norm = RmsNorm(spec.q_norm, loader) if spec.q_norm else None
        self.k_norm = RmsNorm(spec.k_norm, loader) if spec.k_norm else None
        self.cache_kind = CacheKind(spec.window)
        self.cache_scales = loader.cache_scales(spec.module)

    def new_cache(self, blocks: int) -> KVCache:
        return self.ops.new_cache(blocks, BLOCK_SIZE, self.spec.kv_heads, self.spec.head_dim, self.cache_scales)

    def __call__(self, x: Tensor, angles: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        spec = self.spec
        heads = self.project(x).unflatten(1, (-1, spec.head_dim))
        q, k, v, gate = heads.split([spec.heads, spec.kv_heads, spec.kv_heads, spec.heads * spec.gated], 1)
        if self.q_norm and self.k_norm:
            self.q_norm(q, out=q)
            self.k_norm(k, out=k)
        self.ops.rope_and_cache(q, k, v, angles, cache, batch)
        mixed = self.ops.attention(q, cache, batch, spec.head_dim**-0.5, spec.window)
        return self.out(self.ops.activate(Activation.SIGMOID, gate.flatten(1), mixed) if spec.gated else mixed)


@dataclass(frozen=True)
class RecurrentCache:
    history: Tensor  # the convolution's earlier inputs
    states: Tensor


class DeltaNet:
    cache_kind = RECURRENT

    def __init__(self, spec: DeltaNetSpec, loader: Loader) -> None:
        self.ops, self.spec = loader.ops, spec
        self.project = loader.linear(*spec.qkv, spec.z)
        self.gates = loader.linear(spec.a, spec.b)  # apart, as their odd width would misalign every row above
        self.convolution = torch.cat([loader.vector(part) for part in spec.convolution]).flatten(1)
        self.a_log, self.dt_bias = loader.vector(spec.a_log), loader.vector(spec.dt_bias)
        self.norm = RmsNorm(spec.norm, loader)
        self.out = loader.linear(spec.out)

    def new_cache(self, state_slots: int) -> RecurrentCache:
        shapes = self.spec.history_shape, self.spec.state_shape
        return RecurrentCache(*(torch.zeros(state_slots, *shape, device=self.ops.device) for shape in shapes))

    def __call__(self, x: Tensor, angles: Tensor, cache: RecurrentCache, batch: Batch) -> Tensor:
        qkv, z = self.project(x).split([len(self.convolution), len(self.spec.z.rows)], 1)
        a, b = self.gates(x).chunk(2, 1)
        qkv = self.ops.causal_conv(qkv, self.convolution, cache.history, batch)
        mixed = self.ops.gated_delta(qkv, a, b, self.a_log, self.dt_bias, cache.states, batch)
        return self.out(self.ops.activate(Activation.SILU, z, self.norm(mixed, out=mixed).flatten(1)))


class Mlp:
    def __init__(self, spec: MlpSpec, loader: Loader) -> None:
        self.ops, self.spec = loader.ops, spec
        self.up = loader.linear(spec.gate, spec.up) if spec.gate else loader.linear(spec.up)
        self.down = loader.linear(spec.down)

    def __call__(self, x: Tensor) -> Tensor:
        if self.spec.gate:
            return self.down(self.ops.activate(Activation.SILU, *self.up(x).chunk(2, 1)))
        return self.down(F.gelu(self.up(x), approximate=self.spec.gelu_approximation))  # vision: never captured
