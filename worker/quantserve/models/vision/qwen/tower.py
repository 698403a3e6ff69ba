"""Compute Qwen's tower."""

from __future__ import annotations

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from quantserve.collectives import Group
from quantserve.models.run.loader import Loader
from quantserve.models.vision.layers import (
    NO_STEP,
    VisionLayer,
    VisionNorm,
    as_angles,
    axis_radians,
    embed_patches,
    patch_places,
)
from quantserve.models.vision.qwen.spec import MergerSpec, QwenTowerSpec


class Merger:
    def __init__(self, spec: MergerSpec, loader: Loader, group: Group) -> None:
        self.group = group
        self.dtype = loader.ops.dtype
        self.after_layer = spec.after_layer
        self.norm = VisionNorm(spec.norm, loader)
        self.mlp = spec.mlp.build(loader)

    def __call__(self, patches: Tensor, tokens: int) -> Tensor:
        normed = self.norm(patches.view(-1, len(self.norm.weight))).to(self.dtype)
        return self.group.all_reduce(self.mlp(normed.view(tokens, -1), None, NO_STEP))


class QwenTower:
    def __init__(self, spec: QwenTowerSpec, loader: Loader) -> None:
        self.spec = spec
        self.device = loader.ops.device
        group = loader.group if spec.is_split else Group()
        # The weight is made for video. A picture is the same in every frame, so the frames' weights can be summed.
        self.patch_weight = loader.vector(spec.patch_weight).sum(2).flatten(1)
        self.patch_bias = loader.vector(spec.patch_bias) if spec.patch_bias else None
        self.position_table = loader.vector(spec.position_table) if spec.position_table else None
        self.layers = [VisionLayer(layer, loader, group) for layer in spec.layers]
        self.mergers = [Merger(merger, loader, group) for merger in spec.mergers]

    def __call__(self, pixels: np.ndarray) -> Tensor:
        images = self.spec.images
        height, width = pixels.shape[0] // images.patch_size, pixels.shape[1] // images.patch_size  # in patches
        rows, columns = patch_places(images, pixels, self.device)
        residual = embed_patches(images, pixels, self._project, self.device)
        if self.position_table is not None:
            residual += _stretch(self.position_table, height, width)[rows, columns]

        angles = {dim: self._angles(rows, columns, dim) for dim in {layer.head_dim for layer in self.layers}}
        sides = {layer.window_side for layer in self.layers}
        windows = {side: _windows(rows, columns, side * images.merge_size) if side else None for side in sides}
        features = {}
        for index, layer in enumerate(self.layers):
            residual = layer(residual, angles[layer.head_dim], windows[layer.window_side])
            for merger in self.mergers:
                if merger.after_layer == index:
                    features[merger] = merger(residual, len(residual) // images.merge_size**2)
        return torch.cat([features[merger] for merger in self.mergers], 1)

    def _project(self, patches: Tensor) -> Tensor:
        return F.linear(patches.flatten(1), self.patch_weight, self.patch_bias)

    def _angles(self, rows: Tensor, columns: Tensor, head_dim: int) -> Tensor:
        """Half of a head's pairs turn with the patch's row, and half with its column."""
        radians = [axis_radians(places, head_dim, self.spec.rope_theta) for places in (rows, columns)]
        return as_angles(torch.cat(radians, 1))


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
