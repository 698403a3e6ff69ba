"""From an entry of the file to an adapter whose files are on the leader's machine."""

from __future__ import annotations

import hashlib

from quantserve.checkpoint import Checkpoint, open_adapter, side_files
from quantserve.checkpoint.files import ADAPTER_CONFIG
from quantserve.errors import CheckpointError
from quantserve.plan.adapter_text import digest_of_text_files
from quantserve.replica.adapters.wanted import Wanted

_READ_BYTES = 1 << 22


def open_wanted(wanted: Wanted, found_before: str | None) -> tuple[Checkpoint, str]:
    """Its headers, and its version: a commit, a store's digest, or a digest of all that is read from a folder."""
    pinned = wanted.version or found_before  # which has been reported, so a retry must not find another
    checkpoint = open_adapter(wanted.source, pinned or wanted.revision)
    version = checkpoint.commit or _digest_of_folder(checkpoint)
    if pinned not in (None, version):
        message = (
            f"Its files have changed since version {pinned:.64} was pinned. "
            "Put them back, or save the new ones in a folder of their own and name that."
        )
        raise CheckpointError.of("adapter_changed", message)
    return checkpoint, version


def _digest_of_folder(checkpoint: Checkpoint) -> str:
    digest = hashlib.sha256(digest_of_text_files(side_files(checkpoint.name)))
    for name in sorted({ADAPTER_CONFIG, *(tensor.file for tensor in checkpoint.tensors.values())}):
        size = checkpoint.files.size(name) or 0
        for start in range(0, size, _READ_BYTES):
            digest.update(checkpoint.files.read(name, start, min(_READ_BYTES, size - start)))
    return digest.hexdigest()[:40]
