"""What passes between the server and its engine's process, beside `Request`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import numpy as np

from quantserve.engine.messages import EngineStats, NextTokens, Output
from quantserve.errors import QuantServeError

_output_fields = attrgetter(*(each.name for each in fields(Output)))
_stats_fields = attrgetter(*(each.name for each in fields(EngineStats)))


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

    outputs: Sequence[Output | NextTokens]
    stats: EngineStats
    stalled_seconds: float
    failure: QuantServeError | None

    def packed(self) -> list[Any]:
        """As built-in types, which are pickled five times as fast. No other message is a list."""
        outputs = [_output_fields(each) if isinstance(each, Output) else list(each) for each in self.outputs]
        return [outputs, _stats_fields(self.stats), self.stalled_seconds, self.failure]

    @classmethod
    def unpack(cls, packed: list[Any]) -> News:
        outputs, stats, stalled_seconds, failure = packed
        outputs = [Output(*each) if isinstance(each, tuple) else NextTokens(*each) for each in outputs]
        return cls(outputs, EngineStats(*stats), stalled_seconds, failure)


class ExpertCounts(NamedTuple):
    by_layer: dict[int, np.ndarray]


class RayAddress(NamedTuple):
    """For the group's other pods to join."""

    address: str
