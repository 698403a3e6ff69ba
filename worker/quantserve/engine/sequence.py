"""One request's progress through the engine."""

from __future__ import annotations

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
        output = Output(self.request.id, [], self.cached_tokens, self.scheduled_at)
        drafts_left = len(sampled) - 1
        for token in sampled:
            self._append(token, output)
            # A draft stands only if it is the very token that the target sampled.
            if not drafts_left or output.finish_reason or token != chunk.new_tokens[-drafts_left]:
                self.scheduled -= drafts_left
                break
            drafts_left -= 1
        if not sampled and chunk.end == self.max_length:
            output.finish_reason = "length"
        if self._scores is not None:
            self._scores.collect(chunk, result, output, len(self.tokens))
        if output.token_ids or output.finish_reason:
            return output
        return None

    def _append(self, token: int, output: Output) -> None:
        if token < 0:
            raise NonFiniteLogits
        self.tokens.append(token)
        output.token_ids.append(token)
        if token in self._stop_token_ids:
            output.finish_reason = "stop"
        elif len(self.tokens) >= self.max_length:
            output.finish_reason = "length"
        elif self.constraint is not None:
            self.constraint.advance(token)
