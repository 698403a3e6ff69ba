"""Tell whether a rank's files and code are still those that a kept reference was computed from."""

from __future__ import annotations

import hashlib
from functools import cache
from pathlib import Path

import numpy as np
import torch

import quantserve_kernels
from quantserve.checkpoint import Checkpoint
from quantserve.checkpoint.files import LocalFiles


def stamp_of(checkpoint: Checkpoint) -> str | None:
    """None if it cannot be told.

    A fingerprint only samples the weights, and for a hub model trusts the commit. Any write to a file moves its
    change time, which unlike its modification time no program can set back.
    """
    if not isinstance(checkpoint.files, LocalFiles):
        return None
    try:
        digest = hashlib.sha256(_code_digest())
        names = {info.file for info in checkpoint.tensors.values()}
        if checkpoint.commit:  # other stages' files may not be here
            names = set(filter(checkpoint.files.has, names))
        for name in sorted(names):
            status = (checkpoint.files.folder / name).stat()
            digest.update(repr((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    except OSError:
        return None
    return digest.hexdigest()


@cache
def _code_digest() -> bytes:
    """Of the source itself, since a version's number stays the same while a checkout changes."""
    digest = hashlib.sha256(f"{torch.__version__} {np.__version__}".encode())
    for root in (Path(__file__).parents[1], Path(quantserve_kernels.__path__[0])):
        sources = sorted(root.rglob("*.py"))
        if not sources:
            raise FileNotFoundError(f"{root.name} is installed without its source")
        for source in sources:
            digest.update(repr(str(source.relative_to(root))).encode())
            digest.update(hashlib.sha256(source.read_bytes()).digest())
    return digest.digest()
