"""Models on the Hugging Face hub. Its own client supplies tokens, mirrors, proxies, locks and the cache's layout."""

from __future__ import annotations

import json
import logging
import re
import shutil
import uuid
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from filelock import FileLock
from huggingface_hub import HfApi, constants, hf_hub_download, hf_hub_url
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from quantserve.checkpoint.files import TOKENIZER_FILES, Files, LocalFiles, ReadInto
from quantserve.checkpoint.hub_errors import disk_full, explained
from quantserve.checkpoint.hub_retry import retried
from quantserve.checkpoint.source import Source
from quantserve.errors import CheckpointError, Problem

logger = logging.getLogger(__name__)

_COMMIT = re.compile(r"[0-9a-f]{40}")
_SIDE_FILE = re.compile(
    r"(\w*config|params|special_tokens_map|added_tokens|vocab|chat_template|[\w.-]+\.index)"
    r"\.json|chat_template\.jinja|merges\.txt|additional_chat_templates/[\w -][\w. -]*\.jinja"
)
_TIMEOUT = 20.0
_TIMEOUT_WHEN_CACHED = 3.0


@dataclass(frozen=True)
class Snapshot:
    files: Files
    commit: str
    warnings: list[Problem] = field(default_factory=list)


@dataclass(frozen=True)
class HubFiles(Files):
    """One commit's files, read by range requests."""

    repo: str
    commit: str
    sizes: dict[str, int]

    def names(self) -> list[str]:
        return sorted(name for name in self.sizes if "/" not in name)

    def paths(self) -> list[str]:
        return sorted(self.sizes)

    def size(self, name: str) -> int | None:
        return self.sizes.get(name)

    @contextmanager
    def open(self, name: str) -> Iterator[ReadInto]:
        def read_into(offset: int, buffer: memoryview) -> None:
            retried(partial(self._read_range, name, offset, buffer))

        with explained(self.repo, self.commit):
            yield read_into

    def _read_range(self, name: str, offset: int, buffer: memoryview) -> None:
        url = hf_hub_url(self.repo, name, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + len(buffer) - 1}"}
        headers["Accept-Encoding"] = "identity"
        with get_session().stream("GET", url, headers=headers, timeout=_TIMEOUT, follow_redirects=True) as reply:
            if reply.is_error:
                reply.read()
                hf_raise_for_status(reply)
            skip = 0 if reply.status_code == 206 else offset  # some mirrors ignore ranges
            for chunk in reply.iter_bytes():
                piece = chunk[skip : skip + len(buffer)]
                buffer[: len(piece)] = piece
                skip, buffer = max(0, skip - len(chunk)), buffer[len(piece) :]
                if not buffer and reply.status_code != 206:
                    break
        if buffer:
            raise ConnectionError(f"{name} ended early")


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
        return self.listing is not None and all(map(self.has, _side_files(self.listing)))


class _Listed(CachedFiles):
    """A cached commit as if it were whole, for choosing among its files."""

    def names(self) -> list[str]:
        return sorted(name for name in self.listing or () if "/" not in name)

    def has(self, name: str) -> bool:
        return self.may_exist(name)


def find_model(source: Source, revision: str | None) -> Snapshot:
    """The model's files: in the cache if they are all there, and otherwise on the hub."""
    cache = _Cache(source.place, revision or "main")
    cached = cache.snapshot()
    whole = cached if cached and _has_weights(source, cached) else None
    if whole and (constants.HF_HUB_OFFLINE or (cache.is_pinned and whole.is_complete)):
        return Snapshot(whole, whole.folder.name)
    try:
        remote = _list_files(cache.repo, cache.revision, patient=whole is None)
    except CheckpointError as error:
        if whole is None or (error.problems[0].code == "revision_not_found" and not cache.is_pinned):
            raise
        warning = Problem("using_cache", f"Using commit {whole.folder.name[:12]} from the cache. {error}")
        return Snapshot(whole, whole.folder.name, [warning])
    local = CachedFiles(cache.folder(remote.commit), frozenset(remote.sizes))
    if not (local.is_complete and _has_weights(source, local)):
        return Snapshot(remote, remote.commit)
    cache.save_listing(remote)
    cache.point_to(remote.commit)
    return Snapshot(local, remote.commit)


def download_model(source: Source, revision: str | None, commit: str) -> Snapshot:
    """The cached files of the commit that `revision` stood for. A branch may have moved on since then."""
    cache = _Cache(source.place, revision or "main")
    snapshot = find_model(source, commit)
    if isinstance(snapshot.files, HubFiles):
        remote = snapshot.files
        cache.download(remote, _side_files(remote.sizes) + source.weight_files(remote))
        cache.save_listing(remote)
        snapshot = Snapshot(CachedFiles(cache.folder(remote.commit), frozenset(remote.sizes)), remote.commit)
    cache.point_to(snapshot.commit)
    return snapshot


def fetch_side_files(source: Source, revision: str | None) -> CachedFiles:
    cache = _Cache(source.place, revision or "main")
    cached = cache.snapshot()
    if cached and cache.is_pinned and cached.is_complete:
        return cached
    is_usable = cached is not None and (_has_tokenizer(cached) or _has_weights(source, cached))
    try:
        remote = _list_files(cache.repo, cache.revision, patient=not is_usable)
    except CheckpointError as error:
        is_gone = error.problems[0].code == "revision_not_found" and not cache.is_pinned
        if cached and is_usable and not is_gone:
            return cached
        raise
    cache.download(remote, _side_files(remote.sizes))
    cache.save_listing(remote)
    if cached is None:  # otherwise the branch stays at the commit whose weights are cached
        cache.point_to(remote.commit)
    return CachedFiles(cache.folder(remote.commit), frozenset(remote.sizes))


