"""The ranks' side of speculative decoding. Both drafters page their caches by the target's page tables."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from quantserve.engine.step import Chunk, StateSlots
from quantserve.models.describe.caches import FULL, RECURRENT
from quantserve.models.interface import Model, Stage
from quantserve.plan.capacity import Capacity
from quantserve.plan.memory import DRAFT_STATE_SLOTS
from quantserve.runner.forward import Forward
from quantserve.runner.positions import with_positions
from quantserve.runner.requests import RequestTable
from quantserve.runner.rows import Rows
from quantserve.runner.sampler import Sampler
from quantserve.runner.upload import upload, upload_rows
from quantserve_kernels.ops import Ops


class Drafter(ABC):
    def __init__(self, forward: Forward, ops: Ops, requests: RequestTable, vocab_size: int) -> None:
        self._forward = forward
        self._ops = ops
        self._requests = requests
        self._vocab_size = vocab_size  # the target's: the two may be padded differently

    def admit(self, index: int) -> None:  # noqa: B027
        """A request has begun to run, or has begun again after a preemption."""

    def follow(self, chunks: Sequence[Chunk], rows: Rows, hidden: Tensor, sampled: Tensor | None) -> None:  # noqa: B027
        """See a step of the target."""

    def draft(self, chunks: Sequence[Chunk], length: int, sampler: Sampler) -> list[list[int]]:
        """`length` tokens after each chunk's one, drawn with the noise that the target will use."""
        hidden = self._last_hidden(chunks)
        drafts = []
        while True:
            settings = sampler.settings(Rows.of(chunks, [0] * len(chunks)))
            logits = self._forward.model.logits(hidden)[:, : self._vocab_size].contiguous()
            drafts.append(self._ops.sample(logits, settings).clamp(min=0))
            if len(drafts) == length:
                return torch.stack(drafts, 1).tolist()
            chunks = [_moved(chunk, 1) for chunk in chunks]
            rows = self._guess_rows(chunks, hidden, is_first=len(drafts) == 1)
            guessing = self._forward.prepare(rows)
            guessing.token_ids.copy_(drafts[-1])
            hidden = guessing.run()

    @abstractmethod
    def _last_hidden(self, chunks: Sequence[Chunk]) -> Tensor:
        """For each chunk, the hidden state that predicts the token after it."""

    @abstractmethod
    def _guess_rows(self, chunks: Sequence[Chunk], hidden: Tensor, *, is_first: bool) -> Rows:
        """The pass that reads a guess at each of these chunks, after `hidden`. Its tokens are filled in later."""


class ModelDrafter(Drafter):
    """A smaller model. It reads a request's tokens only when it is asked for drafts."""

    def __init__(
        self, model: Model, ops: Ops, capacity: Capacity, requests: RequestTable, vocab_size: int, *, graphs: bool
    ) -> None:
        cache = {FULL: capacity.cache.get(FULL, 0), RECURRENT: DRAFT_STATE_SLOTS * capacity.max_requests}
        forward = Forward(model, ops, replace(capacity, cache=cache), requests.page_tables, graphs=graphs)
        super().__init__(forward, ops, requests, vocab_size)
        self._step_tokens = capacity.step_tokens
        self._read = [0] * capacity.max_requests  # how many of each request's tokens are in its cache
        self._model = model
        self._guesses_read = capacity.draft_tokens - 1
        self._has_short_context = model.position_offset(capacity.max_model_len + self._guesses_read) > 0
        self._offsets = np.zeros(
            capacity.max_requests, np.int64
        )  # under its own LongRoPE, which may not be the target's

    def admit(self, index: int) -> None:
        self._read[index] = 0

    def _last_hidden(self, chunks: Sequence[Chunk]) -> Tensor:
        if self._has_short_context:
            self._update_offsets(chunks)
        share = self._step_tokens // len(chunks)
        tails = []
        for chunk in chunks:
            start = min(self._read[chunk.request_index], chunk.start)
            tail_start = max(start, chunk.end - share)
            for first in range(start, tail_start, self._step_tokens):
                self._catch_up([chunk._replace(start=first, end=min(first + self._step_tokens, tail_start))])
            tails.append(chunk._replace(start=tail_start))
            self._read[chunk.request_index] = chunk.end
        last_rows = torch.tensor([tail.end - tail.start for tail in tails]).cumsum(0) - 1
        return self._ops.take_rows(self._catch_up(tails), upload(last_rows, torch.int32, self._ops.device))

    def _update_offsets(self, chunks: Sequence[Chunk]) -> None:
        """A request is read again once its guesses could pass the short context."""
        for chunk in chunks:
            offset = self._model.position_offset(chunk.end + self._guesses_read)
            if offset != self._offsets[chunk.request_index]:
                self._offsets[chunk.request_index] = offset
                self._read[chunk.request_index] = 0

    def _rows(self, chunks: Sequence[Chunk], token_ids: list[int], states: list[StateSlots]) -> Rows:
        rows = Rows.of(chunks, token_ids, states)
        if not self._has_short_context:
            return rows
        return replace(rows, positions=rows.places + self._offsets[rows.owners])

    def _catch_up(self, chunks: Sequence[Chunk]) -> Tensor:
        token_ids = []
        states = []
        for index, start, end, _, _ in chunks:
            token_ids += self._requests.running[index].tokens[start:end]
            known = DRAFT_STATE_SLOTS * index
            states.append(StateSlots(known if start else -1, {end - start - 1: known}))
        return self._forward.prepare(self._rows(chunks, token_ids, states)).run()

    def _guess_rows(self, chunks: Sequence[Chunk], hidden: Tensor, *, is_first: bool) -> Rows:
        states = []
        for chunk in chunks:
            known = DRAFT_STATE_SLOTS * chunk.request_index
            guessed = known + 1  # so that the state after the known tokens is kept
            states.append(StateSlots(known if is_first else guessed, {0: guessed}))
        return self._rows(chunks, [0] * len(chunks), states)


