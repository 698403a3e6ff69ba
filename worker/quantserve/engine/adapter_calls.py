"""What the leader asks of its ranks about adapters. An adapter's fault is returned, since raising it ends a rank."""

from __future__ import annotations

import itertools
from typing import NamedTuple, Protocol

import numpy as np

from quantserve.engine.ranks import ReferencePart
from quantserve.errors import CheckpointError, QuantServeError
from quantserve.models.adapters.spec import AdapterSpec, Footprint

_SEPARATOR = "\0"  # which neither a name nor a path can hold
_serials = itertools.count(1)


def new_key(name: str) -> str:
    """What requests, slots and cached prefixes call one version of an adapter. In a plan, the key is the name."""
    return f"{name}{_SEPARATOR}{next(_serials)}"


def name_of(key: str) -> str:
    return key.partition(_SEPARATOR)[0]


class Ended(NamedTuple):
    """A rank's job."""

    part: ReferencePart | None = None
    error: QuantServeError | None = None


class AdapterCalls(Protocol):
    """One rank's methods, in the order of an adapter's life. `RankCalls.on_adapters` leads to them."""

    def add(self, key: str, adapter: AdapterSpec) -> None: ...

    def measure(self, keys: list[str] | None) -> Footprint | CheckpointError:
        """None stands for what the plan made room for."""

    def spare_bytes(self) -> int:
        """Of the device's memory, what neither the weights, the caches nor a step will need."""

    def begin_fetch(self, key: str) -> None:
        """A job: bring its files to this machine, and read them once."""

    def arrange(self, slots: int, footprints: list[Footprint]) -> QuantServeError | None:
        """`footprints` has each rank's."""

    def load(self, key: str, slot: int, wait_seconds: float) -> bool | CheckpointError:
        """Read it in the background. True once it is in the slot."""

    def begin_reference(
        self, stage: int, keys: list[str], prompt: list[int], hidden: np.ndarray | None, is_serving: bool
    ) -> None:
        """A job: as `RankCalls.reference`, for one prompt under each of these adapters."""

    def wait_for_job(self, wait_seconds: float) -> bool:
        """Whether it has ended. A job runs beside the steps, and only one at a time."""

    def end_job(self) -> Ended: ...

    def remove(self, key: str) -> None: ...
