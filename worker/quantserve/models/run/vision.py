"""The vision tower. It runs once for each image and is never captured, so it may use any torch function."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantserve.collectives import Group
from quantserve.models.describe.blocks import AttentionSpec, LayerSpec
from quantserve.models.describe.tensors import Norm
from quantserve.models.describe.vision import VisionSpec
from quantserve.models.run.blocks import Mlp
from quantserve.models.run.loader import Loader
from quantserve_kernels.reference.ops import rotate


class _Norm:
    """A LayerNorm if it has a bias, and otherwise an RMS norm. It rounds the float32 stream to an activation."""

    def __init__(self, spec: Norm, loader: Loader) -> None:
        self.weight, self.eps, self.dtype = loader.norm_weight(spec), spec.eps, loader.ops.dtype
        self.bias = loader.vector(spec.bias) if spec.bias else None

    def __call__(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return F.rms_norm(x, self.weight.shape, self.weight, self.eps).to(self.dtype)
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps).to(self.dtype)


class _Layer:
    def __init__(self, spec: LayerSpec, loader: Loader, group: Group) -> None:
        attention = spec.mixer
        assert isinstance(attention, AttentionSpec)
        self.group, self.heads, self.window = group, attention.heads, attention.window
        self.attention_norm, self.mlp_norm = _Norm(spec.mixer_norm, loader), _Norm(spec.mlp_norm, loader)
        self.project = loader.linear(attention.q, attention.k, attention.v)
        self.out = loader.linear(attention.out)
        self.mlp = Mlp(spec.mlp, loader)

    def __call__(self, stream: Tensor, angles: Tensor, windows: list[Tensor]) -> Tensor:
        q, k, v = self.project(self.attention_norm(stream)).unflatten(1, (3, self.heads, -1)).unbind(1)
        q, k = rotate(q, angles).to(v.dtype), rotate(k, angles).to(v.dtype)
        mixed = v.new_empty(v.shape)
        for members in windows:
            queries, keys, values = (x[members].transpose(1, 2) for x in (q, k, v))
            mixed[members] = F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2)
        stream = stream + self.group.all_reduce(self.out(mixed.flatten(1)))
        return stream + self.group.all_reduce(self.mlp(self.mlp_norm(stream)))


class VisionTower:
    def __init__(self, spec: VisionSpec, loader: Loader) -> None:
        self.spec, self.device = spec, loader.ops.device
        self.group = loader.group if spec.is_split else Group()
        self.patch_weight = loader.vector(spec.patch_weight).flatten(1)
        self.patch_bias = loader.vector(spec.patch_bias) if spec.patch_bias else None
        self.positions = loader.vector(spec.positions) if spec.positions else None
        self.layers = [_Layer(layer, loader, self.group) for layer in spec.layers]
        self.merger_norm, self.merger = _Norm(spec.merger_norm, loader), Mlp(spec.merger, loader)

    def __call__(self, patches: Any, grid: tuple[int, int]) -> Tensor:
        merge = self.spec.images.merge_size
        height, width = grid[0] * merge, grid[1] * merge
        # Patches come token by token, and row by row within a token.
        order = torch.arange(height * width, device=self.device).view(grid[0], merge, grid[1], merge).transpose(1, 2)
        rows, columns = order.flatten() // width, order.flatten() % width
        pixels = torch.as_tensor(patches, dtype=torch.float32, device=self.device)
        stream = F.linear(pixels, self.patch_weight, self.patch_bias)
        if self.positions is not None:
            stream += _stretch(self.positions, height, width)[rows, columns]
        angles = self._angles(rows, columns)
        sides = {layer.window for layer in self.layers}
        windows = {side: _windows(rows, columns, (side or max(grid)) * merge) for side in sides}
        for layer in self.layers:
            stream = layer(stream, angles, windows[layer.window])
        return self.group.all_reduce(self.merger(self.merger_norm(stream).view(grid[0] * grid[1], -1)))

    def _angles(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Half of a head's pairs turn with the patch's row, and half with its column."""
        pairs = self.spec.head_dim // 4
        frequencies = self.spec.rope_theta ** (-torch.arange(pairs, device=self.device) / pairs)
        turned = torch.cat([rows[:, None] * frequencies, columns[:, None] * frequencies], 1)
        return torch.cat([turned.cos(), turned.sin()], 1)


def _stretch(square: Tensor, height: int, width: int) -> Tensor:
    """[side * side, H] to [height, width, H]."""
    image = square.T.unflatten(1, (math.isqrt(len(square)), -1))[None]
    return F.interpolate(image, (height, width), mode="bilinear", align_corners=True)[0].permute(1, 2, 0)


def _windows(rows: Tensor, columns: Tensor, side: int) -> list[Tensor]:
    """The patches of each square window. Windows of one size (edges are smaller) form a batch [windows, patches]."""
    window = rows // side * len(columns) + columns // side
    patches = window.argsort(stable=True)
    _, owner, sizes = window[patches].unique_consecutive(return_inverse=True, return_counts=True)
    return [patches[sizes[owner] == size].view(-1, size) for size in sizes.unique().tolist()]
