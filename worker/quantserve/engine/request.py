"""What goes into the engine and what comes out. The engine knows token ids, never text."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from quantserve.errors import QuantServeError

ANY_SEED = -1  # how vLLM's and llama.cpp's clients ask for a random one


@dataclass(frozen=True)
class Sampling:
    max_tokens: int  # resumed tokens count; 0 only scores the prompt
    seed: int = 0
    choice: int = 0  # which of a request's n answers this is
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop_token_ids: frozenset[int] = frozenset()  # the model's own end tokens belong here too
    logprobs: int | None = None  # how many alternatives to report; None reports nothing
    prompt_logprobs: int | None = None


class Constraint(Protocol):
    """A grammar's position in one answer. The engine's thread owns it once it is submitted."""

    def allowed(self) -> bytes:
        """A bit for each token that may come next: token t is bit t % 8 of byte t // 8."""

    def advance(self, token: int) -> None: ...

    def rollback(self, tokens: int) -> None: ...


@dataclass(frozen=True)
class Image:
    start: int  # its first placeholder token in the prompt
    length: int
    grid: tuple[int, int]  # rows and columns of those tokens
    digest: bytes
    patches: Any  # a numpy array, as the vision tower reads it


@dataclass(frozen=True)
class Logprobs:
    """The model's own log-probabilities at one position, before penalties, masks and temperature."""

    chosen: float
    top: list[tuple[int, float]]


@dataclass(slots=True)
class Output:
    """What one step gave a request. The last one has a `finish_reason` or an `error`."""

    token_ids: list[int] = field(default_factory=list)  # a stop token is included
    logprobs: list[Logprobs] | None = None
    prompt_logprobs: list[Logprobs] | None = None  # in the first output, from the second prompt token on
    distributions: Any = None  # in the last output: float32 numpy log-probabilities [tokens read, vocabulary]
    finish_reason: str | None = None  # stop or length
    error: QuantServeError | None = None
    cached_tokens: int = 0
    scheduled_at: float = 0.0  # time.monotonic() when it first ran


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Sequence[int]
    sampling: Sampling
    deliver: Callable[[Output], None]  # called on the engine's thread: it must not block
    resumed: Sequence[int] = ()  # the answer so far, from another replica; `constraint` has seen it
    constraint: Constraint | None = None
    images: Sequence[Image] = ()
    wants_distributions: bool = False
    cache_salt: bytes = b""  # requests share cached blocks only if these are equal


@dataclass
class EngineStats:
    """Written by the engine's thread, and read by anyone without a lock."""

    block_size: int
    total_blocks: int
    used_blocks: int = 0
    running: int = 0
    waiting: int = 0
    steps: int = 0
    preemptions: int = 0
    prefix_queries: int = 0  # tokens
    prefix_hits: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    nonfinite_logits: int = 0
    kernel_fallbacks: int = 0
    step_seconds: float = 0.0  # from scheduling a step to delivering its outputs
    kernel_seconds: float = 0.0  # the part of that spent in the forward pass and sampling; on a GPU, in launching them

    def restart(self) -> None:
        """Forget the work done so far, so that verification does not show as traffic."""
        vars(self).update(vars(EngineStats(self.block_size, self.total_blocks, kernel_fallbacks=self.kernel_fallbacks)))


class TokenEngine(Protocol):
    """The running engine, as the API sees it. Any thread may call it."""

    stats: EngineStats
    max_model_len: int
    vocab_size: int
    failure: QuantServeError | None  # set once, when the engine has died

    def submit(self, request: Request) -> None:
        """Queue a request, or raise InvalidRequest (empty, too long, ids out of range) or RankFailure."""

    def cancel(self, request: Request) -> None:
        """Free what it holds. An output already on its way may still arrive. Harmless when it has ended."""
