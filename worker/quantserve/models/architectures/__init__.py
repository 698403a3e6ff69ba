"""One file for each architecture, found by listing this package. Each has `NAMES`, `MODEL_TYPES` and `describe`."""

from __future__ import annotations

import importlib
import json
import pkgutil
import re
from types import ModuleType

from quantserve.errors import CheckpointError
from quantserve.models.describe.config import Config

# transformers saves the name of the model's class, which may be one that a trainer put around it.
_SHARDED = re.compile("^(FSDP)+")
_WRAPPERS = (
    "AutoModelForCausalLM",
    "DeepSpeedEngine",
    "DistributedDataParallel",
    "FullyShardedDataParallel",
    "OptimizedModule",
    "PeftModelForCausalLM",
)


def find_architecture(config: Config) -> ModuleType:
    """`model_type` decides, as in transformers. `architectures` tells a language model from, say, a classifier."""
    modules = [importlib.import_module(f"{__name__}.{entry.name}") for entry in pkgutil.iter_modules(__path__)]
    by_name = {name.lower(): module for module in modules for name in module.NAMES}
    by_type = {model_type: module for module in modules for model_type in module.MODEL_TYPES}
    choose_another = f"Choose a model that quantserve can run: {', '.join(module.NAMES[0] for module in modules)}."

    names = [name for name in config.items("architectures", str, []) if name not in _WRAPPERS]
    plain = [_SHARDED.sub("", name).lower() for name in names]
    named = [by_name[name] for name in plain if name in by_name]
    model_type = str(config.values.get("model_type") or "").lower()
    if names and not named:
        remedy = choose_another
        if model_type in by_type:
            override = json.dumps({"architectures": by_type[model_type].NAMES[:1]})
            remedy = f"If that is a trainer's name for the plain model, pass --hf-overrides '{override}'. {remedy}"
        raise _unsupported(f"names the architecture {', '.join(names)[:200]}. {remedy}")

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
