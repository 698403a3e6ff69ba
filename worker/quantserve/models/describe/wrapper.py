"""Checkpoints that hold a language model beside towers for images or audio."""

from __future__ import annotations

from quantserve.errors import Problem
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory

# Where transformers 5 keeps the language model, where it was published, and where it is when saved alone.
_PREFIXES = ("model.language_model", "language_model.model", "language_model", "model")


def wrapped_decoder(config: Config, inventory: Inventory) -> Decoder:
    """A config without a `text_config` is the language model's own. With one, the top level ties the head."""
    text = config
    if config.has("text_config"):
        tied = config.if_absent(tie_word_embeddings=True).flag("tie_word_embeddings")
        text = config.section("text_config").with_values(tie_word_embeddings=tied)
    prefix = next((each for each in _PREFIXES if inventory.holds(f"{each}.norm")), _PREFIXES[-1])
    head = inventory.first_held("lm_head", "language_model.lm_head")
    return Decoder(config=text, inventory=inventory, prefix=prefix, head_module=head)


def skip_modules(inventory: Inventory, *modules: str) -> None:
    """Each may stand at the top, as published, or under `model`."""
    for module in modules:
        inventory.skip(module)
        inventory.skip(f"model.{module}")


def leave_tower(inventory: Inventory, name: str, *modules: str) -> str:
    """Skip a vision tower that we do not run. Returns its name, for `ModelSpec.unserved_tower`."""
    skip_modules(inventory, *modules)
    if inventory.wants_vision:
        message = (
            f"quantserve does not run the {name} vision tower, so only text is served. "
            "Pass --language-model-only if that is what you want."
        )
        inventory.warnings.append(Problem("no_vision_tower", message))
    return name
