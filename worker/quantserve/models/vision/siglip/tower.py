"""Compute SigLIP and Gemma 3's projector."""

from __future__ import annotations

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from quantserve.collectives import Group
from quantserve.models.run.loader import Loader
from quantserve.models.vision.layers import VisionLayer, VisionNorm, average_by_token, embed_patches, patch_places
from quantserve.models.vision.siglip.spec import SiglipSpec


class Siglip:
    def __init__(self, spec: SiglipSpec, loader: Loader) -> None:
        self.spec = spec
        self.ops = loader.ops
        group = loader.group if spec.is_split else Group()
        self.patch_weight = loader.vector(spec.patch_weight).flatten(1)
        self.patch_bias = loader.vector(spec.patch_bias)
        self.position_table = loader.vector(spec.position_table)
        self.layers = [VisionLayer(layer, loader, group) for layer in spec.layers]
        self.norm = VisionNorm(spec.norm, loader)
        self.token_norm_weight = loader.norm_weight(spec.token_norm)
        self.projection = loader.vector(spec.projection)

    def __call__(self, pixels: np.ndarray) -> Tensor:
        images, device = self.spec.images, self.ops.device
        rows, columns = patch_places(images, pixels, device)
        width = pixels.shape[1] // images.patch_size
        residual = embed_patches(images, pixels, self._project, device)
        residual += self.position_table[rows * width + columns]
        for layer in self.layers:
            residual = layer(residual)
        tokens = average_by_token(images, self.norm(residual))
        tokens = F.rms_norm(tokens, tokens.shape[1:], self.token_norm_weight, self.spec.token_norm.eps)
        return (tokens @ self.projection).to(self.ops.dtype)

    def _project(self, patches: Tensor) -> Tensor:
        return F.linear(patches.flatten(1), self.patch_weight, self.patch_bias)
