"""What a decision can ask for. Actions are carried out in order, and only once the status is written."""

from __future__ import annotations

from dataclasses import dataclass, field

from quantserve.kube import Object
from quantserve_operator.model import Key
from quantserve_operator.status import Cause
from quantserve_operator.texts import Texts


@dataclass(frozen=True, kw_only=True)
class Announce:
    """An Event."""

    cause: Cause
    warning: bool


@dataclass(frozen=True)
class CountFailure:
    """A replica has failed, for the metrics."""


@dataclass(frozen=True, kw_only=True)
class RetireGroup:
    """Deleting the pods is all it takes: the gateway stops routing to them, and they drain."""

    pods: list[Key]
    grace_seconds: int | None  # None: the pods' own


@dataclass(frozen=True, kw_only=True)
class Apply:
    """A Service, NetworkPolicy or disruption budget that is missing or has drifted."""

    body: Object


@dataclass(frozen=True, kw_only=True)
class MarkServing:
    """Brings a ready group under the disruption budget. Pods that are still loading must not count as capacity."""

    pods: list[Key]
    start_seconds: float


@dataclass(frozen=True, kw_only=True)
class SetAdapters:
    """Rewrites the list of adapters in a leader's annotation."""

    pod: Key
    text: str


@dataclass(frozen=True, kw_only=True)
class ScoreTexts:
    """It goes on in the background, for as long as each decision asks for it."""

    revision: str
    host: str  # of a ready leader
    api_key: str = field(repr=False)
    texts: Texts


@dataclass(frozen=True, kw_only=True)
class CreateKeys:
    secret: Object


@dataclass(frozen=True, kw_only=True)
class StartGroup:
    """All of the pods, or none."""

    revision: str
    pods: list[Object]


@dataclass(frozen=True, kw_only=True)
class StartInspection:
    job: Object


@dataclass(frozen=True, kw_only=True)
class RecordName:
    """Enters this model as the name's holder, unless the entry has changed since it was read."""

    name: str
    previous: Key | None


@dataclass(frozen=True, kw_only=True)
class Recheck:
    """Something depends on time, or on what is not watched."""

    seconds: float


Action = (
    Announce
    | CountFailure
    | RetireGroup
    | Apply
    | MarkServing
    | SetAdapters
    | ScoreTexts
    | CreateKeys
    | StartGroup
    | StartInspection
    | RecordName
    | Recheck
)
