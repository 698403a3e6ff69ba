"""Models on the Hugging Face hub. Its own client supplies tokens, mirrors, proxies, locks and the cache's layout."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from huggingface_hub import HfApi, constants, hf_hub_download, hf_hub_url
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from quantserve.checkpoint.files import ReadInto
from quantserve.checkpoint.sources.cache import COMMIT, Cache, announced
from quantserve.checkpoint.sources.hub_errors import explained
from quantserve.checkpoint.sources.hub_retry import retried
from quantserve.checkpoint.sources.remote import Remote, RemoteFiles
from quantserve.errors import CheckpointError

_TIMEOUT = 20.0
_TIMEOUT_WHEN_CACHED = 3.0


class HubRepository(Remote):
    def __init__(self, repo: str) -> None:
        self.repo = repo
        self.is_offline = constants.HF_HUB_OFFLINE

    def cache(self, revision: str | None) -> Cache:
        return Cache(self.repo, revision or "main")

    def list_files(self, revision: str | None, *, patient: bool) -> HubFiles:
        revision = revision or "main"
        with explained(self.repo, revision):
            if patient:
                return retried(partial(self._ask_for_files, revision, _TIMEOUT))
            return self._ask_for_files(revision, _TIMEOUT_WHEN_CACHED)

    def cache_may_stand_in(self, error: CheckpointError, cache: Cache) -> bool:
        """Not for a branch that is gone."""
        return cache.is_pinned or error.problems[0].code != "revision_not_found"

    def _ask_for_files(self, revision: str, timeout: float) -> HubFiles:
        info = HfApi().model_info(self.repo, revision=revision, files_metadata=True, timeout=timeout)
        if not info.sha or not COMMIT.fullmatch(info.sha):
            raise ValueError("its answer names no commit")
        sizes = {file.rfilename: file.size for file in info.siblings or []}
        if None in sizes.values():  # some mirrors give sizes only in the tree
            tree = HfApi().list_repo_tree(self.repo, revision=info.sha, recursive=True)
            sizes = {entry.path: getattr(entry, "size", None) for entry in tree}
        known = {name: size for name, size in sizes.items() if size is not None}
        return HubFiles(repo=self.repo, commit=info.sha, sizes=known)


@dataclass(frozen=True, kw_only=True)
class HubFiles(RemoteFiles):
    repo: str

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

    def download(self, cache: Cache, names: list[str]) -> None:
        with explained(self.repo, cache.revision):
            missing = cache.missing(self.commit, names)
            if not missing:
                return
            cache.remove_abandoned()  # the client resumes no part that another process left
            cache.check_room(self.repo, _bytes_to_come(cache, [self.sizes[name] for name in missing]))
            for name in announced(missing, self.sizes):
                retried(partial(hf_hub_download, self.repo, name, revision=self.commit, etag_timeout=_TIMEOUT))


def _bytes_to_come(cache: Cache, sizes: list[int]) -> int:
    """A blob of a missing file's size may be that file from another commit. A part is another process's."""
    wanted = Counter(sizes)
    needed = sum(sizes)
    for blob in cache.blobs.glob("*"):
        with suppress(FileNotFoundError):
            size = blob.stat().st_size
            if blob.suffix == ".incomplete" or wanted[size] > 0:
                wanted[size] -= 1
                needed -= size
    return needed
