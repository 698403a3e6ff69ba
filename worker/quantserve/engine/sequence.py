"""One request's progress through the engine."""

from __future__ import annotations

import hashlib
import math
from array import array
from dataclasses import replace
from typing import Any

import numpy as np

from quantserve.engine.blocks import BLOCK_SIZE
from quantserve.engine.constraints import Constraint
from quantserve.engine.messages import Logprobs, Output, Request
from quantserve.engine.step import NO_PIXELS, StepResult, Work
from quantserve.errors import GenerationError


class NonFiniteLogits(GenerationError):
    def __init__(self) -> None:
        super().__init__(
            "The model's logits were not finite, so nothing was sampled. If it runs in float16, use "
            "--dtype bfloat16; otherwise check the checkpoint with `quantserve verify`."
        )


class Sequence:
    def __init__(self, request: Request, max_model_len: int, constraint: Constraint | None) -> None:
        self.constraint = constraint
        sampling = request.sampling
        self.request = request
        self.tokens = [*request.prompt, *request.resumed]
        self.prompt_length = len(request.prompt)
        self.max_length = min(self.prompt_length + sampling.max_tokens, max_model_len)
        self.penalized = bool(
            sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        )
        # A step for such a sequence can be prepared only once the last one's token is known.
        self.needs_last_token = self.penalized or constraint is not None

        self.seat = -1
        self.blocks: list[int] = []
        self.scheduled = 0  # positions that are cached, or will be when the steps in flight are done
        self.remembered = 0  # leading blocks that the prefix cache has been told of
        self.drafted = 0  # positions in the draft model's cache
        self.state = 0
        self.steps_in_flight = 0
        self.samples_in_flight = 0
        self.ended = False
        self.cached_tokens = 0
        self.scheduled_at = 0.0

        self._salt_digest = hashlib.sha256(request.cache_salt).digest()  # of another length than a block's
        self._digests: list[bytes] = []
        self._prompt_logprobs: list[Logprobs] | None = None if sampling.prompt_logprobs is None else []
        self._distributions: list[Any] = []

    @property
    def must_read_prompt(self) -> bool:
        """Whether it wants something from each position, which a prefix hit would skip."""
        return self._prompt_logprobs is not None or self.request.wants_distributions

    def digest(self, block: int) -> bytes:
        """Names everything that a full block's contents depend on."""
        while len(self._digests) <= block:
            start = len(self._digests) * BLOCK_SIZE
            hasher = hashlib.blake2b(self._digests[-1] if self._digests else self._salt_digest, digest_size=16)
            hasher.update(array("i", self.tokens[start : start + BLOCK_SIZE]))
            for image in self.request.images:
                if start <= image.start < start + BLOCK_SIZE:
                    hasher.update(image.digest + array("i", (image.start, *image.grid)).tobytes())
            self._digests.append(hasher.digest())
        return self._digests[block]

    def take_rows(self, count: int) -> Work:
        request, tokens = self.request, self.tokens
        start = self.scheduled
        end = self.scheduled = start + count
        samples = int(len(tokens) <= end < self.max_length)
        self.steps_in_flight += 1
        self.samples_in_flight += samples
        work = Work(self.seat, tokens[start:end], start, self.blocks, request.sampling, samples, self.state)
        self.state = work.new_state  # until `absorb` learns that drafts were accepted
        if end < len(tokens):
            work.following = tokens[end]
        if request.images:
            work.images = [
                image if start < image.start + image.length and image.start < end else replace(image, pixels=NO_PIXELS)
                for image in request.images
            ]
        if self.penalized and samples:
            work.history = tokens[: self.prompt_length], tokens[self.prompt_length :]
        work.scores_prompt = self._prompt_logprobs is not None and start < self.prompt_length - 1
        work.wants_distributions = request.wants_distributions
        return work

    def absorb(self, work: Work, sampled: list[int], result: StepResult, index: int) -> Output | None:
        """Take in a finished step. Returns what the request should hear of it, if anything."""
        output = Output(self.request.id, [], cached_tokens=self.cached_tokens, scheduled_at=self.scheduled_at)
        for row, token in enumerate(sampled):
            self._append(token, output)
            # A draft stands only if it is the very token that the target sampled.
            rest = len(sampled) - row - 1
            if not rest or output.finish_reason or token != work.tokens[-rest]:
                self.scheduled -= rest
                self.state = row
                break
        if not sampled and work.following is None:
            output.finish_reason = "length"
        if index in result.logprobs:
            output.logprobs = result.logprobs[index][: len(output.token_ids)]
        if self.must_read_prompt:
            self._collect_scores(work, result, index, output)
        return output if output.token_ids or output.finish_reason else None

    def _append(self, token: int, output: Output) -> None:
        if token < 0:
            raise NonFiniteLogits
        self.tokens.append(token)
        output.token_ids.append(token)
        if token in self.request.sampling.stop_token_ids:
            output.finish_reason = "stop"
        elif len(self.tokens) >= self.max_length:
            output.finish_reason = "length"
        elif self.constraint is not None:
            self.constraint.advance(token)

    def _collect_scores(self, work: Work, result: StepResult, index: int, output: Output) -> None:
        # Assigning by position discards rejected drafts, and rows that a preemption made us read twice.
        if self._prompt_logprobs is not None:
            self._prompt_logprobs[work.start :] = result.prompt_logprobs.get(index, [])
            if output.token_ids or output.finish_reason:
                output.prompt_logprobs = self._prompt_logprobs[: self.prompt_length - 1]
                self._prompt_logprobs = None
                if not all(math.isfinite(entry.chosen) for entry in output.prompt_logprobs):
                    raise NonFiniteLogits
        if self.request.wants_distributions:
            self._distributions[work.start :] = result.distributions[index]
            if output.finish_reason:
                output.distributions = np.stack(self._distributions[: len(self.tokens) - bool(output.token_ids)])
