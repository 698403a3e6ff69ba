"""Qwen's image processor, which keeps a picture's size if that is within a range."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from quantserve.models.describe.config import Config
from quantserve.models.describe.inventory import Inventory
from quantserve.models.vision.image_processor import (
    BICUBIC,
    ProcessorClass,
    read_image_processor,
    read_images,
    require_sizes,
)
from quantserve.models.vision.images import MOST_TOKENS, Grid, ImageSpec, Sizing

_PROCESSOR = ProcessorClass(
    name="Qwen2VLImageProcessor",
    pattern=r"Qwen[\d_]+(VL)?(ImageProcessor|FeatureExtractor)",
    defaults={
        "size": {"shortest_edge": 4 * 28**2, "longest_edge": 1280 * 28**2},
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
        "resample": BICUBIC,
    },
)


@dataclass(frozen=True, kw_only=True)
class PixelRangeSpec(Sizing):
    """The tokens that keep a picture's shape best, within the pixel limits."""

    min_pixels: int
    max_pixels: int

    def grid(self, height: int, width: int, token_side: int) -> Grid:
        side = token_side
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            return max(1, math.floor(height / shrink / side)), max(1, math.floor(width / shrink / side))
        if rows * columns * side**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (height * width))
            return math.ceil(height * grow / side), math.ceil(width * grow / side)
        return rows, columns

    def most_tokens(self, token_side: int) -> int:
        return max(self.min_pixels, self.max_pixels) // token_side**2


def read_qwen_images(config: Config, vision: Config, inventory: Inventory, published: Mapping[str, Any]) -> ImageSpec:
    processor = read_image_processor(config, inventory, _PROCESSOR, published)
    patch, merge = vision.size("patch_size", most=256), vision.size("spatial_merge_size", most=16)
    frames = vision.size("temporal_patch_size", most=16)
    require_sizes(processor, patch_size=patch, merge_size=merge, temporal_patch_size=frames)
    limits = processor.section("size")

    def limit(key: str, size_key: str) -> int:
        if processor.has(key):
            pixels = processor.size(key, most=1 << 40)
        elif limits.has(key) and not limits.has(size_key):
            pixels = limits.size(key, most=1 << 40)
        else:
            pixels = limits.size(size_key, most=1 << 40)
        return min(pixels, MOST_TOKENS * (patch * merge) ** 2)

    sizing = PixelRangeSpec(
        min_pixels=limit("min_pixels", "shortest_edge"), max_pixels=limit("max_pixels", "longest_edge")
    )
    token_id = config.size("image_token_id", least=0)
    return read_images(processor, token_id=token_id, patch_size=patch, merge_size=merge, sizing=sizing)
