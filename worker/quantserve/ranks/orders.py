"""The messages between a leader and a rank in another process, beside `Step` and `StepResult`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantserve.plan import Plan


@dataclass(frozen=True, kw_only=True)
class Hello:
    """A rank's first message."""

    index: int
    host: str
    process: int


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """The leader's first message."""

    plan: Plan
    leader_host: str
    hosts: Sequence[str]  # of each rank


@dataclass(frozen=True, kw_only=True)
class MethodCall:
    method: str  # of `RankCalls`
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]


@dataclass(frozen=True)
class Returned:
    """A rank's reply to an `Assignment` or a `MethodCall`."""

    value: Any


@dataclass(frozen=True)
class Heartbeat:
    expert_counts: Mapping[int, np.ndarray]  # by layer
