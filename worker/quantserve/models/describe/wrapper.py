"""Checkpoints that hold a language model beside towers for images or audio."""

from __future__ import annotations

from quantserve.errors import Problem
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory

# Where transformers 5 keeps the language model, where it was published, and where it is when saved alone.
_PREFIXES = ("model.language_model", "language_model.model", "language_model", "model")


def wrapped_decoder(config: Config, inventory: Inventory, *, tied_by_default: bool = True) -> Decoder:
    """A config without a `text_config` is the language model's own. With one, copies at the top count for nothing."""
    text = config
    if config.has("text_config"):
        text = config.section("text_config")
        if tied_by_default:
            inner = text.flag("tie_word_embeddings", True)
            tied = config.if_absent(tie_word_embeddings=inner).flag("tie_word_embeddings")
        else:  # Qwen has said it at either level
            tied = config.flag("tie_word_embeddings") or text.flag("tie_word_embeddings")
        text = text.with_values(tie_word_embeddings=tied)
    head = inventory.first_held("lm_head", "language_model.lm_head")
    return Decoder(config=text, inventory=inventory, prefix=_text_prefix(inventory), head_module=head)


def _text_prefix(inventory: Inventory) -> str:
    for prefix in _PREFIXES:
        if inventory.holds(f"{prefix}.norm") or inventory.holds(f"{prefix}.embed_tokens"):
            return prefix
    return _PREFIXES[-1]


def find_module(inventory: Inventory, module: str) -> str:
    """A tower may stand under `model`, or at the top, as most were published."""
    return inventory.first_held(f"model.{module}", module)


def tower_is_wanted(config: Config, inventory: Inventory, tower: str, *others: str) -> bool:
    """If it is not, it is knowingly skipped, and so are the other modules that serve it."""
    held = inventory.holds(find_module(inventory, tower))
    described = config.has("vision_config")
    if inventory.wants_vision and held and described:
        return True
    if held or described:
        cause = "config.json has no vision_config" if held else "The checkpoint holds no vision weights"
        _warn_of_text_only(inventory, cause)
    skip_modules(inventory, tower, *others)
    return False


def skip_modules(inventory: Inventory, *modules: str) -> None:
    for module in modules:
        inventory.skip(module)
        inventory.skip(f"model.{module}")


def leave_tower(inventory: Inventory, name: str, *modules: str) -> str:
    """Skip a vision tower that we do not run. Returns its name, for `ModelSpec.unserved_tower`."""
    skip_modules(inventory, *modules)
    _warn_of_text_only(inventory, f"quantserve does not run the {name} vision tower")
    return name


def _warn_of_text_only(inventory: Inventory, cause: str) -> None:
    if inventory.wants_vision:
        message = f"{cause}, so only text is served. Pass --language-model-only if that is what you want."
        inventory.warnings.append(Problem("no_vision_tower", message))
