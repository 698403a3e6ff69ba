"""Mistral 3: one of Mistral's language models beside a Pixtral tower that we do not run."""

from dataclasses import replace

from quantserve.models.architectures.ministral3 import describe_ministral3
from quantserve.models.architectures.mistral import describe_mistral
from quantserve.models.architectures.mistral4 import describe_mistral4
from quantserve.models.describe.config import Config
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.wrapper import leave_tower, wrapped_decoder

NAMES = ("Mistral3ForConditionalGeneration",)
MODEL_TYPES = ("mistral3",)

_LANGUAGE_MODELS = {"mistral": describe_mistral, "ministral3": describe_ministral3, "mistral4": describe_mistral4}


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    kind = config.section("text_config").choice("model_type", tuple(_LANGUAGE_MODELS), "unsupported_architecture")
    model = _LANGUAGE_MODELS[kind](wrapped_decoder(config, inventory))
    return replace(model, unserved_tower=leave_tower(inventory, "Pixtral", "vision_tower", "multi_modal_projector"))
