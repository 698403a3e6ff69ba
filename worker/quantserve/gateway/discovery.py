"""What the gateway must be told about the models that it serves."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class Endpoint:
    """A replica that should get requests."""

    id: str  # the same on every gateway, and never reused
    address: str  # host:port of its gRPC service
    key: str = field(default="", repr=False)
    revision: str = ""


@dataclass(frozen=True, kw_only=True)
class Adapter:
    refusal: str = ""  # why no replica will load it


@dataclass(frozen=True, kw_only=True)
class Canary:
    revision: str
    percent: int  # 100 if the serving revision has no room for a replica
    started_at: str  # as the operator wrote it


@dataclass(frozen=True)
class Listing:
    name: str
    namespace: str
    created: int = 0  # Unix seconds
    names: tuple[str, ...] = ()  # those that it holds across namespaces
    local_names: tuple[str, ...] = ()  # those that it asks for, which work within its namespace
    endpoints: tuple[Endpoint, ...] = ()
    state: str = ""  # why it has no replica, for a client that waited in vain
    hopeless: bool = False  # no replica will come until somebody edits the model
    ready: bool = False  # also while it sleeps
    salt_key: bytes = field(default=b"", repr=False)  # a secret that every gateway has, and no worker
    adapters: Mapping[str, Adapter] = field(default_factory=dict)  # which of its names are adapters'
    canary: Canary | None = None

    @property
    def id(self) -> str:
        return f"{self.name}@{self.namespace}"

    @property
    def can_serve(self) -> bool:
        return self.ready or bool(self.endpoints)


class Discovery(Protocol):
    async def run(self, publish: Callable[[Sequence[Listing]], None]) -> None:
        """Publish all models once they are known, and again whenever they change."""

    def age(self) -> float:
        """Seconds since what was published was last known to be current."""
