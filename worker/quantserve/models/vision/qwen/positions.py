"""M-RoPE, in which a token has three positions: in time, height and width."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from quantserve.models.interface import ImageSpan


def mrope_positions(images: Sequence[ImageSpan], count: int) -> np.ndarray:
    """[3, count]. An image's tokens share one time, and the text after it goes on past the image's longer side."""
    index = np.arange(count)
    positions = np.stack([index] * 3)
    for image in images:
        offset = index - image.start
        inside = (offset >= 0) & (offset < image.length)
        row, column = np.divmod(offset[inside], image.grid[1])
        time = np.zeros_like(row)
        positions[:, inside] += np.stack([time, row, column]) - offset[inside]
        positions[:, offset >= image.length] -= image.length - max(image.grid)
    return positions
