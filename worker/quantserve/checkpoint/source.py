"""What the user typed as a model: a folder, a GGUF file, a hub id or a store's URL, and perhaps a tag after a colon."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from quantserve.checkpoint.files import Files, LocalFiles, adapter_weights, is_source_fault
from quantserve.checkpoint.gguf.choice import choose_model, find_models, is_choice, is_gguf, parts_of
from quantserve.checkpoint.gguf.header import MAGIC
from quantserve.checkpoint.shards import weight_files
from quantserve.checkpoint.sources.address import SERVICES, Address
from quantserve.errors import CheckpointError

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class Source:
    place: str  # a hub id, a path or a URL, as typed and without the tag
    folder: Path | None = None  # only on this machine
    address: Address | None = None  # only in an object store
    tag: str | None = None  # chooses among GGUF files: a quantization, or a file's name
    is_file: bool = False  # the user gave the path of the file that is the tag

    def gguf_parts(self, files: Files) -> list[str]:
        """The GGUF files that are meant, present or not. Empty for any other kind of checkpoint."""
        if self.tag and self.is_file:
            return parts_of(self.tag)
        if self.tag is None and not _holds_only_gguf(files):
            return []
        return choose_model(files.paths(), self.tag, self.place)

    def weight_files(self, files: Files) -> list[str]:
        """A model's, present or not, and a PEFT adapter's."""
        adapter = [file] if (file := adapter_weights(files)) else []
        try:
            return self.gguf_parts(files) or weight_files(files) + adapter
        except CheckpointError as error:
            if is_source_fault(error) or not adapter:
                raise
            return adapter


def parse_source(model: str) -> Source:
    return local_source(model) or remote_source(model)


def remote_source(model: str) -> Source:
    return _store_source(model) if _is_store_url(model) else hub_source(model)


def _is_store_url(model: str) -> bool:
    return model.startswith(tuple(f"{scheme}://" for scheme in SERVICES))


def _store_source(url: str) -> Source:
    """Keys often hold colons, as times do. So only a quantization or a GGUF's name after one is a tag."""
    place, _, tag = url.rpartition(":")
    if "/" not in tag and not {"?", "@"} & set(tag) and _is_tag(tag) and is_choice(tag):
        return Source(place=place, address=Address.parse(place), tag=tag)
    address = Address.parse(url)
    folder, _, file = address.prefix.rpartition("/")
    if is_gguf(file) and not url.endswith("/"):
        return Source(place=url, address=replace(address, prefix=folder), tag=file, is_file=True)
    return Source(place=url, address=address)


def hub_source(model: str) -> Source:
    place, colon, tag = model.partition(":")
    if is_gguf(place) and not colon:
        message = f"Model {model!r} not found: there is no such file. For one on the hub, write OWNER/NAME:FILE.gguf."
        raise CheckpointError.of("model_not_found", message)
    if not _HUB_ID.fullmatch(place) or (colon and not _is_tag(tag)):
        message = (
            f"Model {model!r} not found: there is no such folder. "
            "Check the path, or give a hub id (ORG/NAME, or ORG/NAME:Q4_K_M for a GGUF) "
            "or a URL that starts with s3://, gs:// or az://."
        )
        raise CheckpointError.of("model_not_found", message)
    return Source(place=place, tag=tag or None)


def local_source(model: str) -> Source | None:
    """None if nothing on this machine has that name."""
    path = os.path.expanduser(model)
    if os.path.isdir(path):
        return Source(place=model, folder=Path(path).absolute())
    if os.path.exists(path):
        file = Path(path).absolute()  # links are not followed: in the hub's cache only they have the parts' names
        if not _is_gguf_file(file):
            message = f"{model} is a file, and not a GGUF. Name the folder that holds config.json."
            raise CheckpointError.of("model_not_found", message)
        return Source(place=model, folder=file.parent, tag=file.name, is_file=True)
    place, _, tag = model.rpartition(":")
    folder = os.path.expanduser(place)
    if _is_tag(tag) and os.path.isdir(folder):
        return Source(place=place, folder=Path(folder).absolute(), tag=tag)
    return None


def _is_tag(tag: str) -> bool:
    return tag.isprintable() and len(tag) <= 255 and not {"", ".", ".."} & set(tag.split("/"))


def _is_gguf_file(file: Path) -> bool:
    """Ollama's files are named by their hashes."""
    files = LocalFiles(file.parent)
    size = files.size(file.name)
    if size is None:
        return False
    return is_gguf(file.name) or files.read(file.name, 0, min(size, len(MAGIC))) == MAGIC


def _holds_only_gguf(files: Files) -> bool:
    """Any other weights come first. An index that lists absent files is only left over from the conversion."""
    try:
        if any(map(files.has, weight_files(files))):
            return False
    except CheckpointError as error:
        if is_source_fault(error):
            raise
    paths = files.paths()
    return bool(find_models(paths)) and not any(path.endswith(".safetensors") for path in paths)
