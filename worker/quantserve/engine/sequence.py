"""One request's progress through the engine."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np

from quantserve.engine.acceptance import Guess, Streak
from quantserve.engine.cache.digests import BlockDigests
from quantserve.engine.constraints import Constraint
from quantserve.engine.messages import Image, Output, Request
from quantserve.engine.ngram import NgramLookup
from quantserve.engine.scores import Scores
from quantserve.engine.step import Chunk, StepResult
from quantserve.errors import GenerationError, NonFiniteLogits
from quantserve.plan.capacity import Capacity

_NOT_FINITE = (
    "The model's output was not finite. If float16 overflowed, use --dtype bfloat16; "
    "otherwise check the checkpoint with `quantserve verify`."
)


@dataclass(slots=True, kw_only=True, eq=False)
class Sequence:
    id: int
    group: int | None
    request: Request
    tokens: list[int]
    prompt_length: int
    given_length: int  # of the prompt and any resumed answer
    max_length: int
    pause_length: int  # at which it cannot simply go on: `max_length`, or one past LongRoPE's short context
    stop_token_ids: frozenset[int]
    constraint: Constraint | None
    scores: Scores | None
    whole_images: tuple[Image, ...]  # whose tokens see each other, so that no chunk may end inside one
    is_uncut: bool = False  # its prompt is one chunk
    ended: bool = False
    adapter_slot: int = -1  # where the ranks hold its adapter, from when the scheduler has it

    # The step writer's.
    scheduled: int = 0  # positions that are cached, or will be when the steps in flight are done
    steps_in_flight: int = 0
    samples_in_flight: int = 0
    is_announced: bool = False  # whether the ranks know its index

    # The cache manager's.
    reserved: int = 0  # positions that have room in the cache
    committed_blocks: int = 0
    expected_hit: int = 0  # while it waits: about how many of its tokens the prefix cache has
    digests: BlockDigests

    # The scheduler's.
    index: int = -1  # its row in the ranks' tables while it runs
    cached_tokens: int = 0
    scheduled_at: float = 0.0
    priority: float = 0
    tenant_priority: float = 0
    order: tuple[float, ...] = ()  # among all tenants' sequences; lower goes first
    arrival: int = 0  # these three are ticks of the scheduler's clock
    queued_at: int = 0
    admitted_at: int = 0
    times_outranked: int = 0
    steps_holding_queue: int = 0

    # The decode batch's. While it is a member, `tokens` and the step writer's fields lag behind.
    batch_row: int = -1
    batch_written: int = 0  # the batch's first step whose row is not in `scheduled`
    batch_taken: int = 0  # and whose token is not in `tokens`
    batch_due: int = 0

    # The speculator's.
    ngrams: NgramLookup
    guess: Guess | None = None
    streak: Streak = field(default_factory=Streak)
    drafter_length: int = 0  # the tokens that a draft model has read since its admission

    @classmethod
    def of(cls, request: Request, capacity: Capacity, constraint: Constraint | None) -> Sequence:
        sampling = request.sampling
        tokens = [*request.prompt, *request.resumed]
        max_length = min(len(request.prompt) + sampling.max_tokens, capacity.max_model_len)
        max_length = max(max_length, len(tokens))
        is_short = len(tokens) <= capacity.short_context
        return cls(
            id=request.id,
            group=request.group,
            request=request,
            tokens=tokens,
            prompt_length=len(request.prompt),
            given_length=len(tokens),
            max_length=max_length,
            pause_length=min(max_length, capacity.short_context + 1) if is_short else max_length,
            stop_token_ids=sampling.stop_token_ids,
            constraint=constraint,
            scores=Scores(request) if Scores.are_wanted(request) else None,
            whole_images=tuple(request.images) if capacity.image_tokens else (),
            is_uncut=capacity.whole_prompts,
            digests=BlockDigests(request, tokens, is_short=is_short),
            ngrams=NgramLookup(tokens),
        )

    @property
    def settled(self) -> int:
        """The scheduled positions whose tokens are certain: no drafts, and none that is still being sampled."""
        return min(self.scheduled, len(self.tokens))

    @property
    def tokens_left(self) -> int:
        """To compute before its next token. While it waits, that is an estimate."""
        if self.index < 0:
            return len(self.tokens) - self.expected_hit
        return len(self.tokens) - self.scheduled

    @property
    def last_position(self) -> int:
        """Of the row whose token takes it to `pause_length`."""
        return self.pause_length - 2

    @property
    def must_read_prompt(self) -> bool:
        """Whether it wants something from each position, which a prefix hit would skip."""
        return self.is_uncut or (self.scores is not None and self.scores.needs_every_row)

    @property
    def has_outgrown(self) -> bool:
        """Whether its last token took it past LongRoPE's short context, so that all it has cached is stale."""
        return self.pause_length <= len(self.tokens) < self.max_length and not self.ended

    def become_long(self) -> None:
        self.pause_length = self.max_length
        self.digests = BlockDigests(self.request, self.tokens, is_short=False)

    @property
    def fewest_rows(self) -> int:
        """That its next chunk can have: one, or the rest of an image or of an uncut prompt."""
        if self.is_uncut:
            return len(self.tokens) - self.scheduled
        for image in self.whole_images:
            if image.start <= self.scheduled < image.start + image.length:
                return image.start + image.length - self.scheduled
        return 1

    def chunk_end(self, latest: int) -> int:
        """The last position, up to `latest`, at which a chunk may end."""
        if self.is_uncut and latest < len(self.tokens):
            return 0
        for image in self.whole_images:
            if image.start < latest < image.start + image.length:
                return image.start
        return min(latest, len(self.tokens))

    def append_tokens(self, chunk: Chunk, sampled: list[int], result: StepResult) -> Output | None:
        """Take in a chunk's result. Returns what the request should hear of it, if anything."""
        output = Output(self.id, sampled, self.cached_tokens, self.scheduled_at)
        if len(sampled) == 1:
            output.finish_reason = self._append(sampled[0])
        elif sampled:
            self._append_accepted(chunk.new_tokens[1:], output)
        elif chunk.end == self.max_length:
            output.finish_reason = "length"
            output.pooled = result.pooled.get(chunk.request_index)
            if output.pooled is not None and not np.isfinite(output.pooled).all():
                raise GenerationError(_NOT_FINITE)
        if self.scores is not None:
            self.scores.collect(chunk, result, output, len(self.tokens))
        if output.token_ids or output.finish_reason:
            return output
        return None

    def _append_accepted(self, drafts: Iterable[int], output: Output) -> None:
        """A draft stands only if it is the very token that the target sampled. What follows a rejected one is void."""
        sampled = output.token_ids
        output.token_ids = []
        for token, draft in zip_longest(sampled, drafts):
            output.token_ids.append(token)
            output.finish_reason = self._append(token)
            if output.finish_reason or token != draft:
                break
        self.scheduled -= len(sampled) - len(output.token_ids)

    def _append(self, token: int) -> str | None:
        """Returns why the answer ends with this token, if it does."""
        if token < 0:
            raise NonFiniteLogits
        self.tokens.append(token)
        if token in self.stop_token_ids:
            return "stop"
        if len(self.tokens) >= self.max_length:
            return "length"
        if self.constraint is not None:
            self.constraint.advance(token)
        return None
