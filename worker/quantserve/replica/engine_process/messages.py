"""What passes between the server and its engine's process, beside `Request`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import numpy as np

from quantserve.engine.messages import EngineStats, Output
from quantserve.errors import QuantServeError

output_fields = attrgetter(*(each.name for each in fields(Output)))
"""An output as a tuple, which is pickled five times as fast."""


class Cancel(NamedTuple):
    request_id: int


@dataclass(frozen=True, kw_only=True)
class Call:
    id: int
    target: Literal["host", "ranks", "engine", "grammars"]
    method: str
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Answer:
    call_id: int
    value: Any = None
    error: QuantServeError | None = None


class News(NamedTuple):
    """Sent for each step, after each call, and twice a second."""

    outputs: list[tuple[Any, ...]]
    stats: EngineStats
    stalled_seconds: float
    failure: QuantServeError | None


class ExpertCounts(NamedTuple):
    by_layer: dict[int, np.ndarray]


class RayAddress(NamedTuple):
    """For the group's other pods to join."""

    address: str
