"""One file for each architecture, found by listing this package. Each has `NAMES` and `describe`."""

from __future__ import annotations

import importlib
import pkgutil
from types import ModuleType

from quantserve.errors import CheckpointError
from quantserve.models.spec.config import Config


def find_architecture(config: Config) -> ModuleType:
    """The module whose `NAMES` has the config's architecture or, if it names none, its model type."""
    modules = [importlib.import_module(f"{__name__}.{entry.name}") for entry in pkgutil.iter_modules(__path__)]
    named = config.items("architectures", str, []) or [str(config.values.get("model_type") or "")]
    for module in modules:
        if {name.lower() for name in named} & {name.lower() for name in module.NAMES}:
            return module
    what = f"the architecture {', '.join(named)[:200]}" if any(named) else "neither an architecture nor a model_type"
    supported = ", ".join(module.NAMES[0] for module in modules)
    raise CheckpointError.of(
        "unsupported_architecture", f"config.json names {what}. Choose a model that quantserve can run: {supported}."
    )
