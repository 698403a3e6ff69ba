"""One file for each family, found by listing this package.

Each has `ARCHITECTURES`, its values of `general.architecture`, and `read`, which gives a config and the tensors' names.
"""

from __future__ import annotations

import importlib
import pkgutil
from types import ModuleType

from quantserve.errors import CheckpointError


def all_families() -> dict[str, ModuleType]:
    modules = [importlib.import_module(f"{__name__}.{entry.name}") for entry in pkgutil.iter_modules(__path__)]
    return {architecture: module for module in modules for architecture in module.ARCHITECTURES}


def find_family(architecture: object) -> ModuleType:
    families = all_families()
    if isinstance(architecture, str) and architecture in families:
        return families[architecture]
    message = (
        f"The GGUF file's general.architecture is {architecture!r:.80}, which quantserve does not run. "
        f"Choose a model of one of these: {', '.join(sorted(families))}."
    )
    raise CheckpointError.of("unsupported_architecture", message)
