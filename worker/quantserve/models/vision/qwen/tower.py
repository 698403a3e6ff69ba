"""The vision tower. It runs once for each image and is never recorded, so it may use any torch function."""

from __future__ import annotations

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from quantserve.collectives import Group
from quantserve.models.run.block import StepContext
from quantserve.models.run.loader import Loader
from quantserve.models.vision.spec import VisionLayerSpec, VisionNormSpec, VisionSpec
from quantserve_kernels.reference.ops import rotate

PATCHES_AT_ONCE = 2048  # only so many are floats at any time
_NO_STEP = StepContext()


class VisionNorm:
    """It also rounds the float32 residual to an activation."""

    def __init__(self, spec: VisionNormSpec, loader: Loader) -> None:
        self.weight = loader.vector(spec.weight)
        self.bias = loader.vector(spec.bias) if spec.bias else None
        self.eps = spec.eps
        self.dtype = loader.ops.dtype

    def __call__(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return F.rms_norm(x, self.weight.shape, self.weight, self.eps).to(self.dtype)
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps).to(self.dtype)


class VisionLayer:
    def __init__(self, spec: VisionLayerSpec, loader: Loader, group: Group) -> None:
        attention = spec.attention
        self.group = group
        self.heads = attention.heads
        self.head_dim = attention.head_dim
        self.window_side = attention.window_side
        self.attention_norm = VisionNorm(spec.attention_norm, loader)
        self.project = loader.linear(attention.q, attention.k, attention.v)
        self.out = loader.linear(attention.out)
        self.feed_forward_norm = VisionNorm(spec.feed_forward_norm, loader)
        self.feed_forward = spec.feed_forward.build(loader)

    def __call__(self, residual: Tensor, angles: Tensor, windows: list[Tensor]) -> Tensor:
        residual = residual + self.group.all_reduce(self._attend(self.attention_norm(residual), angles, windows))
        return residual + self.group.all_reduce(self.feed_forward(self.feed_forward_norm(residual), None, _NO_STEP))

    def _attend(self, x: Tensor, angles: Tensor, windows: list[Tensor]) -> Tensor:
        q, k, v = self.project(x).unflatten(1, (3, self.heads, self.head_dim)).unbind(1)
        q = rotate(q, angles).to(v.dtype)
        k = rotate(k, angles).to(v.dtype)
        mixed = v.new_empty(v.shape)
        for members in windows:
            queries, keys, values = (part[members].transpose(1, 2) for part in (q, k, v))
            mixed[members] = F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2)
        return self.out(mixed.flatten(1))


class VisionTower:
    def __init__(self, spec: VisionSpec, loader: Loader) -> None:
        self.spec = spec
        self.device = loader.ops.device
        self.group = loader.group if spec.is_split else Group()
        # The weight is made for video. A picture is the same in every frame, so the frames' weights can be summed.
        self.patch_weight = loader.vector(spec.patch_weight).sum(2).flatten(1)
        self.patch_bias = loader.vector(spec.patch_bias) if spec.patch_bias else None
        self.positions = loader.vector(spec.positions) if spec.positions else None
        self.layers = [VisionLayer(layer, loader, self.group) for layer in spec.layers]
        self.merger_norm = VisionNorm(spec.merger_norm, loader)
        self.merger = spec.merger.build(loader)

    def __call__(self, pixels: np.ndarray) -> Tensor:
        """[tokens, the text's hidden size], for what `ImageSpec.resize` returned."""
        images = self.spec.images
        merge = images.merge_size
        height, width = pixels.shape[0] // images.patch_size, pixels.shape[1] // images.patch_size  # in patches
        # Patches come token by token, and row by row within a token.
        order = torch.arange(height * width, device=self.device)
        order = order.view(height // merge, merge, width // merge, merge).transpose(1, 2).flatten()
        rows, columns = order // width, order % width

        residual = self._embed(images.patches(pixels))
        if self.positions is not None:
            residual += _stretch(self.positions, height, width)[rows, columns]
        angles = {dim: self._angles(rows, columns, dim) for dim in {layer.head_dim for layer in self.layers}}
        windows = {
            side: _windows(rows, columns, side * merge if side else max(height, width))
            for side in {layer.window_side for layer in self.layers}
        }
        for layer in self.layers:
            residual = layer(residual, angles[layer.head_dim], windows[layer.window_side])
        tokens = self.merger_norm(residual).view(len(residual) // merge**2, -1)
        return self.group.all_reduce(self.merger(tokens, None, _NO_STEP))

    def _embed(self, patches: np.ndarray) -> Tensor:
        """Normalize and project uint8 patches. They travel to the device as bytes."""
        mean = torch.tensor(self.spec.images.mean, device=self.device)[:, None]
        std = torch.tensor(self.spec.images.std, device=self.device)[:, None]
        embedded = torch.empty(len(patches), len(self.patch_weight), device=self.device)
        for start in range(0, len(patches), PATCHES_AT_ONCE):
            some = slice(start, start + PATCHES_AT_ONCE)
            pixels = torch.tensor(patches[some], device=self.device).float()
            pixels.div_(255).sub_(mean).div_(std)
            embedded[some] = F.linear(pixels.flatten(1), self.patch_weight, self.patch_bias)
        return embedded

    def _angles(self, rows: Tensor, columns: Tensor, head_dim: int) -> Tensor:
        """Half of a head's pairs turn with the patch's row, and half with its column."""
        pairs = head_dim // 4
        frequencies = self.spec.rope_theta ** (-torch.arange(pairs, device=self.device) / pairs)
        radians = torch.cat([rows[:, None] * frequencies, columns[:, None] * frequencies], 1)
        return torch.cat([radians.cos(), radians.sin()], 1)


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
