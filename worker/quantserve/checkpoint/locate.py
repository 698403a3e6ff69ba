"""From what the user typed to a checkpoint."""

from __future__ import annotations

import os
import socket
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantserve.checkpoint.checkpoint import Checkpoint
from quantserve.checkpoint.files import Files, LocalFiles
from quantserve.checkpoint.gguf.choice import is_gguf
from quantserve.checkpoint.gguf.header import read_gguf_header
from quantserve.checkpoint.gguf.model import read_gguf_checkpoint
from quantserve.checkpoint.meta import read_meta_checkpoint
from quantserve.checkpoint.no_model import mistral_layout, no_config
from quantserve.checkpoint.overrides import apply_overrides, check_overrides
from quantserve.checkpoint.settings import read_quantization
from quantserve.checkpoint.shards import META_WEIGHTS, MISTRAL_WEIGHTS, read_tensors, weight_files
from quantserve.checkpoint.source import Source, hub_source, local_source, parse_source
from quantserve.checkpoint.unused_files import check_unused_files
from quantserve.errors import CheckpointError, Problem


def open_checkpoint(model: str, revision: str | None = None, overrides: dict[str, Any] | None = None) -> Checkpoint:
    """Read the config and headers of a folder, GGUF file or hub model. Nothing is downloaded.

    Faults in single weight files are collected in `problems`; any other fault raises CheckpointError.
    """
    source = parse_source(model)
    if source.folder:
        return _read(model, source, LocalFiles(source.folder), overrides or {})
    from quantserve.checkpoint.hub import find_model

    snapshot = find_model(source, revision)
    checkpoint = _read(model, source, snapshot.files, overrides or {})
    checkpoint.revision = revision
    checkpoint.commit = snapshot.commit
    checkpoint.warnings += snapshot.warnings
    return checkpoint


def fetch_checkpoint(checkpoint: Checkpoint) -> list[Problem]:
    """Point a checkpoint at this machine's copy of its files, downloading them if need be. Returns new warnings.

    It may have been opened on another machine, so the copy is found by name and commit, and then compared.
    """
    if checkpoint.problems:
        raise CheckpointError(checkpoint.problems)
    copy = _open_copy(checkpoint)
    if copy.problems:
        raise CheckpointError(copy.problems)
    # The fingerprint leaves out each tensor's file and offset, and the described weights hold on to those.
    if copy.tensors != checkpoint.tensors or copy.fingerprint != checkpoint.fingerprint:
        raise CheckpointError.of(
            "checkpoint_differs",
            f"The files of {checkpoint.name} on {socket.gethostname()} differ from those that the leader checked. "
            "Give every machine the same files, and leave them unchanged while the replica starts.",
        )
    checkpoint.files = copy.files
    known = {warning.code for warning in checkpoint.warnings}
    return [warning for warning in copy.warnings if warning.code not in known]


def _open_copy(checkpoint: Checkpoint) -> Checkpoint:
    name = checkpoint.name
    if checkpoint.commit is None:
        source = local_source(name)
        if source is None or source.folder is None:
            path = Path(os.path.expanduser(name)).absolute()
            kind = "file" if is_gguf(name) else "folder"
            message = f"There is no {kind} {path} on {socket.gethostname()}. Put the model there on every machine."
            raise CheckpointError.of("model_not_found", message)
        return _read(name, source, LocalFiles(source.folder), checkpoint.overrides)
    from quantserve.checkpoint.hub import download_model

    source = hub_source(name)
    snapshot = download_model(source, checkpoint.revision, checkpoint.commit)
    copy = _read(name, source, snapshot.files, checkpoint.overrides)
    copy.commit = snapshot.commit
    copy.warnings += snapshot.warnings
    return copy


def side_files(model: str, revision: str | None = None) -> Path:
    """A folder with the model's config, tokenizer, template and preprocessor files.

    For a hub model, the folder's name is the commit. For a GGUF it is the folder that the file is in, whose other
    files may be another model's: see `Checkpoint.gguf_keys` and `read_gguf_keys`.
    """
    return open_side_files(model, revision).folder


def open_side_files(model: str, revision: str | None = None) -> LocalFiles:
    source = parse_source(model)
    if source.folder:
        return LocalFiles(source.folder)
    from quantserve.checkpoint.hub import fetch_side_files

    return fetch_side_files(source, revision)


def read_gguf_keys(model: str, revision: str | None = None) -> Mapping[str, Any] | None:
    """The keys of the GGUF that this names, which need hold no weights, or None if it names something else."""
    source = parse_source(model)
    if source.folder:
        files: Files = LocalFiles(source.folder)
    else:
        from quantserve.checkpoint.hub import find_model

        files = find_model(source, revision).files
    parts = source.gguf_parts(files)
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
