"""The model cache. It has huggingface_hub's layout for every source, so `hf cache` lists and removes what is in it."""

from __future__ import annotations

import errno
import json
import logging
import re
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock, FileLock
from huggingface_hub import constants

from quantserve.checkpoint.files import LocalFiles, side_files_among
from quantserve.errors import CheckpointError

logger = logging.getLogger(__name__)

COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class CachedFiles(LocalFiles):
    """The part of a commit that was downloaded."""

    listing: frozenset[str] | None  # of the whole commit; None in a cache that something else filled

    def paths(self) -> list[str]:
        """Of the whole commit, so that a tag names the same GGUF whichever others are cached."""
        return super().paths() if self.listing is None else sorted(self.listing)

    def may_exist(self, name: str) -> bool:
        return self.listing is None or name in self.listing

    @property
    def listing_note(self) -> str:
        if self.listing is not None:
            return ""
        return f" If the repository has no such file, start once with the hub in reach, or serve {self.folder}."

    @property
    def is_complete(self) -> bool:
        """Whether it is known to have every side file."""
        return self.listing is not None and all(map(self.has, side_files_among(self.listing)))


@dataclass(frozen=True)
class Cache:
    """One repository's corner of the cache, and the revision that was asked for."""

    repo: str
    revision: str

    @property
    def is_pinned(self) -> bool:
        return bool(COMMIT.fullmatch(self.revision))

    @property
    def blobs(self) -> Path:
        return self._root / "blobs"

    def folder(self, commit: str) -> Path:
        return self._root / "snapshots" / commit

    def lock(self, blob: str, timeout: float = -1) -> BaseFileLock:
        """The one that huggingface_hub holds while it downloads that blob."""
        return FileLock(self._root.parent / ".locks" / self._root.name / f"{blob}.lock", timeout=timeout, mode=0o664)

    def snapshot(self) -> CachedFiles | None:
        """What the revision last stood for. It may lack files."""
        with suppress(OSError, ValueError):
            commit = self.revision if self.is_pinned else self._ref.read_text().strip()
            if COMMIT.fullmatch(commit) and self.folder(commit).is_dir():
                return CachedFiles(self.folder(commit), self._read_listing(commit))
        return None

    def missing(self, commit: str, names: list[str]) -> list[str]:
        """Those that are still to be downloaded. It makes the folder for them."""
        folder = self.folder(commit)
        folder.mkdir(parents=True, exist_ok=True)
        return [name for name in names if not (folder / name).is_file()]

    def remove_abandoned(self, resumable: Collection[str] = ()) -> None:
        """A download that was killed leaves its part. A live one holds its blob's lock."""
        for part in self.blobs.glob("*.incomplete"):
            blob = part.name.partition(".")[0]
            if blob not in resumable:
                with suppress(OSError), self.lock(blob, timeout=0):
                    part.unlink()

    def check_room(self, model: str, needed: int) -> None:
        free = shutil.disk_usage(self._root).free
        if needed > free:
            raise CheckpointError.of(*_disk_full(model, f"{needed / 1e9:.1f} GB needed, {free / 1e9:.1f} free"))

    def point_to(self, commit: str) -> None:
        """Record what the revision stands for, for a start without the source."""
        cached = self.snapshot()
        if self.is_pinned or (cached and cached.folder == self.folder(commit)):
            return
        self._write(self._ref, commit)

    def save_listing(self, commit: str, names: Collection[str]) -> None:
        """Record which files the commit has, so that a start without the source knows what was left there."""
        if self._read_listing(commit) is None:
            self._write(self._root / "listings" / commit, json.dumps(sorted(names)))

    def _read_listing(self, commit: str) -> frozenset[str] | None:
        with suppress(OSError, ValueError):
            return frozenset(json.loads((self._root / "listings" / commit).read_text()))
        return None

    def _write(self, path: Path, text: str) -> None:
        """Whole or not at all. A read-only cache is left alone."""
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = self._root / f"draft-{uuid.uuid4().hex}"
            draft.write_text(text)
            draft.replace(path)

    @property
    def _root(self) -> Path:
        return Path(constants.HF_HUB_CACHE).expanduser().absolute() / f"models--{self.repo.replace('/', '--')}"

    @property
    def _ref(self) -> Path:
        if ".." in self.revision or self.revision.startswith("/"):
            raise CheckpointError.of("revision_not_found", f"{self.revision!r} is not a branch, tag or commit.")
        return self._root / "refs" / self.revision


def announced(names: list[str], sizes: dict[str, int]) -> Iterator[str]:
    """The names, each logged as its download begins, so that a pod's log shows progress."""
    for number, name in enumerate(names, 1):
        logger.info("Downloading %s (%d of %d, %.1f MB)", name, number, len(names), sizes[name] / 1e6)
        yield name


def is_disk_full(error: BaseException) -> bool:
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left on device" in str(error)


def cannot_write(model: str, error: BaseException) -> tuple[str, str]:
    if is_disk_full(error):
        return _disk_full(model, "no space is left")
    return "cache_not_writable", f"Cannot download {model}: {error}. Point HF_HUB_CACHE at a writable folder."


def _disk_full(model: str, detail: str) -> tuple[str, str]:
    return "disk_full", (
        f"The disk under {constants.HF_HUB_CACHE} is too full to download {model}: {detail}. "
        "Free some space, enlarge the volume, or point HF_HUB_CACHE elsewhere."
    )