def _list_files(repo: str, revision: str, *, patient: bool) -> HubFiles:
    """`patient` is false where the cache can stand in."""
    with explained(repo, revision):
        if patient:
            return retried(partial(_ask_for_files, repo, revision, _TIMEOUT))
        return _ask_for_files(repo, revision, _TIMEOUT_WHEN_CACHED)


def _ask_for_files(repo: str, revision: str, timeout: float) -> HubFiles:
    info = HfApi().model_info(repo, revision=revision, files_metadata=True, timeout=timeout)
    if not info.sha or not _COMMIT.fullmatch(info.sha):
        raise ValueError("its answer names no commit")
    sizes = {file.rfilename: file.size for file in info.siblings or []}
    if None in sizes.values():  # some mirrors give sizes only in the tree
        tree = HfApi().list_repo_tree(repo, revision=info.sha, recursive=True)
        sizes = {entry.path: getattr(entry, "size", None) for entry in tree}
    return HubFiles(repo, info.sha, {name: size for name, size in sizes.items() if size is not None})


def _side_files(names: Collection[str]) -> list[str]:
    """The tokenizer comes last, so that finding it in the cache means that the others are there too."""
    tokenizers = {name for name in TOKENIZER_FILES if name in names}
    if "tokenizer.json" in tokenizers:  # the same vocabulary
        tokenizers.discard("tekken.json")
    return sorted(filter(_SIDE_FILE.fullmatch, names)) + sorted(tokenizers)


def _has_tokenizer(files: Files) -> bool:
    return any(map(files.has, TOKENIZER_FILES))


def _has_weights(source: Source, files: CachedFiles) -> bool:
    """Those that the whole commit would be read from: another program may have cached a second copy of them."""
    whole = _Listed(files.folder, files.listing) if files.listing else files
    try:
        return all(map(files.has, source.weight_files(whole)))
    except CheckpointError:
        return False


@dataclass(frozen=True)
class _Cache:
    repo: str
    revision: str

    @property
    def is_pinned(self) -> bool:
        return bool(_COMMIT.fullmatch(self.revision))

    def folder(self, commit: str) -> Path:
        return self._root / "snapshots" / commit

    def snapshot(self) -> CachedFiles | None:
        """What the revision last stood for. It may lack files."""
        with suppress(OSError, ValueError):
            commit = self.revision if self.is_pinned else self._ref.read_text().strip()
            if _COMMIT.fullmatch(commit) and self.folder(commit).is_dir():
                return CachedFiles(self.folder(commit), self._read_listing(commit))
        return None

    def download(self, remote: HubFiles, names: list[str]) -> None:
        """Each file appears whole or not at all, and is fetched once however many processes ask for it."""
        folder = self.folder(remote.commit)
        with explained(self.repo, self.revision):
            folder.mkdir(parents=True, exist_ok=True)
            missing = [name for name in names if not (folder / name).is_file()]
            if not missing:
                return
            self._remove_abandoned()
            self._check_room([remote.sizes[name] for name in missing])
            # One at a time, so that the tokenizer follows the other side files, and a pod's log shows progress.
            for number, name in enumerate(missing, 1):
                logger.info("Downloading %s (%d of %d, %.1f MB)", name, number, len(missing), remote.sizes[name] / 1e6)
                retried(partial(hf_hub_download, self.repo, name, revision=remote.commit, etag_timeout=_TIMEOUT))

    def _remove_abandoned(self) -> None:
        """A download that was killed leaves its part, which nothing resumes. A live one holds its blob's lock."""
        locks = self._root.parent / ".locks" / self._root.name
        for part in self._root.glob("blobs/*.incomplete"):
            blob = part.name.partition(".")[0]
            with suppress(OSError), FileLock(locks / f"{blob}.lock", timeout=0, mode=0o664):
                part.unlink()

    def _check_room(self, sizes: list[int]) -> None:
        """A blob of a missing file's size may be that file from another commit. A part is another process's."""
        wanted = Counter(sizes)
        needed = sum(sizes)
        for blob in self._root.glob("blobs/*"):
            with suppress(FileNotFoundError):
                size = blob.stat().st_size
                if blob.suffix == ".incomplete" or wanted[size] > 0:
                    wanted[size] -= 1
                    needed -= size
        free = shutil.disk_usage(self._root).free
        if needed > free:
            raise CheckpointError.of(*disk_full(self.repo, f"{needed / 1e9:.1f} GB needed, {free / 1e9:.1f} free"))

    def point_to(self, commit: str) -> None:
        """Record what the revision stands for, for a start without the hub."""
        cached = self.snapshot()
        if self.is_pinned or (cached and cached.folder == self.folder(commit)):
            return
        self._write(self._ref, commit)

    def save_listing(self, remote: HubFiles) -> None:
        """Record which files the commit has, so that a start without the hub knows what was left there."""
        if self._read_listing(remote.commit) is None:
            self._write(self._root / "listings" / remote.commit, json.dumps(sorted(remote.sizes)))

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
