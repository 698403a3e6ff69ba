"""Kimi K2.5: DeepSeek-V3 beside a vision tower that we do not run."""

from dataclasses import replace

from quantserve.models.architectures import deepseek_v3
from quantserve.models.describe.config import Config
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.wrapper import leave_tower, wrapped_decoder

NAMES = ("KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration")
MODEL_TYPES = ("kimi_k25",)


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    config.section("text_config").choice("model_type", deepseek_v3.MODEL_TYPES, "unsupported_architecture")
    decoder = wrapped_decoder(config, inventory)
    if inventory.holds(f"{decoder.prefix}.blocks"):  # transformers gives them the tower's name when it saves
        decoder = replace(decoder, layers_name="blocks")
    model = deepseek_v3.describe_deepseek(decoder)
    return replace(model, unserved_tower=leave_tower(inventory, "MoonViT", "vision_tower", "mm_projector"))
