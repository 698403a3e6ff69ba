"""Models in S3, Google Cloud Storage and Azure Blob Storage.

A folder there has no commit, so a digest of its files' names, sizes and ETags stands for one.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

from quantserve.checkpoint.files import ReadInto, is_source_fault, side_files_among
from quantserve.checkpoint.source import Source
from quantserve.checkpoint.sources.address import Address
from quantserve.checkpoint.sources.cache import COMMIT, Cache, announced, cannot_write
from quantserve.checkpoint.sources.remote import Remote, RemoteFiles
from quantserve.checkpoint.sources.store_client import StoreClient, StoredObject
from quantserve.checkpoint.sources.store_errors import changed, misconfigured
from quantserve.errors import CheckpointError

MAX_OBJECTS = 100_000
RANGE_BYTES = 8 << 20
BATCH_BYTES = 512 << 20  # a download is synced to disk after each batch, and resumes from there
_CONNECTIONS = 16


@dataclass(frozen=True)
class StoreFolder(Remote):
    source: Source
    address: Address

    def cache(self, revision: str | None) -> Cache:
        if revision is not None and not COMMIT.fullmatch(revision):
            message = (
                f"{self.address} has no branches or tags, so {revision!r:.100} names nothing. "
                "Leave the revision out, or give the 40 digits that `quantserve inspect` shows."
            )
            raise CheckpointError.of("revision_not_found", message)
        address = self.address
        # One URL may name different folders in two stores.
        identity = _digest([str(address), self.source.tag, address.endpoint, address.account])
        words = re.findall(r"[A-Za-z0-9]+", f"{address.bucket}/{address.prefix}")
        return Cache(f"{address.scheme}/{'-'.join(words)[-80:].lstrip('-')}-{identity[:12]}", revision or "main")

    def list_files(self, revision: str | None, *, patient: bool) -> StoreFiles:
        objects = self._list(patient)
        sizes = {name: stored.size for name, stored in objects.items()}
        files = StoreFiles(commit="", sizes=sizes, address=self.address, objects=objects)
        pinned = [objects[name] for name in self._pinned_names(files)]
        if not all(stored.etag for stored in pinned):
            raise misconfigured(self.address, "The store lists no ETags, so nothing can be pinned. Serve a copy.")
        commit = _digest(pinned)
        if revision not in (None, commit):
            raise changed(self.address, "a file of the model")
        self._check_found(files)
        return replace(files, commit=commit)

    def cache_may_stand_in(self, error: CheckpointError, cache: Cache) -> bool:
        return error.problems[0].code == "store_unreachable"

    def _list(self, patient: bool) -> dict[str, StoredObject]:
        listed = StoreClient(self.address, patient=patient).objects(recursive=not self.source.is_file)
        objects = list(islice(listed, MAX_OBJECTS + 1))
        if len(objects) > MAX_OBJECTS:
            message = f"{self.address} holds more than {MAX_OBJECTS:,} objects. Name the model's own folder."
            raise CheckpointError.of("model_not_found", message)
        return {stored.name: stored for stored in objects}

    def _pinned_names(self, files: StoreFiles) -> list[str]:
        """Those that are ever downloaded, so that a new README or log changes no revision."""
        try:
            weights = self.source.weight_files(files)
        except CheckpointError as error:
            if is_source_fault(error):
                raise
            weights = []  # it may be a tokenizer's folder; whoever needs weights will say what is wrong
        return sorted(filter(files.has, {*side_files_among(files.sizes), *weights}))

    def _check_found(self, files: StoreFiles) -> None:
        source = self.source
        inner = [path.rpartition("/")[0] for path in files.paths() if re.search(r"/(adapter_)?config\.json$", path)]
        if source.is_file and not any(map(files.has, source.gguf_parts(files))):
            why = "there is no such object. Check the path"
        elif not files.sizes:
            why = "there is no folder of that name. Name the one that holds config.json, or a GGUF file"
        elif inner and not source.tag and not self._pinned_names(files):
            why = f"it only holds other folders. Name the model's own, such as {self.address}/{inner[-1]}"
        else:
            return
        raise CheckpointError.of("model_not_found", f"Model {source.place} not found: {why}.")


@dataclass(frozen=True, kw_only=True)
class StoreFiles(RemoteFiles):
    address: Address
    objects: dict[str, StoredObject]

    def __getstate__(self) -> dict[str, Any]:
        """Each machine connects with its own credentials."""
        return {name: value for name, value in vars(self).items() if name != "_client"}

    @contextmanager
    def open(self, name: str) -> Iterator[ReadInto]:
        def read_into(offset: int, buffer: memoryview) -> None:
            if offset + len(buffer) > self.sizes[name]:
                raise CheckpointError.of("truncated_file", f"{name} ends early. Upload the checkpoint again.")
            if buffer:
                buffer[:] = self._client.read(self.objects[name], offset, offset + len(buffer))

        yield read_into

    def download(self, cache: Cache, names: list[str]) -> None:
        try:
            missing = cache.missing(self.commit, names)
            if not missing:
                return
            cache.blobs.mkdir(exist_ok=True)
            cache.remove_abandoned(resumable=set(map(_digest, self.objects.values())))
            cache.check_room(str(self.address), sum(_bytes_to_come(cache, self.objects[name]) for name in missing))
            for name in announced(missing, self.sizes):
                self._download_file(cache, self.objects[name])
        except OSError as error:
            raise CheckpointError.of(*cannot_write(str(self.address), error)) from error

    def _download_file(self, cache: Cache, stored: StoredObject) -> None:
        """A blob is named after the object, so commits share the files that did not change."""
        blob = cache.blobs / _digest(stored)
        with cache.lock(blob.name):
            if not blob.exists():
                part = blob.with_suffix(".incomplete")
                self._fill(part, stored)
                part.replace(blob)
        link = cache.folder(self.commit) / stored.name
        link.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            link.symlink_to(os.path.relpath(blob, link.parent))

    def _fill(self, part: Path, stored: StoredObject) -> None:
        part.touch()
        # The last batch that was begun may have holes. Those before it were synced.
        begun = max(0, part.stat().st_size - 1) // BATCH_BYTES
        with ThreadPoolExecutor(_CONNECTIONS) as pool, part.open("r+b") as file:
            for batch in range(begun * BATCH_BYTES, stored.size, BATCH_BYTES):
                starts = range(batch, min(batch + BATCH_BYTES, stored.size), RANGE_BYTES)
                list(pool.map(partial(_copy_range, self._client, stored, part), starts))
                os.fsync(file.fileno())

    @cached_property
    def _client(self) -> StoreClient:
        return StoreClient(self.address)


def _copy_range(client: StoreClient, stored: StoredObject, part: Path, start: int) -> None:
    data = client.read(stored, start, min(start + RANGE_BYTES, stored.size))
    with part.open("r+b") as file:
        file.seek(start)
        file.write(data)


def _bytes_to_come(cache: Cache, stored: StoredObject) -> int:
    blob = cache.blobs / _digest(stored)
    for path in (blob.with_suffix(".incomplete"), blob):
        with suppress(FileNotFoundError):
            return stored.size - path.stat().st_size
    return stored.size


def _digest(value: object) -> str:
    """As long as a commit. Revisions and caches hold these, so it must not change."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:40]
