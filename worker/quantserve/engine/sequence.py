"""One request's progress through the engine."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import zip_longest

from quantserve.engine.cache.digests import BlockDigests
from quantserve.engine.constraints import Constraint
from quantserve.engine.messages import Output, Request
from quantserve.engine.ngram import NgramLookup
from quantserve.engine.scores import Scores
from quantserve.engine.step import Chunk, StepResult, has_penalties
from quantserve.errors import NonFiniteLogits


class Sequence:
    def __init__(self, request: Request, max_model_len: int, constraint: Constraint | None = None) -> None:
        sampling = request.sampling
        self.request = request
        self.id = request.id
        self.constraint = constraint
        self.tokens = [*request.prompt, *request.resumed]
        self.prompt_length = len(request.prompt)
        self.given_length = len(self.tokens)
        self.max_length = max(min(self.prompt_length + sampling.max_tokens, max_model_len), self.given_length)
        self.digests = BlockDigests(request, self.tokens)
        self.ngrams = NgramLookup(self.tokens)
        # A step for such a sequence can be prepared only once the last one's token is known.
        self.needs_last_token = has_penalties(sampling) or constraint is not None
        self.ended = False

        # The scheduler's.
        self.index: int = -1  # its row in the ranks' tables while it runs
        self.priority: float = 0
        self.arrival = 0  # these three are ticks of the scheduler's clock
        self.queued_at = 0
        self.admitted_at = 0
        self.expected_hit = 0  # tokens that the prefix cache had when it was queued
        self.times_outranked = 0
        self.steps_holding_queue = 0
        self.cached_tokens = 0
        self.scheduled_at = 0.0

        # The cache manager's.
        self.reserved = 0  # positions that have room in the cache
        self.committed_blocks = 0

        # The step writer's.
        self.scheduled = 0  # positions that are cached, or will be when the steps in flight are done
        self.steps_in_flight = 0
        self.samples_in_flight = 0
        self.is_announced = False  # whether the ranks know its index

        self._stop_token_ids = sampling.stop_token_ids
        self._scores = Scores(request) if Scores.are_wanted(request) else None

    @property
    def settled(self) -> int:
        """The scheduled positions whose tokens are certain: no drafts, and none that is still being sampled."""
        return min(self.scheduled, len(self.tokens))

    @property
    def must_read_prompt(self) -> bool:
        """Whether it wants something from each position, which a prefix hit would skip."""
        return self._scores is not None and self._scores.needs_every_row

    def append_tokens(self, chunk: Chunk, sampled: list[int], result: StepResult) -> Output | None:
        """Take in a chunk's result. Returns what the request should hear of it, if anything."""
        output = Output(self.id, sampled, self.cached_tokens, self.scheduled_at)
        if len(sampled) == 1:
            output.finish_reason = self._append(sampled[0])
        elif sampled:
            self._append_accepted(chunk.new_tokens[1:], output)
        elif chunk.end == self.max_length:
            output.finish_reason = "length"
        if self._scores is not None:
            self._scores.collect(chunk, result, output, len(self.tokens))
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
        if token in self._stop_token_ids:
            return "stop"
        if len(self.tokens) >= self.max_length:
            return "length"
        if self.constraint is not None:
            self.constraint.advance(token)
        return None
