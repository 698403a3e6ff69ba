"""From what the user typed to a checkpoint."""

from __future__ import annotations

import os
import socket
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantserve.checkpoint.adapter import read_adapter
from quantserve.checkpoint.checkpoint import Checkpoint
from quantserve.checkpoint.files import Files, LocalFiles, Snapshot
from quantserve.checkpoint.gguf.choice import is_gguf
from quantserve.checkpoint.gguf.header import read_gguf_header
from quantserve.checkpoint.gguf.model import read_gguf_checkpoint
from quantserve.checkpoint.meta import read_meta_checkpoint
from quantserve.checkpoint.no_model import mistral_layout, no_config
from quantserve.checkpoint.overrides import apply_overrides, check_overrides
from quantserve.checkpoint.settings import read_quantization
from quantserve.checkpoint.shards import META_WEIGHTS, MISTRAL_WEIGHTS, read_tensors, weight_files
from quantserve.checkpoint.source import Source, local_source, parse_source, remote_source
from quantserve.checkpoint.unused_files import check_unused_files
from quantserve.errors import CheckpointError, Problem


def open_checkpoint(model: str, revision: str | None = None, overrides: dict[str, Any] | None = None) -> Checkpoint:
    """Read the config and headers of a folder, a GGUF file, or a model on the hub or in a store. Nothing is downloaded.

    Faults in single weight files are collected in `problems`; any other fault raises CheckpointError.
    """
    snapshot = open_files(model, revision)
    return _pinned(_read(model, parse_source(model), snapshot.files, overrides or {}), revision, snapshot)


def open_adapter(name: str, revision: str | None = None) -> Checkpoint:
    """As `open_checkpoint`, for a PEFT adapter. Any fault raises CheckpointError."""
    snapshot = open_files(name, revision)
    return _pinned(read_adapter(name, snapshot.files), revision, snapshot)


def _pinned(checkpoint: Checkpoint, revision: str | None, snapshot: Snapshot) -> Checkpoint:
    if snapshot.commit:
        checkpoint.revision = revision
        checkpoint.commit = snapshot.commit
    checkpoint.warnings += snapshot.warnings
    return checkpoint


def open_files(name: str, revision: str | None = None) -> Snapshot:
    """The files of a model or an adapter, to list and read, and the commit that they are of. Nothing is downloaded."""
    source = parse_source(name)
    if source.folder:
        return Snapshot(LocalFiles(source.folder), None)
    from quantserve.checkpoint.sources.snapshots import find_model

    return find_model(source, revision)


def fetch_checkpoint(checkpoint: Checkpoint, only: Collection[str] | None = None) -> list[Problem]:
    """Point a checkpoint at this machine's copy of its files, downloading them if need be. Returns new warnings.

    It may have been opened on another machine, so the copy is found by name and commit, and then compared.
    `only` names the weight files to download, if not all are needed.
    """
    if checkpoint.problems:
        raise CheckpointError(checkpoint.problems)
    name = checkpoint.name
    if checkpoint.commit is None:
        source, snapshot = _find_here(name)
    else:
        from quantserve.checkpoint.sources.snapshots import StageFiles, download_model

        source = remote_source(name)
        snapshot = download_model(source, checkpoint.revision, checkpoint.commit, only)
        if isinstance(snapshot.files, StageFiles):  # comparing would read the other stages' headers once more
            snapshot.files.check_sizes()
            checkpoint.files = snapshot.files
            return []
    if checkpoint.is_adapter:
        copy = read_adapter(name, snapshot.files)
    else:
        copy = _read(name, source, snapshot.files, checkpoint.overrides)
    copy.commit = snapshot.commit
    _check_copy(checkpoint, copy)
    checkpoint.files = copy.files
    known = {warning.code for warning in checkpoint.warnings}
    return [warning for warning in copy.warnings + snapshot.warnings if warning.code not in known]


def _find_here(name: str) -> tuple[Source, Snapshot]:
    source = local_source(name)
    if source is None or source.folder is None:
        path = Path(os.path.expanduser(name)).absolute()
        kind = "file" if is_gguf(name) else "folder"
        message = f"There is no {kind} {path} on {socket.gethostname()}. Put the model there on every machine."
        raise CheckpointError.of("model_not_found", message)
    return source, Snapshot(LocalFiles(source.folder), None)


def _check_copy(checkpoint: Checkpoint, copy: Checkpoint) -> None:
    if copy.problems:
        raise CheckpointError(copy.problems)
    # The fingerprint leaves out each tensor's file and offset, and the described weights hold on to those.
    if copy.tensors != checkpoint.tensors or copy.fingerprint != checkpoint.fingerprint:
        raise CheckpointError.of(
            "checkpoint_differs",
            f"The files of {checkpoint.name} on {socket.gethostname()} differ from those that the leader checked. "
            "Give every machine the same files, and leave them unchanged while the replica starts.",
        )


def side_files(model: str, revision: str | None = None) -> Path:
    """A folder with the model's config, tokenizer, template and preprocessor files.

    For a remote model, the folder's name is the commit. For a GGUF it is the folder that the file is in, whose other
    files may be another model's: see `Checkpoint.gguf_keys` and `read_gguf_keys`.
    """
    return open_side_files(model, revision).folder


def open_side_files(model: str, revision: str | None = None) -> LocalFiles:
    source = parse_source(model)
    if source.folder:
        return LocalFiles(source.folder)
    from quantserve.checkpoint.sources.snapshots import fetch_side_files

    return fetch_side_files(source, revision)


def read_gguf_keys(model: str, revision: str | None = None) -> Mapping[str, Any] | None:
    """The keys of the GGUF that this names, which need hold no weights, or None if it names something else."""
    files = open_files(model, revision).files
    parts = parse_source(model).gguf_parts(files)
    return read_gguf_header(files, parts[0]).keys if parts else None


def _read(name: str, source: Source, files: Files, overrides: dict[str, Any]) -> Checkpoint:
    if parts := source.gguf_parts(files):
        return read_gguf_checkpoint(name, files, parts, overrides)
    weights = weight_files(files)
    if META_WEIGHTS in weights:
        checkpoint = read_meta_checkpoint(name, files)
        return replace(checkpoint, config=apply_overrides(checkpoint.config, overrides), overrides=overrides)
    saved = files.read_json("config.json")
    if saved is None:
        raise no_config(name, files)
    if weights[0].startswith(MISTRAL_WEIGHTS) and files.has("params.json"):
        raise mistral_layout(weights[0])
    config = apply_overrides(saved, overrides)
    contents = read_tensors(files)
    return Checkpoint(
        name=name,
        files=files,
        config=config,
        overrides=overrides,
        quantization=read_quantization(files, config),
        tensors=contents.tensors,
        problems=contents.problems + check_unused_files(files, config),
        warnings=contents.warnings + check_overrides(saved, overrides),
        unreadable=contents.unreadable,
    )
