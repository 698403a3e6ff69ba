"""Repetition, presence and frequency penalties. Each token is counted once, in a table beside the logits."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from quantserve.engine.step import has_penalties
from quantserve.runner.inputs import upload
from quantserve.runner.requests import RequestState
from quantserve.runner.rows import Rows
from quantserve_kernels.ops import Ops
from quantserve_kernels.penalties import IN_ANSWER, IN_PROMPT, PenalizedRows

_NOT_STARTED = -1


class Penalties:
    def __init__(self, ops: Ops, running: dict[int, RequestState], max_requests: int, vocab_size: int) -> None:
        self._ops = ops
        self._running = running
        self._vocab_size = vocab_size
        # A row is cleared when a request first needs it, so a CPU spends no memory on the others.
        self._counts = torch.empty(max_requests, vocab_size, dtype=torch.int32, device=ops.device)
        self._counted = np.full(max_requests, _NOT_STARTED)  # how many of each request's tokens are in the counts
        self._penalized: set[int] = set()
        self._settings = np.zeros((3, max_requests), np.float32)

    def admit(self, index: int, request: RequestState) -> None:
        sampling = request.sampling
        self._penalized.discard(index)
        if has_penalties(sampling):
            self._penalized.add(index)
        self._counted[index] = _NOT_STARTED
        self._settings[:, index] = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty

    def prepare(self, rows: Rows) -> Callable[[Tensor], None] | None:
        """Count the step's new tokens. The function returned penalizes the logits of its sampled rows."""
        if self._penalized.isdisjoint(rows.request_indexes):
            return None
        chunks = np.array([rows.request_indexes, rows.samples, rows.ends])
        is_chosen = np.array([index in self._penalized for index in rows.request_indexes]) & (chunks[1] > 0)
        if not is_chosen.any():
            return None
        indexes, samples, ends = chunks[:, is_chosen]
        first_logits = chunks[1].cumsum()[is_chosen] - samples
        sampled_ids = np.array(rows.of_sampled(rows.token_ids))  # each chunk's last known token, and then its drafts
        self._count(indexes, sampled_ids[first_logits], lengths=ends - samples + 1)
        first = self._rows(indexes, first_logits)
        most_samples = int(samples.max())

        def penalize(logits: Tensor) -> None:
            self._ops.penalize(logits, self._counts, first)
            # Each later row counts the drafts up to its own. They may be rejected, so they are taken out again.
            drafts = []
            for depth in range(1, most_samples):
                deep = depth < samples
                drafts.append((indexes[deep], sampled_ids[first_logits[deep] + depth]))
                self._add(*drafts[-1], IN_ANSWER)
                self._ops.penalize(logits, self._counts, self._rows(indexes[deep], first_logits[deep] + depth))
            for owners, tokens in drafts:
                self._add(owners, tokens, -IN_ANSWER)

        return penalize

    def _count(self, indexes: np.ndarray, last_tokens: np.ndarray, lengths: np.ndarray) -> None:
        """Bring these requests' counts up to their first `lengths` tokens. Most lack only the last."""
        lacks_one = self._counted[indexes] == lengths - 1
        owners = indexes[lacks_one].tolist()
        tokens = last_tokens[lacks_one].tolist()
        for index, length in zip(indexes[~lacks_one].tolist(), lengths[~lacks_one].tolist(), strict=True):
            request = self._running[index]
            if self._counted[index] == _NOT_STARTED:
                self._count_prompt(index, request)
            answered = request.tokens[self._counted[index] : length]
            owners += [index] * len(answered)
            tokens += answered
        self._add(np.array(owners, np.int64), np.array(tokens, np.int64), IN_ANSWER)
        self._counted[indexes] = lengths

    def _count_prompt(self, index: int, request: RequestState) -> None:
        prompt = upload(np.array(request.tokens[: request.prompt_length]), torch.int64, self._ops.device)
        self._counts[index].zero_().index_fill_(0, prompt, IN_PROMPT)
        self._counted[index] = request.prompt_length

    def _add(self, indexes: np.ndarray, tokens: np.ndarray, amount: int) -> None:
        cells = upload(indexes.astype(np.int64) * self._vocab_size + tokens, torch.int64, self._ops.device)
        self._counts.view(-1).index_add_(0, cells, torch.full_like(cells, amount, dtype=torch.int32))

    def _rows(self, indexes: np.ndarray, rows: np.ndarray) -> PenalizedRows:
        device = self._ops.device
        places = np.array([rows, indexes], np.int32)
        logit_rows, request_indexes = upload(places, torch.int32, device)
        repetition, presence, frequency = upload(self._settings.take(indexes, axis=1), torch.float32, device)
        return PenalizedRows(
            rows=logit_rows,
            request_indexes=request_indexes,
            repetition=repetition,
            presence=presence,
            frequency=frequency,
        )
