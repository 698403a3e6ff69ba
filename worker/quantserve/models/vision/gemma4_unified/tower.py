"""Compute the unified Gemma 4's embedder."""

from __future__ import annotations

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from quantserve.models.run.loader import Loader
from quantserve.models.vision.gemma4_unified.spec import UnifiedEmbedderSpec
from quantserve.models.vision.layers import VisionNorm, embed_patches, patch_places


class UnifiedEmbedder:
    def __init__(self, spec: UnifiedEmbedderSpec, loader: Loader) -> None:
        self.spec = spec
        self.ops = loader.ops
        self.pixel_norm = VisionNorm(spec.pixel_norm, loader)
        self.patch_projection = loader.linear(spec.patch_projection)
        self.patch_norm = VisionNorm(spec.patch_norm, loader)
        self.position_table = loader.vector(spec.position_table)
        self.position_norm = VisionNorm(spec.position_norm, loader)
        self.projection = loader.linear(spec.projection)

    def __call__(self, pixels: np.ndarray) -> Tensor:
        images, device = self.spec.images, self.ops.device
        rows, columns = patch_places(images, pixels, device)
        tokens = self.patch_norm(embed_patches(images, pixels, self._project, device))
        tokens = self.position_norm(tokens + self.position_table[columns, 0] + self.position_table[rows, 1])
        tokens = F.rms_norm(tokens, tokens.shape[1:], eps=self.spec.token_norm_eps)
        return self.projection(tokens.to(self.ops.dtype))

    def _project(self, patches: Tensor) -> Tensor:
        normed = self.pixel_norm(patches.transpose(1, 2).flatten(1))
        return self.patch_projection(normed.to(self.ops.dtype))
