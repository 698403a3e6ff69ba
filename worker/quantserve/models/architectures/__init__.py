"""One file for each architecture, found by listing this package. Each has `NAMES`, `MODEL_TYPES` and `describe`."""

from __future__ import annotations

import importlib
import pkgutil
from types import ModuleType

from quantserve.errors import CheckpointError
from quantserve.models.describe.config import Config


def find_architecture(config: Config) -> ModuleType:
    """`model_type` decides, as in transformers. `architectures` tells a language model from, say, a classifier."""
    modules = [importlib.import_module(f"{__name__}.{entry.name}") for entry in pkgutil.iter_modules(__path__)]
    by_name = {name.lower(): module for module in modules for name in module.NAMES}
    by_type = {model_type: module for module in modules for model_type in module.MODEL_TYPES}
    choose_another = f"Choose a model that quantserve can run: {', '.join(module.NAMES[0] for module in modules)}."

    names = config.items("architectures", str, [])
    named = [by_name[name.lower()] for name in names if name.lower() in by_name]
    if names and not named:
        raise _unsupported(f"names the architecture {', '.join(names)[:200]}. {choose_another}")

    model_type = str(config.values.get("model_type") or "").lower()
    if model_type in by_type:
        return by_type[model_type]
    if model_type and named:
        raise _unsupported(
            f"has the model_type {model_type!r:.80}, which decides what is computed, whatever architectures says. "
            f"If this is a plain {named[0].NAMES[0]}, set model_type to {named[0].MODEL_TYPES[0]!r}. {choose_another}"
        )
    if model_type:
        raise _unsupported(f"has the model_type {model_type!r:.80}. {choose_another}")
    if not named:
        raise _unsupported(f"names neither an architecture nor a model_type. {choose_another}")
    return named[0]


def _unsupported(what: str) -> CheckpointError:
    return CheckpointError.of("unsupported_architecture", f"config.json {what}")
