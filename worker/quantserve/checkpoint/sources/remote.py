"""What the hub and an object store have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from quantserve.checkpoint.files import Files
from quantserve.checkpoint.sources.cache import Cache
from quantserve.errors import CheckpointError


@dataclass(frozen=True, kw_only=True)
class RemoteFiles(Files):
    """One commit's files, read by range requests. It holds no credential, and can be pickled."""

    commit: str
    sizes: dict[str, int]

    def names(self) -> list[str]:
        return sorted(name for name in self.sizes if "/" not in name)

    def paths(self) -> list[str]:
        return sorted(self.sizes)

    def size(self, name: str) -> int | None:
        return self.sizes.get(name)

    @abstractmethod
    def download(self, cache: Cache, names: list[str]) -> None:
        """In order. Each file appears whole or not at all, and is fetched once however many processes ask for it."""


class Remote(ABC):
    """A repository on the hub, or a folder in an object store."""

    is_offline = False  # the user forbade requests

    @abstractmethod
    def cache(self, revision: str | None) -> Cache: ...

    @abstractmethod
    def list_files(self, revision: str | None, *, patient: bool) -> RemoteFiles:
        """`patient` is false where the cache can stand in."""

    @abstractmethod
    def cache_may_stand_in(self, error: CheckpointError, cache: Cache) -> bool:
        """Whether what is cached is served when listing fails in this way."""
