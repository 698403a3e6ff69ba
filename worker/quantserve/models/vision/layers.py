"""What towers compute alike: patches' embeddings and places, attention without a cache, and the plain layer."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from quantserve.collectives import Group
from quantserve.models.run.block import StepContext
from quantserve.models.run.loader import Loader
from quantserve.models.vision.images import ImageSpec
from quantserve.models.vision.layer_specs import VisionLayerSpec, VisionNormSpec
from quantserve_kernels.reference.ops import rotate

PATCHES_AT_ONCE = 2048  # only so many are floats at any time
NO_STEP = StepContext()


def embed_patches(
    images: ImageSpec, pixels: np.ndarray, project: Callable[[Tensor], Tensor], device: torch.device
) -> Tensor:
    """float32 [patches, hidden]. `project` takes normalized patches, [some, channels, patch_size ** 2]."""
    patches = images.patches(pixels)
    mean = torch.tensor(images.mean, device=device)[:, None]
    std = torch.tensor(images.std, device=device)[:, None]
    embedded = []
    for start in range(0, len(patches), PATCHES_AT_ONCE):
        some = torch.tensor(patches[start : start + PATCHES_AT_ONCE], device=device).float()  # they travel as bytes
        embedded.append(project(some.div_(255).sub_(mean).div_(std)).float())
    return torch.cat(embedded)


def patch_places(images: ImageSpec, pixels: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
    """The row and the column of each patch, in the order of `ImageSpec.patches`."""
    merge = images.merge_size
    height, width = pixels.shape[0] // images.patch_size, pixels.shape[1] // images.patch_size
    order = torch.arange(height * width, device=device)
    order = order.view(height // merge, merge, width // merge, merge).transpose(1, 2).flatten()
    return order // width, order % width


def average_by_token(images: ImageSpec, patches: Tensor) -> Tensor:
    return patches.unflatten(0, (-1, images.merge_size**2)).mean(1)


def axis_radians(places: Tensor, head_dim: int, theta: float) -> Tensor:
    """[patches, head_dim / 4]: half of a head's pairs turn with one of the picture's two axes."""
    pairs = head_dim // 4
    return places[:, None] * theta ** (-torch.arange(pairs, device=places.device) / pairs)


def as_angles(radians: Tensor) -> Tensor:
    """As `rotate` takes them."""
    return torch.cat([radians.cos(), radians.sin()], 1)


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
    """All are [windows, patches, heads, head_dim]. Every patch sees every other of its window."""
    queries, keys, values = (part.transpose(1, 2) for part in (q, k, v))
    return F.scaled_dot_product_attention(queries, keys, values, scale=scale).transpose(1, 2)


class VisionNorm:
    """It gives float32."""

    def __init__(self, spec: VisionNormSpec, loader: Loader) -> None:
        self.weight = loader.vector(spec.weight)
        self.bias = loader.vector(spec.bias) if spec.bias else None
        self.eps = spec.eps

    def __call__(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return F.rms_norm(x.float(), self.weight.shape, self.weight, self.eps)
        return F.layer_norm(x.float(), self.weight.shape, self.weight, self.bias, self.eps)


class VisionLayer:
    """The residual is float32."""

    def __init__(self, spec: VisionLayerSpec, loader: Loader, group: Group) -> None:
        attention = spec.attention
        self.group = group
        self.dtype = loader.ops.dtype
        self.heads = attention.heads
        self.head_dim = attention.head_dim
        self.window_side = attention.window_side
        self.attention_norm = VisionNorm(spec.attention_norm, loader)
        self.project = loader.linear(attention.q, attention.k, attention.v)
        self.out = loader.linear(attention.out)
        self.feed_forward_norm = VisionNorm(spec.feed_forward_norm, loader)
        self.feed_forward = spec.feed_forward.build(loader)

    def __call__(self, residual: Tensor, angles: Tensor | None = None, windows: list[Tensor] | None = None) -> Tensor:
        """Each of `windows` is [windows of one size, their patches]. Without any, the picture is one window."""
        x = self.attention_norm(residual).to(self.dtype)
        residual = residual + self.group.all_reduce(self._attend(x, angles, windows))
        x = self.feed_forward_norm(residual).to(self.dtype)
        return residual + self.group.all_reduce(self.feed_forward(x, None, NO_STEP))

    def _attend(self, x: Tensor, angles: Tensor | None, windows: list[Tensor] | None) -> Tensor:
        q, k, v = self.project(x).unflatten(1, (3, self.heads, self.head_dim)).unbind(1)
        if angles is not None:
            q = rotate(q, angles).to(v.dtype)
            k = rotate(k, angles).to(v.dtype)
        mixed = v.new_empty(v.shape)
        if windows is None:
            mixed[:] = attend(q[None], k[None], v[None])[0]
        for members in windows or ():
            mixed[members] = attend(q[members], k[members], v[members])
        return self.out(mixed.flatten(1))
