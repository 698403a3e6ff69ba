"""Turn a picture into the patches that a vision tower reads, and its mark in a prompt into tokens."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from quantserve.errors import InvalidRequest

if TYPE_CHECKING:
    from numpy import ndarray
    from PIL.Image import Image

MOST_TOKENS = 16384  # of an image, whatever its processor allows
# Qwen's own limit. It also bounds the memory of resizing, which widens a picture before it shortens it.
_MOST_ELONGATION = 200

Grid = tuple[int, int]
"""The rows and columns of an image's tokens."""


class Sizing(ABC):
    """A processor's rule for how large a picture becomes. `token_side` is in pixels."""

    @abstractmethod
    def grid(self, height: int, width: int, token_side: int) -> Grid:
        """A picture that is turned on its side has as many tokens."""

    @abstractmethod
    def most_tokens(self, token_side: int) -> int:
        """Of the largest picture."""

    def largest_grid(self, context: int, token_side: int) -> Grid:
        """One with at least as many tokens as any picture that fits in the context."""
        tokens = max(1, min(context, self.most_tokens(token_side)))
        rows = math.isqrt(tokens)
        return rows, math.ceil(tokens / rows)


@dataclass(frozen=True, kw_only=True)
class MarkupSpec:
    """A processor's rewriting of the chat template's mark for an image. Tokens go by their roles: `{boi_token}`."""

    mark: str
    replacement: str  # with the placeholder in it once

    def spelled(self, roles: Mapping[str, str]) -> tuple[str, str]:
        """The mark and its replacement, in a tokenizer's own tokens."""
        try:
            return self.mark.format_map(roles), self.replacement.format_map(roles)
        except KeyError as role:
            message = f"The tokenizer names no {role}, which images need. Serve the model's own with --tokenizer."
            raise InvalidRequest(message, "messages", "invalid_image") from None


@dataclass(frozen=True, kw_only=True)
class ImageSpec:
    token_id: int  # the placeholder that stands in the prompt for each of an image's tokens
    markup: MarkupSpec | None = None  # None if the template writes the placeholder, and all that surrounds it
    patch_size: int
    merge_size: int  # a token is a square with so many patches a side
    sizing: Sizing
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resample: int  # one of Pillow's filters

    @property
    def token_side(self) -> int:
        return self.patch_size * self.merge_size

    @property
    def most_tokens(self) -> int:
        return self.sizing.most_tokens(self.token_side)

    @property
    def bytes_per_token(self) -> int:
        """Of what `resize` returns."""
        return 3 * self.token_side**2

    def grid(self, height: int, width: int) -> Grid:
        if max(height, width) > _MOST_ELONGATION * min(height, width):
            cause = f"The image is {width}x{height}, but one side may be at most {_MOST_ELONGATION} times the other."
            raise InvalidRequest(f"{cause} Crop or pad it.", "messages", "invalid_image")
        return self.sizing.grid(height, width, self.token_side)

    def largest(self, context: int) -> ndarray:
        """What `resize` gives for a blank picture that is as large as any can be."""
        import numpy as np

        rows, columns = self.sizing.largest_grid(context, self.token_side)
        return np.zeros((rows * self.token_side, columns * self.token_side, 3), np.uint8)

    def resize(self, image: Image) -> ndarray:
        """uint8 [height, width, 3], which `grid` covers exactly."""
        import numpy as np

        rows, columns = self.grid(image.height, image.width)
        size = columns * self.token_side, rows * self.token_side
        if image.mode != "RGB":  # or `convert` would copy it, and hold the interpreter lock meanwhile
            image = image.convert("RGB")
        return np.asarray(image.resize(size, self.resample))

    def patches(self, resized: ndarray) -> ndarray:
        """uint8 [patches, channels, patch_size ** 2], token by token and row by row within a token."""
        patch, merge = self.patch_size, self.merge_size
        rows, columns = resized.shape[0] // self.token_side, resized.shape[1] // self.token_side
        patches = resized.reshape(rows, merge, patch, columns, merge, patch, 3).transpose(0, 3, 1, 4, 6, 2, 5)
        return patches.reshape(-1, 3, patch * patch)
