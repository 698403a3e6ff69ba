"""Write a checkpoint's folder a shard at a time, so that it appears whole or not at all."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from quantserve.checkpoint.sources.address import SERVICES
from quantserve.errors import OptionError, QuantServeError

_SHARD_BYTES = 1 << 30  # a shard waits in memory until it is full
_SIDE_FILES = ("*.json", "*.jinja", "*.model", "*.py", "*.txt", "LICENSE*", "NOTICE*", "additional_chat_templates/*")
_ABOUT_OLD_WEIGHTS = (".index.json", "params.json", "adapter_config.json")
_OF_TOKENIZER = re.compile(
    r"(tokenizer\w*|tiktoken|tekken|vocab|merges|special_tokens_map|added_tokens|chat_template)\.\w+"
    r"|additional_chat_templates/.*"
)


class Draft:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._waiting: dict[str, Tensor] = {}
        self._waiting_bytes = 0
        self._shards: list[list[str]] = []
        self._total_bytes = 0

    def add(self, name: str, tensor: Tensor) -> None:
        if self._waiting and self._waiting_bytes + tensor.nbytes > _SHARD_BYTES:
            self._save_shard()
        self._waiting[name] = tensor.cpu().contiguous()
        self._waiting_bytes += tensor.nbytes

    def finish(self, config: dict[str, Any], side_files: Path, other_tokenizer: Path | None) -> None:
        """config.json comes last: without it, nothing takes what a killed run left for a model."""
        self._save_shard()
        self._name_shards()
        files = _side_files(side_files)
        if other_tokenizer:
            files = {name: path for name, path in files.items() if not _OF_TOKENIZER.fullmatch(name)}
            others = _side_files(other_tokenizer)
            files |= {name: path for name, path in others.items() if _OF_TOKENIZER.fullmatch(name)}
        for name, path in files.items():
            (self._folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, self._folder / name)
        self._write_json("config.json", config)
        for path in self._folder.rglob("*"):
            if path.is_file():
                with path.open("rb") as file:
                    os.fsync(file.fileno())

    def _save_shard(self) -> None:
        self._shards.append(list(self._waiting))
        path = self._folder / str(len(self._shards))
        save_file(self._waiting, path, metadata={"format": "pt"})
        path.chmod(self._folder.stat().st_mode & 0o666)  # the library lets only the owner read it
        self._total_bytes += self._waiting_bytes
        self._waiting = {}
        self._waiting_bytes = 0

    def _name_shards(self) -> None:
        count = len(self._shards)
        if count == 1:
            (self._folder / "1").rename(self._folder / "model.safetensors")
            return
        files: dict[str, str] = {}
        for number, names in enumerate(self._shards, 1):
            file = f"model-{number:05}-of-{count:05}.safetensors"
            (self._folder / str(number)).rename(self._folder / file)
            files |= dict.fromkeys(names, file)
        index = {"metadata": {"total_size": self._total_bytes}, "weight_map": files}
        self._write_json("model.safetensors.index.json", index)

    def _write_json(self, name: str, value: dict[str, Any]) -> None:
        (self._folder / name).write_text(json.dumps(value, indent=2) + "\n")


def _side_files(folder: Path) -> dict[str, Path]:
    return {
        str(path.relative_to(folder)): path
        for pattern in _SIDE_FILES
        for path in folder.glob(pattern)
        if path.is_file() and path.name != "config.json" and not path.name.endswith(_ABOUT_OLD_WEIGHTS)
    }


@contextmanager
def new_folder(folder: Path) -> Iterator[Draft]:
    """A hidden folder beside it, which takes its name at the end. A rename replaces nothing but an empty folder."""
    if folder.parts[:1] in [(f"{scheme}:",) for scheme in SERVICES]:  # a Path has lost the URL's second slash
        raise OptionError("quantize writes only to this machine. Name a folder, and upload that to the store.")
    target = folder.resolve()
    draft = target.parent / f".{target.name[:50]}.{os.urandom(4).hex()}.partial"
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise OptionError(f"{folder} exists already, and quantize never overwrites. Name a new folder.")
        if target.is_mount() or target == Path.cwd():
            raise OptionError(f"{folder} is a mount point or the working folder. Name a new folder inside it.")
        draft.mkdir(parents=True)
        try:
            yield Draft(draft)
            draft.rename(target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        raise QuantServeError(f"Cannot write {folder}: {error}. Free some space, or name another folder.") from None
