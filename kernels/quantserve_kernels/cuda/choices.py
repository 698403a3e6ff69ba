"""What earlier starts measured, kept on disk for each device and version."""

from __future__ import annotations

import hashlib
import json
import logging
import os
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

import torch
import triton

from quantserve_kernels.cuda.gpu import Gpu

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    method: str
    slowdown: float  # its time over an unquantized product's, or for a layout, Humming's over ours


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "quantserve" / "kernels"


def choices_file(gpu: Gpu, *circumstances: str) -> Path:
    """`circumstances` are whatever else changes the candidates."""
    facts = gpu.name, str(gpu.processors), torch.__version__, triton.__version__, _our_version(), *circumstances
    digest = hashlib.sha256(" ".join(facts).encode())
    return cache_folder() / f"{digest.hexdigest()[:16]}.json"


@cache
def _our_version() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def read_choices(path: Path) -> dict[str, Choice]:
    try:
        stored = json.loads(path.read_text())
        return {key: Choice(str(value["method"]), float(value["slowdown"])) for key, value in stored.items()}
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        return {}  # absent or damaged: measure again


def write_choices(path: Path, choices: dict[str, Choice]) -> None:
    """Adds to the file. Ranks may write at once; each leaves it whole."""
    merged = {key: asdict(choice) for key, choice in (read_choices(path) | choices).items()}
    draft = path.with_suffix(f".{os.urandom(4).hex()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(merged, indent=1))
        draft.replace(path)
    except OSError as error:
        log.warning("Kernel choices will be measured again at the next start (%s). Set XDG_CACHE_HOME.", error)
