"""Gather the log-probabilities that a request asked for, over its chunks."""

from __future__ import annotations

import math

import numpy as np

from quantserve.engine.messages import Logprobs, Output, Request
from quantserve.engine.step import Chunk, StepResult
from quantserve.errors import NonFiniteLogits


class Scores:
    """Rows are stored by position, which discards rejected drafts, and rows that a preemption made us read twice."""

    def __init__(self, request: Request) -> None:
        self._prompt_length = len(request.prompt)
        self._prompt_logprobs: list[Logprobs] | None = None  # None once they are delivered
        self._distributions: list[np.ndarray] | None = None
        if request.sampling.prompt_logprobs is not None:
            self._prompt_logprobs = []
        if request.wants_distributions:
            self._distributions = []

    @staticmethod
    def are_wanted(request: Request) -> bool:
        sampling = request.sampling
        return request.wants_distributions or sampling.logprobs is not None or sampling.prompt_logprobs is not None

    @property
    def needs_every_row(self) -> bool:
        return self._prompt_logprobs is not None or self._distributions is not None

    def collect(self, chunk: Chunk, result: StepResult, output: Output, length: int) -> None:
        """Add to `output` what is due. The sequence now has `length` tokens."""
        index = chunk.request_index
        if index in result.logprobs:
            output.logprobs = result.logprobs[index][: len(output.token_ids)]

        if self._prompt_logprobs is not None:
            self._prompt_logprobs[chunk.start :] = result.prompt_logprobs.get(index, [])
            if output.token_ids or output.finish_reason:
                output.prompt_logprobs = self._prompt_logprobs[: self._prompt_length - 1]
                self._prompt_logprobs = None
                if not all(math.isfinite(entry.chosen) for entry in output.prompt_logprobs):
                    raise NonFiniteLogits

        if self._distributions is not None:
            self._distributions[chunk.start :] = result.distributions[index]
            if output.finish_reason:
                tokens_read = length - 1 if output.token_ids else length
                output.distributions = np.stack(self._distributions[:tokens_read])
