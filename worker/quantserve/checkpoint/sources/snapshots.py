"""Chooses between a remote source and the cache, and fills the cache."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from quantserve.checkpoint.files import TOKENIZER_FILES, Files, LocalFiles, ReadInto, Snapshot, side_files_among
from quantserve.checkpoint.source import Source
from quantserve.checkpoint.sources.cache import CachedFiles
from quantserve.checkpoint.sources.hub import HubRepository
from quantserve.checkpoint.sources.remote import Remote, RemoteFiles
from quantserve.errors import CheckpointError, Problem


@dataclass(frozen=True)
class StageFiles(LocalFiles):
    """A commit of which only some weight files were downloaded. A scale in another is read by a range request."""

    remote: RemoteFiles

    @contextmanager
    def open(self, name: str) -> Iterator[ReadInto]:
        files = LocalFiles(self.folder) if self.has(name) else self.remote
        with files.open(name) as read_into:
            yield read_into

    def check_sizes(self) -> None:
        for name, size in self.remote.sizes.items():
            if (found := self.size(name)) not in (None, size):
                message = f"{self.folder / name} has {found:,} bytes, not {size:,}. Remove the model from the cache."
                raise CheckpointError.of("truncated_file", message)


class _Listed(CachedFiles):
    """A cached commit as if it were whole, for choosing among its files."""

    def names(self) -> list[str]:
        return sorted(name for name in self.listing or () if "/" not in name)

    def has(self, name: str) -> bool:
        return self.may_exist(name)


def find_model(source: Source, revision: str | None) -> Snapshot:
    """The model's files: in the cache if they are all there, and otherwise at their source."""
    remote = _remote(source)
    cache = remote.cache(revision)
    cached = cache.snapshot()
    whole = cached if cached and _has_weights(source, cached) else None
    if whole and (remote.is_offline or (cache.is_pinned and whole.is_complete)):
        return Snapshot(whole, whole.folder.name)
    try:
        files = remote.list_files(revision, patient=whole is None)
    except CheckpointError as error:
        if whole is None or not remote.cache_may_stand_in(error, cache):
            raise
        warning = Problem("using_cache", f"Using commit {whole.folder.name[:12]} from the cache. {error}")
        return Snapshot(whole, whole.folder.name, [warning])
    local = CachedFiles(cache.folder(files.commit), frozenset(files.sizes))
    if not (local.is_complete and _has_weights(source, local)):
        return Snapshot(files, files.commit)
    cache.save_listing(files.commit, files.sizes)
    cache.point_to(files.commit)
    return Snapshot(local, files.commit)


def download_model(source: Source, revision: str | None, commit: str, only: Collection[str] | None = None) -> Snapshot:
    """The cached files of the commit that `revision` stood for. A branch may have moved on since then.

    `only` names the weight files that are wanted, if not all are.
    """
    cache = _remote(source).cache(revision)
    snapshot = find_model(source, commit)
    if isinstance(files := snapshot.files, RemoteFiles):
        weights = [name for name in source.weight_files(files) if files.has(name)]
        wanted = [name for name in weights if only is None or name in only]
        files.download(cache, side_files_among(files.sizes) + wanted)
        cache.save_listing(commit, files.sizes)
        if wanted != weights:  # then the branch stays at a commit that is cached whole
            return Snapshot(StageFiles(cache.folder(commit), files), commit)
        snapshot = Snapshot(CachedFiles(cache.folder(commit), frozenset(files.sizes)), commit)
    cache.point_to(commit)
    return snapshot


def fetch_side_files(source: Source, revision: str | None) -> CachedFiles:
    remote = _remote(source)
    cache = remote.cache(revision)
    cached = cache.snapshot()
    if cached and cache.is_pinned and cached.is_complete:
        return cached
    is_usable = cached is not None and (_has_tokenizer(cached) or _has_weights(source, cached))
    try:
        files = remote.list_files(revision, patient=not is_usable)
    except CheckpointError as error:
        if cached and is_usable and remote.cache_may_stand_in(error, cache):
            return cached
        raise
    files.download(cache, side_files_among(files.sizes))
    cache.save_listing(files.commit, files.sizes)
    if cached is None:  # otherwise the branch stays at the commit whose weights are cached
        cache.point_to(files.commit)
    return CachedFiles(cache.folder(files.commit), frozenset(files.sizes))


def _remote(source: Source) -> Remote:
    if source.address is None:
        return HubRepository(source.place)
    from quantserve.checkpoint.sources.store import StoreFolder  # nothing else needs obstore

    return StoreFolder(source, source.address)


def _has_tokenizer(files: Files) -> bool:
    return any(map(files.has, TOKENIZER_FILES))


def _has_weights(source: Source, files: CachedFiles) -> bool:
    """Those that the whole commit would be read from: another program may have cached a second copy of them."""
    whole = _Listed(files.folder, files.listing) if files.listing else files
    try:
        return all(map(files.has, source.weight_files(whole)))
    except CheckpointError:
        return False
