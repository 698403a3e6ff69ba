"""A model's files, wherever they are."""

from __future__ import annotations

import errno
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quantserve.errors import CheckpointError, Problem

ReadInto = Callable[[int, memoryview], None]
"""Fills a buffer from an offset, or raises CheckpointError."""

MAX_JSON_BYTES = 100_000_000  # as in safetensors; the index of Qwen3.5-397B in NVFP4 takes 40 MB
DOWNLOAD_AGAIN = "Download or copy the checkpoint again."
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tiktoken.model", "tekken.json")
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # PEFT reads the first that is there

_SIDE_FILE = re.compile(
    r"(\w*config|params|special_tokens_map|added_tokens|vocab|chat_template|[\w.-]+\.index)"
    r"\.json|chat_template\.jinja|merges\.txt|additional_chat_templates/[\w -][\w. -]*\.jinja"
    r"|(modules|config_sentence_transformers|sentence_xlm-roberta_config|\d+_\w+/config)\.json"
)
_TAGGED_FLOATS = ({"__float__": "Infinity"}, {"__float__": "-Infinity"}, {"__float__": "NaN"})


class Files(ABC):
    @abstractmethod
    def names(self) -> list[str]:
        """The files at the top level, sorted."""

    @abstractmethod
    def size(self, name: str) -> int | None:
        """None if there is no such file."""

    @abstractmethod
    def open(self, name: str) -> AbstractContextManager[ReadInto]: ...

    def paths(self) -> list[str]:
        """Those in subfolders too, sorted."""
        return self.names()

    def has(self, name: str) -> bool:
        return self.size(name) is not None

    def may_exist(self, name: str) -> bool:
        """Whether the model has this file, even if it is one that is never downloaded."""
        return self.has(name)

    @property
    def listing_note(self) -> str:
        """To end a problem that rests on `may_exist`, if that had to guess."""
        return ""

    def read(self, name: str, offset: int, length: int) -> bytes:
        buffer = bytearray(length)
        if length:
            with self.open(name) as read_into:
                read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def read_json(self, name: str) -> dict[str, Any] | None:
        """The object in a file, or None if the file is absent. Any Unicode encoding will do, with or without a BOM."""
        size = self.size(name)
        if size is None:
            return None
        try:
            if size > MAX_JSON_BYTES:
                raise ValueError(f"it has {size:,} bytes, and the limit is {MAX_JSON_BYTES:,}")
            value = json.loads(self.read(name, 0, size), object_hook=_untagged)
            if not isinstance(value, dict):
                raise ValueError(f"it holds a {type(value).__name__}")
        except (ValueError, RecursionError) as error:
            message = f"{name} is not a valid JSON object ({error}). Correct it, or download it again."
            raise CheckpointError.of("invalid_config", message) from None
        return value


@dataclass(frozen=True)
class Snapshot:
    files: Files
    commit: str | None  # None for a folder
    warnings: list[Problem] = field(default_factory=list)


def adapter_weights(files: Files) -> str | None:
    """The file of a PEFT adapter's tensors, if these files hold one."""
    if not files.has(ADAPTER_CONFIG):
        return None
    return next(filter(files.has, ADAPTER_WEIGHTS), None)


def side_files_among(names: Collection[str]) -> list[str]:
    """What is downloaded besides weights. The tokenizer comes last, so a cache that has it has the others too."""
    tokenizers = {name for name in TOKENIZER_FILES if name in names}
    if "tokenizer.json" in tokenizers:  # the same vocabulary
        tokenizers.discard("tekken.json")
    return sorted(filter(_SIDE_FILE.fullmatch, names)) + sorted(tokenizers)


def is_source_fault(error: CheckpointError) -> bool:
    """Whether the hub or the store failed, which says nothing about the file that was being read."""
    return error.problems[0].code.startswith(("hub_", "store_"))


def _untagged(value: dict[str, Any]) -> dict[str, Any] | float:
    """transformers 5 writes the floats that JSON lacks as objects."""
    return float(value["__float__"]) if value in _TAGGED_FLOATS else value


@dataclass(frozen=True)
class LocalFiles(Files):
    folder: Path

    def names(self) -> list[str]:
        with self._explained(""):
            return sorted(name for name in os.listdir(self.folder) if self.has(name))

    def paths(self) -> list[str]:
        """One level down and no further, since any folder may be named by mistake."""
        inner = [str(path.relative_to(self.folder)) for path in self.folder.glob("[!.]*/*") if os.path.isfile(path)]
        return sorted(self.names() + inner)

    def size(self, name: str) -> int | None:
        path = self.folder / name
        with self._explained(name):
            return path.stat().st_size if path.is_file() else None

    @contextmanager
    def open(self, name: str) -> Iterator[ReadInto]:
        def read_into(offset: int, buffer: memoryview) -> None:
            while buffer:
                count = os.preadv(file.fileno(), [buffer[: 1 << 30]], offset)
                if count == 0:
                    raise CheckpointError.of("truncated_file", f"{name} ends early. {DOWNLOAD_AGAIN}")
                offset, buffer = offset + count, buffer[count:]

        with self._explained(name), open(self.folder / name, "rb", buffering=0) as file:
            yield read_into

    @contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = f"Let user {os.getuid()} read it." if error.errno == errno.EACCES else "Check the volume it is on."
            message = f"Cannot read {self.folder / name}: {error.strerror}. {remedy}"
            raise CheckpointError.of("unreadable_file", message) from None
