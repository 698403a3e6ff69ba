"""Repetition, presence and frequency penalties. Each token is counted once, in a table beside the logits."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from quantserve.engine.step import PENDING_TOKEN
from quantserve.runner.last_samples import LastSamples
from quantserve.runner.requests import RequestState
from quantserve.runner.rows import Rows
from quantserve.runner.upload import Staged, upload
from quantserve_kernels.ops import Ops
from quantserve_kernels.penalties import IN_ANSWER, IN_PROMPT, PenalizedRows
from quantserve_kernels.sampling import NO_TOKEN

_NOT_STARTED = -1


class Penalties:
    def __init__(self, ops: Ops, running: dict[int, RequestState], max_requests: int, vocab_size: int) -> None:
        self._ops = ops
        self._running = running
        # A row is cleared when a request first needs it, so a CPU spends no memory on the others.
        self._counts = torch.empty(max_requests, vocab_size, dtype=torch.int32, device=ops.device)
        self._counted: dict[int, int] = {}  # by the index of each penalized request: how many of its tokens
        self._settings = np.zeros((3, max_requests), np.float32)
        self._staged = cache(partial(_stage_entries, device=ops.device))  # by their number

    def admit(self, index: int, request: RequestState) -> None:
        sampling = request.sampling
        self._counted.pop(index, None)
        if sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1:
            self._counted[index] = _NOT_STARTED
        self._settings[:, index] = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty

    def prepare(self, rows: Rows, last_samples: LastSamples | None) -> Callable[[Tensor], None] | None:
        """A function that counts the step's new tokens, and penalizes the logits of its sampled rows."""
        if self._counted.keys().isdisjoint(rows.request_indexes):
            return None
        token_ids = rows.of_sampled(rows.token_ids)  # each chunk's last known token, and then its drafts
        entries: list[int] = []  # a row of logits, its request's index, and the token to count
        drafting = []
        row = 0
        for index, samples, end in zip(rows.request_indexes, rows.samples, rows.ends, strict=True):
            if samples and index in self._counted:
                length = end - samples + 1
                token = token_ids[row]
                if self._counted[index] != length - 1:
                    self._catch_up(index, length)
                    token = NO_TOKEN
                self._counted[index] = length
                entries += row, index, token
                if samples > 1:
                    drafting.append((row, index, token_ids[row + 1 : row + samples]))
            row += samples
        if not entries:
            return None
        penalized = self._upload(entries)
        if last_samples is not None and PENDING_TOKEN in token_ids:
            last_samples.fill_in(penalized.request_indexes, penalized.new_tokens)

        def penalize(logits: Tensor) -> None:
            self._ops.penalize(logits, self._counts, penalized)
            if drafting:
                self._penalize_drafts(logits, drafting)

        return penalize

    def _catch_up(self, index: int, length: int) -> None:
        """Count a request's tokens up to `length`: all of them at first, and later any drafts that were accepted."""
        request = self._running[index]
        if self._counted[index] == _NOT_STARTED:
            prompt = upload(np.array(request.tokens[: request.prompt_length]), torch.int64, self._ops.device)
            self._counts[index].zero_().index_fill_(0, prompt, IN_PROMPT)
            self._counted[index] = request.prompt_length
        self._add(index, request.tokens[self._counted[index] : length], IN_ANSWER)

    def _penalize_drafts(self, logits: Tensor, drafting: list[tuple[int, int, list[int]]]) -> None:
        """Each later row counts the drafts up to its own. They may be rejected, so they are taken out again."""
        for depth in range(max(len(drafts) for _, _, drafts in drafting)):
            entries: list[int] = []
            for row, index, drafts in drafting:
                if depth < len(drafts):
                    entries += row + 1 + depth, index, drafts[depth]
            self._ops.penalize(logits, self._counts, self._upload(entries))
        for _, index, drafts in drafting:
            self._add(index, drafts, -IN_ANSWER)

    def _add(self, index: int, tokens: list[int], amount: int) -> None:
        if tokens:
            cells = upload(np.array(tokens), torch.int64, self._ops.device)
            self._counts[index].index_add_(0, cells, torch.full_like(cells, amount, dtype=torch.int32))

    def _upload(self, entries: list[int]) -> PenalizedRows:
        """It is good until the next call."""
        staged, penalized = self._staged(len(entries) // 3)
        staged.host[:3] = np.array(entries, np.int32).reshape(-1, 3).T
        staged.host[3:].view(np.float32)[:] = self._settings.take(staged.host[1], axis=1)
        staged.send()
        return penalized


def _stage_entries(entries: int, device: torch.device) -> tuple[Staged, PenalizedRows]:
    staged = Staged(6, entries, device)
    logit_rows, indexes, tokens = staged.device[:3]
    repetition, presence, frequency = staged.device[3:].view(torch.float32)
    penalized = PenalizedRows(
        rows=logit_rows,
        request_indexes=indexes,
        new_tokens=tokens,
        repetition=repetition,
        presence=presence,
        frequency=frequency,
    )
    return staged, penalized
