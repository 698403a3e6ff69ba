"""Compute Gemma 4's tower."""

from __future__ import annotations

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from quantserve.collectives import Group
from quantserve.models.run.loader import Loader
from quantserve.models.vision.gemma4.spec import (
    ClippedSpec,
    Gemma4AttentionSpec,
    Gemma4LayerSpec,
    Gemma4MlpSpec,
    Gemma4TowerSpec,
)
from quantserve.models.vision.layers import (
    VisionNorm,
    as_angles,
    attend,
    average_by_token,
    axis_radians,
    embed_patches,
    patch_places,
)
from quantserve_kernels.reference.ops import rotate

Angles = tuple[Tensor, Tensor]
"""For the first half of a head, which turns with the patch's column, and for the second, which turns with its row."""


class Clipped:
    def __init__(self, spec: ClippedSpec, loader: Loader, group: Group | None = None) -> None:
        """The ranks of `group` split the inputs. It is their sum that is clamped."""
        self.group = group
        self.dtype = loader.ops.dtype
        self.linear = loader.linear(spec.matrix)
        self.input_bounds = [loader.number(bound) for bound in spec.input_bounds or ()]
        self.output_bounds = [loader.number(bound) for bound in spec.output_bounds or ()]

    def __call__(self, x: Tensor) -> Tensor:
        if self.input_bounds:
            x = x.clamp(*self.input_bounds)
        out = self.linear(x.to(self.dtype))
        if self.group is not None:
            out = self.group.all_reduce(out)
        return out.clamp_(*self.output_bounds) if self.output_bounds else out


class Gemma4Attention:
    def __init__(self, spec: Gemma4AttentionSpec, loader: Loader, group: Group) -> None:
        self.spec = spec
        self.dtype = loader.ops.dtype
        self.projections = [Clipped(each, loader) for each in (spec.q, spec.k, spec.v)]
        self.out = Clipped(spec.out, loader, group)
        self.q_norm = VisionNorm(spec.q_norm, loader)
        self.k_norm = VisionNorm(spec.k_norm, loader)

    def __call__(self, x: Tensor, angles: Angles) -> Tensor:
        head_dim = self.spec.head_dim
        q, k, v = (project(x).unflatten(1, (-1, head_dim)) for project in self.projections)
        q = _rotate_halves(self.q_norm(q), angles).to(self.dtype)
        k = _rotate_halves(self.k_norm(k), angles).to(self.dtype)
        v = F.rms_norm(v.float(), [head_dim], eps=self.spec.v_norm_eps).to(self.dtype)
        mixed = attend(q[None], k[None], v[None], scale=1.0)[0]
        return self.out(mixed.flatten(1).contiguous())


class Gemma4Mlp:
    def __init__(self, spec: Gemma4MlpSpec, loader: Loader, group: Group) -> None:
        self.ops = loader.ops
        self.activation = spec.activation
        self.gate = Clipped(spec.gate, loader)
        self.up = Clipped(spec.up, loader)
        self.down = Clipped(spec.down, loader, group)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.ops.activate(self.activation, self.gate(x), self.up(x)))


class Gemma4Layer:
    """The residual is float32."""

    def __init__(self, spec: Gemma4LayerSpec, loader: Loader, group: Group) -> None:
        self.norm_before_attention = VisionNorm(spec.norm_before_attention, loader)
        self.attention = Gemma4Attention(spec.attention, loader, group)
        self.norm_after_attention = VisionNorm(spec.norm_after_attention, loader)
        self.norm_before_mlp = VisionNorm(spec.norm_before_mlp, loader)
        self.mlp = Gemma4Mlp(spec.mlp, loader, group)
        self.norm_after_mlp = VisionNorm(spec.norm_after_mlp, loader)

    def __call__(self, residual: Tensor, angles: Angles) -> Tensor:
        residual = residual + self.norm_after_attention(self.attention(self.norm_before_attention(residual), angles))
        return residual + self.norm_after_mlp(self.mlp(self.norm_before_mlp(residual)))


class Gemma4Tower:
    def __init__(self, spec: Gemma4TowerSpec, loader: Loader) -> None:
        self.spec = spec
        self.ops = loader.ops
        group = loader.group if spec.is_split else Group()
        self.patch_projection = loader.linear(spec.patch_projection)
        self.position_table = loader.vector(spec.position_table)
        self.layers = [Gemma4Layer(layer, loader, group) for layer in spec.layers]
        self.standardization = [loader.vector(vector) for vector in spec.standardization or ()]
        self.projection = loader.linear(spec.projection)

    def __call__(self, pixels: np.ndarray) -> Tensor:
        spec, device = self.spec, self.ops.device
        rows, columns = patch_places(spec.images, pixels, device)
        residual = embed_patches(spec.images, pixels, self._project, device)
        residual += self.position_table[0, columns] + self.position_table[1, rows]
        angles = self._angles(columns), self._angles(rows)
        for layer in self.layers:
            residual = layer(residual, angles)

        tokens = average_by_token(spec.images, residual) * math.sqrt(residual.shape[1])
        if self.standardization:
            center, scale = self.standardization
            tokens = (tokens - center) * scale
        tokens = F.rms_norm(tokens, tokens.shape[1:], eps=spec.token_norm_eps)
        return self.projection(tokens.to(self.ops.dtype))

    def _project(self, patches: Tensor) -> Tensor:
        centered = 2 * patches.transpose(1, 2).flatten(1) - 1
        return self.patch_projection(centered.to(self.ops.dtype))

    def _angles(self, places: Tensor) -> Tensor:
        return as_angles(axis_radians(places, self.spec.layers[0].attention.head_dim, self.spec.rope_theta))


def _rotate_halves(x: Tensor, angles: Angles) -> Tensor:
    return torch.cat([rotate(half, own) for half, own in zip(x.chunk(2, -1), angles, strict=True)], -1)
