"""Compute latent attention on the cached latents, which are never expanded to keys and values.

A head's part of `kv_up` for keys is folded into its query, and its part for values is applied to its output.
"""

from __future__ import annotations

from torch import Tensor

from quantserve.models.blocks.latent_attention.spec import LatentAttentionSpec
from quantserve.models.describe.caches import BLOCK_SIZE, FULL
from quantserve.models.run.block import Block, StepContext
from quantserve.models.run.loader import Loader
from quantserve.models.run.norm import RmsNorm
from quantserve_kernels.ops import LatentCache


class LatentAttention(Block):
    def __init__(self, spec: LatentAttentionSpec, loader: Loader) -> None:
        self.ops = loader.ops
        self.spec = spec
        self.project = loader.sensitive_linear(spec.q_down or spec.q, spec.kv_down)  # every head reads these
        self.q_norm = RmsNorm(spec.q_norm, loader) if spec.q_norm else None
        self.q_up = loader.linear(spec.q) if spec.q_down else None
        self.kv_norm = RmsNorm(spec.kv_norm, loader)
        by_head = loader.dense(spec.kv_up).unflatten(0, (spec.heads, -1))
        keys, values = by_head.split([spec.plain_dim, spec.value_dim], 1)
        self.to_latent = self.ops.pack_heads(keys.transpose(1, 2).contiguous())
        self.from_latent = self.ops.pack_heads(values.contiguous())
        self.out = loader.linear(spec.out)
        self.rope = loader.rope(spec.rope)
        scales = loader.cache_scales(spec.module)
        self.cache_scale = max(scales) if scales else None

    def new_cache(self, size: int) -> LatentCache:
        spec = self.spec
        return self.ops.new_latent_cache(size, BLOCK_SIZE, spec.cache_elements, spec.latent_dim, self.cache_scale)

    def __call__(self, x: Tensor, cache: LatentCache, step: StepContext) -> Tensor:
        spec, batch = self.spec, step.batches[FULL]
        projected = self.project(x)
        q, entry = projected[:, : -spec.cache_elements], projected[:, -spec.cache_elements :]

        latent, rotated_key = entry[:, : spec.latent_dim], entry[:, None, spec.latent_dim :]
        self.kv_norm(latent, out=latent)
        self.ops.rotate(rotated_key, step.at_positions[self.rope], rotated_key, adjacent=spec.adjacent_pairs)
        self.ops.cache_latent(entry, cache, batch)

        mixed = self.ops.latent_attention(self._queries(q, step), cache, batch, spec.scale)
        values = self.ops.empty(len(x), spec.heads * spec.value_dim)
        self.ops.head_linear(mixed, self.from_latent, values.unflatten(1, (spec.heads, -1)))
        return self.out(values)

    def _queries(self, q: Tensor, step: StepContext) -> Tensor:
        """[T, heads, the cache's width]."""
        spec = self.spec
        if self.q_norm and self.q_up:
            q = self.q_up(self.q_norm(q))
        if self.rope.query_scale:
            self.ops.scale_rows(q, step.at_positions[self.rope.query_scale])
        plain, rotated = q.unflatten(1, (spec.heads, -1)).split([spec.plain_dim, spec.rope_dim], 2)
        queries = self.ops.empty(len(q), spec.heads * spec.cache_elements).unflatten(1, (spec.heads, -1))
        for_latent, for_rotated = queries.split([spec.latent_dim, spec.rope_dim], 2)
        self.ops.head_linear(plain, self.to_latent, for_latent)
        self.ops.rotate(rotated, step.at_positions[self.rope], for_rotated, adjacent=spec.adjacent_pairs)
        return queries
