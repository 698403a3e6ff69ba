"""The settings of a checkpoint's image processor, from where transformers looks for them."""

from __future__ import annotations

import re
from typing import Any

from quantserve.checkpoint import open_side_files
from quantserve.checkpoint.own_code import find_own_code
from quantserve.errors import Problem
from quantserve.models.describe.config import Config
from quantserve.models.describe.inventory import Inventory

_QWEN_PROCESSOR = re.compile(r"Qwen[\d_]+(VL)?(ImageProcessor|FeatureExtractor)(Fast|Pil)?")
_AUTO_CLASSES = ("AutoImageProcessor", "AutoFeatureExtractor", "AutoProcessor")
# Those of transformers' Qwen2VLImageProcessor, which every Qwen uses.
_CLASS_DEFAULTS = {
    "size": {"shortest_edge": 4 * 28**2, "longest_edge": 1280 * 28**2},
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


def read_image_processor(config: Config, inventory: Inventory, published: dict[str, Any]) -> Config:
    """`published` holds the settings of Qwen's own release, for a checkpoint that has none."""
    files = open_side_files(inventory.checkpoint.name, inventory.checkpoint.commit)

    def read(name: str) -> Config:
        return Config(files.read_json(name) or {}, name, problems=config.problems)

    whole = read("processor_config.json")
    if whole.has("image_processor"):
        processor = whole.section("image_processor")
    elif files.has("preprocessor_config.json"):
        processor = read("preprocessor_config.json")
    else:
        message = "There is no preprocessor_config.json, so images are scaled as in Qwen's own release of this model."
        inventory.warnings.append(Problem("no_image_processor", message))
        processor = Config(published, problems=config.problems)

    for settings in (config, whole, processor):
        if find_own_code(files, settings.values, _AUTO_CLASSES):
            why = "a checkpoint's own code is never run. Pass --language-model-only, or remove the key from a copy"
            settings.refuse("auto_map", why, "custom_code")
    key = "image_processor_type" if processor.has("image_processor_type") else "feature_extractor_type"
    if processor.has(key) and not _QWEN_PROCESSOR.fullmatch(str(processor.values[key])):
        processor.refuse(key, "only Qwen2VLImageProcessor is computed. Pass --language-model-only")
    return processor.with_defaults(**_CLASS_DEFAULTS)
