"""What the leader sends to the ranks for each step, and what comes back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from quantserve.engine.messages import Image, Logprobs
from quantserve.sampling import Sampling

NO_PIXELS: Any = None


@dataclass(frozen=True)
class Capacity:
    """The sizes that the scheduler and every rank agree on."""

    blocks: int
    seats: int  # sequences that may run at once
    step_sequences: int  # at least `seats`; trial steps put several sequences on one seat
    step_tokens: int
    max_model_len: int
    draft_tokens: int = 0


@dataclass(slots=True)
class Work:
    """One sequence's rows in a step."""

    seat: int  # names the sequence's recurrent state, and its last sample on the device
    tokens: list[int]  # empty: one row, whose token the step before is still sampling
    start: int  # the first row's position
    blocks: list[int]
    sampling: Sampling
    samples: int  # how many of the last rows are sampled: 0 inside a prompt, else 1 plus the drafts
    state: int = 0  # which of the seat's state slots is current
    new_state: int = 0  # where the state after the first sampled row goes; later rows take the next slots
    following: int | None = None  # the known token after these, inside a prompt
    images: Sequence[Image] = ()
    masks: list[bytes] | None = None  # for each sampled row, the tokens that its grammar allows
    history: tuple[list[int], list[int]] | None = None  # for penalties: the prompt, and the answer before any drafts
    scores_prompt: bool = False
    wants_distributions: bool = False

    @property
    def rows(self) -> int:
        return len(self.tokens) or 1


@dataclass(slots=True)
class StepResult:
    tokens: list[int]  # one for each sampled row, in order; negative where the logits were not finite
    kernel_seconds: float = 0.0
    # These are keyed by the work's index in the step.
    logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)
    distributions: dict[int, Any] = field(default_factory=dict)


class Ranks(Protocol):
    """All of a replica's ranks. When one is lost, every method raises the error that says so."""

    def submit(self, step: list[Work]) -> None: ...

    def result(self) -> StepResult:
        """Wait for the oldest step that has not been collected."""

    def call(self, method: str, *arguments: Any) -> list[Any]:
        """Run a method of `Rank` on each rank and wait. No step may be in flight."""

    def check(self) -> None: ...

    def close(self) -> None: ...
