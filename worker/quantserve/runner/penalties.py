"""Repetition, presence and frequency penalties. Each token is counted once, in a table beside the logits."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from quantserve.engine.step import Chunk
from quantserve.runner.inputs import upload
from quantserve.runner.requests import RequestState
from quantserve_kernels.ops import Ops
from quantserve_kernels.penalties import IN_ANSWER, IN_PROMPT, PenalizedRows

_NOT_STARTED = -1


class Penalties:
    def __init__(self, ops: Ops, max_requests: int, vocab_size: int) -> None:
        self._ops = ops
        self._vocab_size = vocab_size
        # A row is cleared when a request first needs it, so a CPU spends no memory on the others.
        self._counts = torch.empty(max_requests, vocab_size, dtype=torch.int32, device=ops.device)
        self._counted = [_NOT_STARTED] * max_requests  # how many of each request's tokens are in the counts
        self._settings = np.zeros((3, max_requests), np.float32)

    def admit(self, index: int, request: RequestState) -> None:
        sampling = request.sampling
        self._counted[index] = _NOT_STARTED
        self._settings[:, index] = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty

    def prepare(
        self, chunks: Sequence[Chunk], first_rows: Sequence[int], running: dict[int, RequestState]
    ) -> Callable[[Tensor], None]:
        """Count the chunks' new tokens. The function returned penalizes their rows of logits, from `first_rows` on."""
        cells = []
        for index, _, end, _, samples in chunks:
            request = running[index]
            if self._counted[index] == _NOT_STARTED:
                self._count_prompt(index, request)
            settled = end - samples + 1
            for token in request.tokens[self._counted[index] : settled]:
                cells.append(index * self._vocab_size + token)
            self._counted[index] = settled
        self._add(cells, IN_ANSWER)
        first = self._rows([chunk.request_index for chunk in chunks], first_rows)
        drafting = [(chunk, row) for chunk, row in zip(chunks, first_rows, strict=True) if chunk.samples > 1]

        def penalize(logits: Tensor) -> None:
            self._ops.penalize(logits, self._counts, first)
            if drafting:
                self._penalize_drafts(logits, drafting)

        return penalize

    def _count_prompt(self, index: int, request: RequestState) -> None:
        prompt = upload(np.array(request.tokens[: request.prompt_length]), torch.int64, self._ops.device)
        self._counts[index].zero_().index_fill_(0, prompt, IN_PROMPT)
        self._counted[index] = request.prompt_length

    def _penalize_drafts(self, logits: Tensor, drafting: list[tuple[Chunk, int]]) -> None:
        """Each row after a draft counts the drafts before it. They may be rejected, so they are taken out again."""
        added = []
        for depth in range(1, max(chunk.samples for chunk, _ in drafting)):
            deep = [(chunk, row) for chunk, row in drafting if depth < chunk.samples]
            indexes = [chunk.request_index for chunk, _ in deep]
            cells = [chunk.request_index * self._vocab_size + chunk.new_tokens[depth] for chunk, _ in deep]
            self._add(cells, IN_ANSWER)
            added += cells
            self._ops.penalize(logits, self._counts, self._rows(indexes, [row + depth for _, row in deep]))
        self._add(added, -IN_ANSWER)

    def _add(self, cells: list[int], amount: int) -> None:
        where = upload(np.array(cells, np.int64), torch.int64, self._ops.device)
        self._counts.view(-1).index_add_(0, where, torch.full_like(where, amount, dtype=torch.int32))

    def _rows(self, indexes: list[int], rows: Sequence[int]) -> PenalizedRows:
        device = self._ops.device
        places = np.array([rows, indexes], np.int32)
        logit_rows, request_indexes = upload(places, torch.int32, device)
        repetition, presence, frequency = upload(self._settings.take(places[1], axis=1), torch.float32, device)
        return PenalizedRows(
            rows=logit_rows,
            request_indexes=request_indexes,
            repetition=repetition,
            presence=presence,
            frequency=frequency,
        )
