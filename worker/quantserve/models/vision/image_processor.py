"""The settings of a checkpoint's image processor, from where transformers looks for them."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from quantserve.checkpoint import open_side_files
from quantserve.checkpoint.own_code import find_own_code
from quantserve.errors import Problem
from quantserve.models.describe.config import Config
from quantserve.models.describe.inventory import Inventory
from quantserve.models.vision.images import ImageSpec, MarkupSpec, Sizing

BILINEAR, BICUBIC = 2, 3
_AUTO_CLASSES = ("AutoImageProcessor", "AutoFeatureExtractor", "AutoProcessor")


@dataclass(frozen=True, kw_only=True)
class ProcessorClass:
    """One of transformers' image processors."""

    name: str
    pattern: str  # of the names that configs give it, less the suffix of a backend
    defaults: Mapping[str, Any]  # for keys that are absent or null
    if_absent: Mapping[str, Any] = field(default_factory=dict)  # for keys whose null means something else


def read_image_processor(
    config: Config, inventory: Inventory, kind: ProcessorClass, published: Mapping[str, Any]
) -> Config:
    """`published` holds the settings of the model's own release, for a checkpoint that has none."""
    files = open_side_files(inventory.checkpoint.name, inventory.checkpoint.commit)

    def read(name: str) -> Config:
        return Config(files.read_json(name) or {}, name, problems=config.problems)

    whole = read("processor_config.json")
    if whole.has("image_processor"):
        processor = whole.section("image_processor")
    elif files.has("preprocessor_config.json"):
        processor = read("preprocessor_config.json")
    else:
        message = "There is no preprocessor_config.json, so images are scaled as in this model's original release."
        inventory.warnings.append(Problem("no_image_processor", message))
        processor = Config(published, problems=config.problems)

    for settings in (config, whole, processor):
        if find_own_code(files, settings.values, _AUTO_CLASSES):
            why = "a checkpoint's own code is never run. Pass --language-model-only, or remove the key from a copy"
            settings.refuse("auto_map", why, "custom_code")
    key = "image_processor_type" if processor.has("image_processor_type") else "feature_extractor_type"
    if processor.has(key) and not re.fullmatch(f"{kind.pattern}(Fast|Pil)?", str(processor.values[key])):
        processor.refuse(key, f"only {kind.name} is computed. Pass --language-model-only")
    processor = processor.if_absent(**kind.if_absent)
    processor = processor.if_absent(do_resize=True, do_rescale=True, do_normalize=True)  # null turns a step off
    return processor.with_defaults(**kind.defaults)


def require_sizes(processor: Config, **sizes: int) -> None:
    """Those that the processor and the tower both have."""
    for key, size in sizes.items():
        processor.require(processor.size(key, size) == size, key, f"{size}, as in config.json's vision_config")


def read_images(
    processor: Config,
    *,
    token_id: int,
    patch_size: int,
    merge_size: int,
    sizing: Sizing,
    markup: MarkupSpec | None = None,
) -> ImageSpec:
    """Adds the settings that every processor has."""

    def per_channel(key: str, neutral: float) -> tuple[float, ...]:
        if not processor.flag("do_normalize"):
            return (neutral,) * 3
        values = processor.items(key, (int, float))
        processor.require(len(values) == 3 and (key == "image_mean" or all(values)), key, "three usable numbers")
        return tuple(values)

    for step in ("do_resize", "do_rescale"):
        processor.require(processor.flag(step), step, "true")
    processor.require(math.isclose(processor.number("rescale_factor", 1 / 255), 1 / 255), "rescale_factor", "1/255")
    return ImageSpec(
        token_id=token_id,
        markup=markup,
        patch_size=patch_size,
        merge_size=merge_size,
        sizing=sizing,
        mean=per_channel("image_mean", 0.0),
        std=per_channel("image_std", 1.0),
        resample=processor.size("resample", least=0, most=5),
    )