class MtpDrafter(Drafter):
    """At position t the head reads the target's hidden state and token t + 1, and predicts token t + 2."""

    def __init__(
        self, head: Stage, ops: Ops, capacity: Capacity, requests: RequestTable, vocab_size: int, *, graphs: bool
    ) -> None:
        forward = Forward(head, ops, capacity, requests.page_tables, graphs=graphs, takes_hidden=True)
        super().__init__(forward, ops, requests, vocab_size)
        # For each request, the outputs at its last chunk's sampled rows. Any of them may be the last that is accepted.
        self._most_kept = capacity.draft_tokens + 1
        self._outputs = ops.empty(capacity.max_requests * self._most_kept, head.input_width)
        self._first_kept = [0] * capacity.max_requests  # the position of each request's first

    def follow(self, chunks: Sequence[Chunk], rows: Rows, hidden: Tensor, sampled: Tensor | None) -> None:
        following = []
        for index, start, end, _, count in chunks:
            known = self._requests.running[index].tokens[start + 1 : end - count + 1]
            following += known + [0] * (end - start - len(known))
        self._forward.hidden_input(len(hidden)).copy_(hidden)
        head = self._forward.prepare(replace(rows, token_ids=np.array(following), adapter_slots=None))
        if sampled is not None:
            head.token_ids.index_copy_(0, upload(rows.sampled, torch.int64, self._ops.device), sampled.clamp(min=0))
        self._keep_outputs(chunks, head.run())

    def _keep_outputs(self, chunks: Sequence[Chunk], outputs: Tensor) -> None:
        sources: list[int] = []
        places: list[int] = []
        last_row = 0
        for index, start, end, _, samples in chunks:
            kept = max(samples, 1)
            last_row += end - start
            sources += range(last_row - kept, last_row)
            places += range(index * self._most_kept, index * self._most_kept + kept)
            self._first_kept[index] = end - kept
        on_device = upload_rows(np.array([sources, places]), self._ops.device)
        self._outputs.index_copy_(0, on_device[1], outputs.index_select(0, on_device[0]))

    def _last_hidden(self, chunks: Sequence[Chunk]) -> Tensor:
        places = [index * self._most_kept + start - 1 - self._first_kept[index] for index, start, _, _, _ in chunks]
        return self._outputs.index_select(0, upload(places, torch.int64, self._ops.device))

    def _guess_rows(self, chunks: Sequence[Chunk], hidden: Tensor, *, is_first: bool) -> Rows:
        self._forward.hidden_input(len(chunks)).copy_(hidden)
        behind = [_moved(chunk, -1) for chunk in chunks]
        return with_positions(Rows.of(behind, [0] * len(behind)), behind, self._requests)


def _moved(chunk: Chunk, distance: int) -> Chunk:
    return chunk._replace(start=chunk.start + distance, end=chunk.end + distance)
