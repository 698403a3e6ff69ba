"""The optional kernel libraries, which `pip install 'quantserve[gpu-libraries]'` brings."""

from __future__ import annotations

import importlib.metadata
import os
from contextlib import suppress

from quantserve_kernels.cuda.choices import cache_folder
from quantserve_kernels.cuda.gpu import INTERPRETED, Gpu
from quantserve_kernels.cuda.guard import Guard

_DISTRIBUTIONS = {"humming": "humming-kernels", "flashinfer": "flashinfer-python"}
# They would compile into the home folder, which a pod cannot write.
_FOLDER_SETTINGS = {
    "humming": {"HUMMING_CACHE_DIR": "cache", "HUMMING_TMP_DIR": "tmp"},
    "flashinfer": {"FLASHINFER_WORKSPACE_BASE": ""},
}


def find_libraries(gpu: Gpu, guard: Guard) -> dict[str, str]:
    """The version of each that is installed and may be tried. Nothing is imported yet."""
    found = {}
    for name, distribution in _DISTRIBUTIONS.items():
        if gpu.device.type == "cuda" and not INTERPRETED and guard.allows(name):
            with suppress(importlib.metadata.PackageNotFoundError):
                found[name] = importlib.metadata.version(distribution)
    return found


def give_folders(name: str) -> None:
    """Call before importing a library."""
    for setting, folder in _FOLDER_SETTINGS[name].items():
        if setting not in os.environ:
            path = cache_folder() / name / folder
            path.mkdir(parents=True, exist_ok=True)
            os.environ[setting] = str(path)
