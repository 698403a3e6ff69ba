"""Repetition, presence and frequency penalties. Each token is counted once, in a table beside the logits."""

from __future__ import annotations

from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from quantserve.runner.last_samples import LastSamples
from quantserve.runner.requests import RequestState
from quantserve.runner.rows import Rows
from quantserve.runner.sampling_inputs import RequestSettings, SamplingInputs
from quantserve.runner.upload import upload
from quantserve_kernels.ops import Ops
from quantserve_kernels.penalties import IN_ANSWER, IN_PROMPT
from quantserve_kernels.sampling import NO_TOKEN

_NOT_STARTED = -1


class _Drafting(NamedTuple):
    first_row: int  # of the logits
    request_index: int
    tokens: list[int]  # to count before each of its rows: its last known token, and then its drafts


class Penalties:
    """A pass counts each row's own token, and then changes its logits. An unpenalized row's settings change nothing."""

    def __init__(
        self,
        ops: Ops,
        running: dict[int, RequestState],
        settings: RequestSettings,
        vocab_size: int,
        last_samples: LastSamples | None,
    ) -> None:
        self._ops = ops
        self._running = running
        self._last_samples = last_samples
        self._draft_inputs = cache(partial(SamplingInputs, settings=settings, device=ops.device))  # by their rows
        # By request index. A row is cleared when a penalized request first needs it, and until then may hold anything.
        self._counts = torch.empty(settings.nobody + 1, vocab_size, dtype=torch.int32, device=ops.device)
        self._penalized: set[int] = set()
        self._behind: dict[int, int] = {}  # how many tokens are counted, if it may not be all before its next row's

    def admit(self, index: int, request: RequestState) -> None:
        sampling = request.sampling
        self._penalized.discard(index)
        self._behind.pop(index, None)
        if sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1:
            self._penalized.add(index)
            self._behind[index] = _NOT_STARTED

    def apply_to(self, rows: Rows) -> bool:
        return rows.has_any(self._penalized)

    def take_new_tokens(self, rows: Rows) -> np.ndarray:
        """For each sampled row, the token that its pass must count. All before a chunk's first are counted now."""
        tokens = rows.of_sampled(rows.token_ids)
        if not self._behind and not rows.has_drafts:
            return tokens
        tokens = tokens.copy()
        row = rows.decodes
        columns = (column[rows.decodes :].tolist() for column in (rows.request_indexes, rows.samples, rows.ends))
        for index, samples, end in zip(*columns, strict=True):
            if samples and index in self._penalized:
                length = end - samples + 1
                if (counted := self._behind.pop(index, length - 1)) != length - 1:
                    self._catch_up(index, counted, length)
                    tokens[row] = NO_TOKEN
                if samples > 1:  # some of its drafts may be accepted
                    self._behind[index] = length
            row += samples
        return tokens

    def apply(self, logits: Tensor, inputs: SamplingInputs) -> None:
        """To rows that have no drafts. It can be recorded."""
        if self._last_samples is not None:
            self._last_samples.fill_in(inputs.penalized.request_indexes, inputs.penalized.new_tokens)
        self._ops.penalize(logits, self._counts, inputs.penalized)

    def apply_with_drafts(self, logits: Tensor, rows: Rows, new_tokens: np.ndarray) -> None:
        """Each later row counts the drafts up to its own. They may be rejected, so they are taken out again."""
        drafting = []
        row = 0
        for index, samples in zip(rows.request_indexes.tolist(), rows.samples.tolist(), strict=True):
            if samples and index in self._penalized:
                drafting.append(_Drafting(row, index, new_tokens[row : row + samples].tolist()))
            row += samples
        for depth in range(max((len(each.tokens) for each in drafting), default=0)):
            entries = [(first + depth, index, own[depth]) for first, index, own in drafting if depth < len(own)]
            inputs = self._draft_inputs(len(entries))
            inputs.write_penalized(*np.array(entries).T)
            self._ops.penalize(logits, self._counts, inputs.penalized)
        for _, index, tokens in drafting:
            self._add(index, tokens[1:], -IN_ANSWER)

    def _catch_up(self, index: int, counted: int, length: int) -> None:
        """Count a request's tokens up to `length`: all of them at first, and later any drafts that were accepted."""
        request = self._running[index]
        if counted == _NOT_STARTED:
            prompt = upload(np.array(request.tokens[: request.prompt_length]), torch.int64, self._ops.device)
            self._counts[index].zero_().index_fill_(0, prompt, IN_PROMPT)
            counted = request.prompt_length
        self._add(index, request.tokens[counted:length], IN_ANSWER)

    def _add(self, index: int, tokens: list[int], amount: int) -> None:
        if tokens:
            cells = upload(np.array(tokens), torch.int64, self._ops.device)
            self._counts[index].index_add_(0, cells, torch.full_like(cells, amount, dtype=torch.int32))
