"""M-RoPE, in which a token has three positions: in time, height and width."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from quantserve.models.describe.config import Config
from quantserve.models.describe.rope import RopeSpec, rope_settings

if TYPE_CHECKING:
    from numpy import ndarray

    from quantserve.models.interface import ImageSpan


def mrope_positions(images: Sequence[ImageSpan], count: int) -> ndarray:
    """[3, count]. An image's tokens share one time, and the text after it goes on past the image's longer side."""
    import numpy as np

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


def with_consecutive_axes(rope: RopeSpec, text: Config, usual_sections: list[int]) -> RopeSpec:
    """The first frequencies follow time, the next height and the last width."""
    time, height, width = _sections(text, usual_sections)
    if time + height + width != len(rope.frequencies):
        text.require(False, "mrope_section", "counts that add up to half a head")
        return rope
    return replace(rope, axes=(0,) * time + (1,) * height + (2,) * width)


def with_interleaved_axes(rope: RopeSpec, text: Config, usual_sections: list[int]) -> RopeSpec:
    """The frequencies follow time, height and width in turn. Once an axis has had its count, time takes its turns."""
    sections = _sections(text, usual_sections)
    axes = []
    for pair in range(len(rope.frequencies)):
        turn, axis = divmod(pair, 3)
        axes.append(axis if turn < sections[axis] else 0)
    return replace(rope, axes=tuple(axes))


def _sections(text: Config, default: list[int]) -> list[int]:
    """How many rotary frequencies follow time, height and width."""
    settings = rope_settings(text)
    sections = settings.items("mrope_section", int, default)
    valid = len(sections) == 3 and all(0 <= count <= 4096 for count in sections)
    settings.require(valid, "mrope_section", "three counts")
    return sections if valid else default
