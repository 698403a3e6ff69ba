"""Turn a picture into the patches that a vision tower reads."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from quantserve.errors import InvalidRequest
from quantserve.models.describe.config import Config

if TYPE_CHECKING:
    from numpy import ndarray
    from PIL.Image import Image

_MOST_TOKENS = 16384
_MOST_ELONGATION = 200
_BICUBIC = 3


@dataclass(frozen=True, kw_only=True)
class ImageSpec:
    token_id: int  # the placeholder that stands in the prompt for each of an image's tokens
    patch_size: int
    merge_size: int
    min_pixels: int
    max_pixels: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resample: int = _BICUBIC

    @property
    def most_tokens(self) -> int:
        """Of the largest picture."""
        return max(self.min_pixels, self.max_pixels) // (self.patch_size * self.merge_size) ** 2

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """The rows and columns of tokens that keep a picture's shape best, within the pixel limits."""
        if max(height, width) > _MOST_ELONGATION * min(height, width):
            raise InvalidRequest(
                f"The image is {width}x{height}, but one side may be at most {_MOST_ELONGATION} times the other. "
                "Crop or pad it."
            )
        side = self.patch_size * self.merge_size
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            return max(1, math.floor(height / shrink / side)), max(1, math.floor(width / shrink / side))
        if rows * columns * side**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (height * width))
            return math.ceil(height * grow / side), math.ceil(width * grow / side)
        return rows, columns

    def largest(self, most_tokens: int) -> ndarray:
        """What `resize` gives for a blank picture that is as large as any can be."""
        import numpy as np

        side = self.patch_size * self.merge_size
        tokens = max(1, min(most_tokens, self.most_tokens))
        rows = math.isqrt(tokens)
        columns = math.ceil(tokens / rows)
        return np.zeros((rows * side, columns * side, 3), np.uint8)

    def resize(self, image: Image) -> ndarray:
        """uint8 [height, width, 3], which `grid` covers exactly."""
        import numpy as np

        rows, columns = self.grid(image.height, image.width)
        side = self.patch_size * self.merge_size
        return np.asarray(image.convert("RGB").resize((columns * side, rows * side), self.resample))

    def patches(self, resized: ndarray) -> ndarray:
        """uint8 [patches, channels, patch_size ** 2], token by token and row by row within a token."""
        patch, merge = self.patch_size, self.merge_size
        rows, columns = resized.shape[0] // (patch * merge), resized.shape[1] // (patch * merge)
        patches = resized.reshape(rows, merge, patch, columns, merge, patch, 3).transpose(0, 3, 1, 4, 6, 2, 5)
        return patches.reshape(-1, 3, patch * patch)


def read_images(config: Config, vision: Config, processor: Config) -> ImageSpec:
    """`processor` is the image processor's config, with its defaults."""
    patch, merge = vision.size("patch_size", most=256), vision.size("spatial_merge_size", 2, most=16)
    frames = vision.size("temporal_patch_size", 2, most=16)
    limits = processor.section("size")

    def limit(key: str, size_key: str) -> int:
        if processor.has(key):
            pixels = processor.size(key, most=1 << 40)
        elif limits.has(key) and not limits.has(size_key):
            pixels = limits.size(key, most=1 << 40)
        else:
            pixels = limits.size(size_key, most=1 << 40)
        return min(pixels, _MOST_TOKENS * (patch * merge) ** 2)

    def per_channel(key: str) -> tuple[float, ...]:
        values = processor.items(key, (int, float))
        processor.require(len(values) == 3 and (key == "image_mean" or all(values)), key, "three usable numbers")
        return tuple(values)

    for step in ("do_resize", "do_rescale", "do_normalize"):
        processor.require(processor.values.get(step, True) is True, step, "true")  # null turns a step off
    processor.require(math.isclose(processor.number("rescale_factor", 1 / 255), 1 / 255), "rescale_factor", "1/255")
    for key, size in (("patch_size", patch), ("merge_size", merge), ("temporal_patch_size", frames)):
        processor.require(processor.size(key, size) == size, key, f"{size}, as in config.json's vision_config")
    return ImageSpec(
        token_id=config.size("image_token_id", least=0),
        patch_size=patch,
        merge_size=merge,
        min_pixels=limit("min_pixels", "shortest_edge"),
        max_pixels=limit("max_pixels", "longest_edge"),
        mean=per_channel("image_mean"),
        std=per_channel("image_std"),
        resample=processor.size("resample", _BICUBIC, least=0, most=5),
    )
