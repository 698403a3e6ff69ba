"""All that a decision about one model may depend on."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated

from pydantic import Field

from quantserve.kube import Object
from quantserve_operator.decision.served_names import Name
from quantserve_operator.model import Model
from quantserve_operator.record import Record
from quantserve_operator.settings import Settings
from quantserve_operator.status import Cause, Score
from quantserve_operator.texts import Texts

Count = Annotated[int, Field(ge=0, lt=2**53)]


class Measurement(Record):
    passed: bool | None = None
    message: str
    bits_per_byte: float | None = None


class AdapterReport(Record):
    name: str
    id: str
    state: str  # loading, ready or refused
    version: Annotated[str, Field(max_length=128)] | None = None
    reason: str | None = None
    message: str | None = None


class Report(Record):
    """What a ready leader says at /internal/status."""

    verification: Measurement | None = None
    all_reduce_gbps: float | None = None
    adapters: list[AdapterReport] | None = None  # None from a release that takes none


@dataclass(frozen=True)
class Tally:
    requests: Count = 0
    errors: Count = 0

    def __add__(self, other: Tally) -> Tally:
        return Tally(self.requests + other.requests, self.errors + other.errors)


@dataclass(frozen=True, kw_only=True)
class CanaryCounts:
    """What one gateway has counted since a canary started."""

    started_at: datetime | None = None  # None if it has counted nothing
    revisions: Mapping[str, Tally] = field(default_factory=dict)
    # Of the valid requests in the canary's share. It misses one if it is full or out of reach, or hangs.
    answered: Count = 0
    missed: Count = 0


@dataclass(frozen=True, kw_only=True)
class Inspection:
    claims: Mapping[str, Object] = field(default_factory=dict)  # those that the spec names and that exist
    several_nodes: bool = True
    job: Object | None = None
    pod: Object | None = None
    slot_is_free: bool = True


@dataclass(frozen=True, kw_only=True)
class Refusal:
    """The API server refused something that the last decision asked for."""

    cause: Cause
    revision: str | None  # whose group could not start; None for the inspect Job


@dataclass(frozen=True, kw_only=True)
class Observed:
    now: datetime
    nonce: str  # new each time, to name new groups
    settings: Settings
    model: Model
    needed_replicas: int  # by spec.replicas, or by the autoscaler
    pods: Sequence[Object] = ()
    support: Sequence[Object] = ()  # its Service, NetworkPolicy and disruption budget, as far as they exist
    removal_taints: Mapping[str, Sequence[Object]] = field(default_factory=dict)  # by node
    pods_awaiting_nodes: Collection[str] = ()  # the uids of those for which an autoscaler is adding a node
    names: Sequence[Name] = ()  # those that the model claims or holds
    inspection: Inspection | None = None  # None if nobody looked
    reports: Mapping[str, Report] = field(default_factory=dict)  # by revision
    refusal: Refusal | None = None
    adapter_reports: Mapping[str, list[AdapterReport] | None] = field(default_factory=dict)  # by group, if it answered
    adapter_claims: Collection[str] = ()  # those that adapters name, and that any pod can mount
    texts: Texts | Cause | None = None  # of the gate, if one is set
    scores: Mapping[str, Score | Cause] = field(default_factory=dict)  # by revision
    canary_counts: Sequence[CanaryCounts | None] = ()  # of each gateway; None if it is silent
