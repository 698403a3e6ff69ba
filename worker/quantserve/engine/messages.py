"""What crosses between a server and its engine: requests in, outputs and counters out.

All of it is plain data, so that the engine can run in another process. The engine knows token ids, never text.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from quantserve.engine.token_rules import TokenRules
from quantserve.errors import QuantServeError
from quantserve.sampling import Sampling
from quantserve.text.grammar_cache import Grammar

_request_ids = itertools.count()


@dataclass(frozen=True, kw_only=True, eq=False)
class Image:
    start: int  # its first placeholder token in the prompt
    length: int
    grid: tuple[int, int]  # rows and columns of those tokens
    digest: bytes  # images with equal digests are taken for the same
    pixels: np.ndarray  # uint8 [height, width, 3], already resized for the vision tower


class Pooling(NamedTuple):
    """What a model with a pooler must know of a prompt, beside its tokens."""

    first_pooled: int = 0  # the tokens before it are read, but left out of the vector
    second_text: int | None = None  # where the tokens of the second type begin


@dataclass(frozen=True, kw_only=True, eq=False)
class Request:
    prompt: Sequence[int]
    sampling: Sampling
    id: int = field(default_factory=_request_ids.__next__)
    group: int | None = None  # the same for all that belong to one client's request
    priority: int = 0  # lower goes first, among one tenant's requests
    tenant: bytes = b""  # stands for the client's key. Tenants share the engine fairly
    tenant_priority: int = 0  # a tenant with a lower one goes before the others
    adapter: str | None = None  # by its key: see `adapter_calls.new_key`
    resumed: Sequence[int] = ()  # the answer so far, from another replica
    grammar: Grammar | None = None
    rules: TokenRules | None = None
    forced_answer: Sequence[int] = ()  # decode these tokens, whatever the model would choose
    images: Sequence[Image] = ()
    wants_distributions: bool = False
    pooling: Pooling | None = None  # set exactly if the model has a pooler. `sampling` then asks for no token
    cache_salt: bytes = b""  # requests share cached blocks only if these are equal


@dataclass(frozen=True, slots=True)
class Logprobs:
    """The model's own log-probabilities at one position, before penalties, masks and temperature."""

    chosen: float
    # Two tuples of numbers, which the garbage collector need not walk: a reply may hold millions of alternatives.
    top_ids: tuple[int, ...]
    top_logprobs: tuple[float, ...]

    @property
    def top(self) -> list[tuple[int, float]]:
        return list(zip(self.top_ids, self.top_logprobs, strict=True))


@dataclass(slots=True)
class Output:
    """What one step gave a request. The last one has a `finish_reason` or an `error`."""

    request_id: int
    token_ids: list[int] = field(default_factory=list)  # a stop token is included
    cached_tokens: int = 0  # in the first output and the last
    scheduled_at: float = 0.0  # likewise: time.monotonic() when it first ran
    logprobs: list[Logprobs] | None = None
    prompt_logprobs: list[Logprobs] | None = None  # in the first output, from the second prompt token on
    distributions: np.ndarray | None = None  # in the last output: float32 log-probabilities [tokens read, vocabulary]
    pooled: np.ndarray | None = None  # float32: a vector, or one logit
    finish_reason: str | None = None  # stop or length
    error: QuantServeError | None = None


class NextTokens(NamedTuple):
    """The outputs that are one token and nothing else, in columns. They become `Output`s only on the callers' side."""

    request_ids: list[int]
    token_ids: list[int]


Publish = Callable[[Sequence[Output | NextTokens]], None]
"""Takes all of the engine's outputs, in order."""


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
    adapter_loads: int = 0
    step_seconds: float = 0.0  # from scheduling a step to taking in its result
    kernel_seconds: float = 0.0  # the part of that spent in the forward pass and sampling, or waiting for a GPU

    def restart(self) -> None:
        """Forget the work done so far, so that verification does not show as traffic."""
        fresh = EngineStats(self.block_size, self.total_blocks, kernel_fallbacks=self.kernel_fallbacks)
        vars(self).update(vars(fresh))


Outbox = Callable[[list[Output]], None]
"""A caller's way back. The engine's thread gives it each step's outputs in one call, so it must not block."""


class TokenEngine(Protocol):
    """The running engine, as its callers see it. Any thread may call it."""

    stats: EngineStats
    max_model_len: int
    vocab_size: int
    failure: QuantServeError | None  # set once, when the engine has died

    def submit(self, request: Request, outbox: Outbox) -> None:
        """Queue a request, or raise InvalidRequest (empty, too long, ids out of range) or RankFailure."""

    def cancel(self, request_id: int) -> None:
        """Free what it holds. An output already on its way may still arrive. Harmless when it has ended."""
