"""What the leader asks of its ranks. `runner/` does it, and `ranks/` carries it there."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import numpy as np

from quantserve.engine.step import Step, StepResult
from quantserve.models.blocks.experts.faults import Reading, TrueReading
from quantserve.plan.capacity import Capacity

Arguments = ParamSpec("Arguments")
Reply = TypeVar("Reply")

StoreAddress = str | tuple[str, int]
"""Where the ranks meet to form their process groups: a file, or a host and port."""


@dataclass(frozen=True, kw_only=True)
class Loaded:
    kernels: str  # the backend's name
    fallbacks: int  # weights that it declined


@dataclass(frozen=True, kw_only=True)
class StepSeconds:
    target: float
    draft: float  # for one draft token


@dataclass(frozen=True, kw_only=True)
class ReferencePart:
    """What one pipeline stage adds to verification's reference."""

    hidden: np.ndarray  # for the next stage
    logprobs: list[np.ndarray]  # of each prompt, from the last stage
    residuals: dict[int, np.ndarray]  # of the first prompt, after each of the stage's layers
    experts: dict[int, TrueReading]  # by layer
    pooled: np.ndarray | None = None  # [prompts, width], in place of `logprobs`


class RankCalls(Protocol):
    """One rank's methods, in the order of a start."""

    def open_store(self) -> StoreAddress | None:
        """Only the first rank opens one."""

    def join(self, store: StoreAddress) -> float:
        """Form the process groups. Returns an all-reduce's gigabytes a second."""

    def stamp(self) -> str | None:
        """It changes with this rank's weight files and code. None if that cannot be told."""

    def reference(self, stage: int, prompts: list[list[int]], hidden: np.ndarray | None) -> ReferencePart | None:
        """Only that stage's first rank computes it, best before its weights load and while its device has room."""

    def load(self, most_rows: int) -> Loaded: ...

    def free_memory(self, wanted: Capacity) -> int:
        """The bytes that are left for caches."""

    def allocate(self, capacity: Capacity, runs_ahead: bool) -> None: ...

    def on_adapters(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        """Call a method of `AdapterCalls`."""

    def time_step(self, rows: int) -> StepSeconds:
        """Only for use before the first request."""

    def trace(self, tokens: list[int]) -> dict[int, np.ndarray]:
        """The residual after each of this rank's layers, computed in a cache of its own."""

    def probe_experts(self, input_scales: Mapping[int, float]) -> dict[int, Reading]:
        """This rank's side of the reference's readings. Both are by layer."""

    def count_experts(self) -> None:
        """Count the experts' tokens for `Ranks.expert_counts`, from zero."""

    def draft(self, step: Step, length: int) -> list[list[int]]:
        """`length` drafts after each chunk. Only the last rank's count."""


class RankControl(Protocol):
    """All of a replica's ranks. When one is lost, every method raises the error that says so."""

    def call(
        self,
        method: Callable[Concatenate[RankCalls, Arguments], Reply],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> list[Reply]:
        """Run a method on each rank and wait, as in `call(RankCalls.load, 256)`. No step may be in flight."""

    def expert_counts(self) -> dict[int, np.ndarray]:
        """By layer, the tokens that chose each expert, up to a second ago. It waits for no step, on any thread."""

    def close(self) -> None: ...


class Ranks(RankControl, Protocol):
    """As the leader's own process has them."""

    def submit(self, step: Step) -> None: ...

    def result(self) -> StepResult:
        """Wait for the oldest step that has not been collected."""

    def begin_serving(self) -> None:
        """The slow work of starting is over, so a silent rank is a lost one."""

    def check(self) -> None: ...
