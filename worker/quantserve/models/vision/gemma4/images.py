"""Gemma 4's image processor, which scales every picture, up or down, to fill a budget of tokens."""

from __future__ import annotations

import math
from dataclasses import dataclass

from quantserve.models.describe.config import Config
from quantserve.models.describe.inventory import Inventory
from quantserve.models.vision.image_processor import (
    BICUBIC,
    BILINEAR,
    ProcessorClass,
    read_image_processor,
    read_images,
    require_sizes,
)
from quantserve.models.vision.images import MOST_TOKENS, Grid, ImageSpec, MarkupSpec, Sizing

_PROCESSOR = ProcessorClass(
    name="Gemma4ImageProcessor",
    pattern="Gemma4(Unified)?ImageProcessor",
    defaults={
        "max_soft_tokens": 280,
        "image_mean": [0.0, 0.0, 0.0],
        "image_std": [1.0, 1.0, 1.0],
        "resample": BILINEAR,
    },
    if_absent={"do_normalize": False, "resample": BICUBIC},
)
_MARKUP = MarkupSpec(mark="{image_token}", replacement="{boi_token}{image_token}{eoi_token}")


@dataclass(frozen=True, kw_only=True)
class TokenBudgetSpec(Sizing):
    """As many whole tokens of the budget as keep a picture's shape."""

    tokens: int

    def grid(self, height: int, width: int, token_side: int) -> Grid:
        # In this order, the floats round as the processor's do.
        factor = math.sqrt(self.tokens * token_side**2 / (height * width))
        rows, columns = math.floor(factor * height / token_side), math.floor(factor * width / token_side)
        if rows == 0:
            return 1, min(width // height, self.tokens)
        if columns == 0:
            return min(height // width, self.tokens), 1
        return rows, columns

    def most_tokens(self, token_side: int) -> int:
        return self.tokens


def read_gemma4_images(config: Config, vision: Config, inventory: Inventory, *, most_tokens: int) -> ImageSpec:
    """`most_tokens` is the largest budget that the model can take."""
    processor = read_image_processor(config, inventory, _PROCESSOR, {})
    patch, merge = vision.size("patch_size", 16, most=256), vision.size("pooling_kernel_size", 3, most=16)
    require_sizes(processor, patch_size=patch, pooling_kernel_size=merge)
    budget = processor.size("max_soft_tokens", least=2, most=MOST_TOKENS)
    if budget > most_tokens and not config.problems:
        processor.refuse("max_soft_tokens", f"this model takes at most {most_tokens}. Lower it in a copy")
    return read_images(
        processor,
        token_id=config.size("image_token_id", 258880, least=0),
        markup=_MARKUP,
        patch_size=patch,
        merge_size=merge,
        sizing=TokenBudgetSpec(tokens=budget),
    )
