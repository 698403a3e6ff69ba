"""One rank's part in a step: receive, run the layers, then pass on or sample."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from quantserve.collectives import Group
from quantserve.engine.step import PENDING_TOKEN, Chunk, Step, StepResult
from quantserve.models.interface import Model, Observer
from quantserve.models.pooling.layer import Pooler
from quantserve.plan.capacity import Capacity
from quantserve.runner.drafters import Drafter, ModelDrafter, MtpDrafter
from quantserve.runner.forward import Forward, Pass
from quantserve.runner.images import ImageEncoder, shown_images, tokens_ahead
from quantserve.runner.last_samples import LastSamples
from quantserve.runner.pooling import pool_prompts, token_types
from quantserve.runner.positions import with_positions
from quantserve.runner.read_back import ReadBack, Wait
from quantserve.runner.requests import RequestTable
from quantserve.runner.rows import Rows
from quantserve.runner.sampler import Masks, Sampler
from quantserve.runner.scores import score_rows
from quantserve.runner.upload import upload
from quantserve_kernels.ops import Ops


class Runner:
    def __init__(
        self,
        model: Model,
        ops: Ops,
        group: Group,
        capacity: Capacity,
        *,
        vocab_size: int,
        draft_model: Model | None = None,
        graphs: bool = False,
        runs_ahead: bool = False,
        has_adapters: bool = False,
        pooler: Pooler | None = None,
    ) -> None:
        self._pooler = pooler
        self._may_have_pairs = capacity.whole_prompts
        self._model = model
        self._ops = ops
        self._group = group
        self._is_first = group.previous is None
        self._looks_ahead = capacity.image_tokens > 0
        self._requests = RequestTable(model, capacity)
        self._images = ImageEncoder(model, self._requests, ops.device)
        self._drafter: Drafter | None = None
        if draft_model is not None:
            self._drafter = ModelDrafter(draft_model, ops, capacity, self._requests, vocab_size, graphs=graphs)
        elif model.mtp is not None:
            self._drafter = MtpDrafter(model.mtp, ops, capacity, self._requests, vocab_size, graphs=graphs)
        tables = self._requests.page_tables
        self._forward = Forward(
            model, ops, capacity, tables, graphs=graphs, takes_hidden=not self._is_first, has_adapters=has_adapters
        )
        self._sampler: Sampler | None = None
        if group.following is None:
            self._sampler = Sampler(ops, self._requests.running, capacity.max_requests, vocab_size)
        self._last_samples = LastSamples(capacity.max_requests, ops.device) if runs_ahead else None
        self._awaiting_masks: Callable[[Masks], Wait] | None = None  # the rest of the last step

    def prepare(self, step: Step, observe: Observer | None = None) -> Callable[[], Wait]:
        """Do the host's part of a step. The function returned launches it, which must come before the next."""
        if finish_last := self._awaiting_masks:
            self._awaiting_masks = None
            return partial(finish_last, step.masks)
        self._take_news(step)
        if not step.chunks:
            return lambda: _no_result
        rows, forward = self._prepare_forward(step, observe)
        if self._sampler is None:
            return partial(self._pass_on, rows, forward)
        sample = self._sampler.prepare(rows, self._last_samples) if rows.sampled else None
        is_scored = not self._requests.scored.isdisjoint(rows.request_indexes)
        read_back = ReadBack(self._ops.device)

        def launch() -> Wait:
            hidden = self._run(rows, forward, read_back.result)
            if is_scored:
                self._score(step.chunks, hidden, read_back)
            if self._pooler is not None:
                pool_prompts(self._pooler, hidden, step.chunks, self._requests.running, read_back)
            logits = self._logits(rows, hidden, read_back.result) if rows.sampled else None
            if not step.awaits_masks:
                return finish(hidden, logits, step.masks)
            self._awaiting_masks = partial(finish, hidden, logits)
            return _no_result

        def finish(hidden: Tensor, logits: Tensor | None, masks: Masks) -> Wait:
            tokens = None
            if sample is not None and logits is not None:
                tokens = sample(logits, masks, read_back)
                self._keep_tokens(rows, tokens, read_back)
            if self._drafter is not None:
                self._drafter.follow(step.chunks, rows, hidden, tokens)
            return read_back.finish()

        return launch

    def draft(self, step: Step, length: int) -> list[list[int]]:
        self._take_news(step)
        self._requests.read_chunks(step.chunks)
        if self._drafter is None or self._sampler is None:
            return []
        return self._drafter.draft(step.chunks, length, self._sampler)

    def forget_adapted_steps(self) -> None:
        self._forward.forget_adapted_steps()

    def _take_news(self, step: Step) -> None:
        self._requests.take_news(step)
        self._images.drop(step.dropped_pixels)
        for index in step.admitted:
            if self._sampler is not None:
                self._sampler.admit(index)
            if self._drafter is not None:
                self._drafter.admit(index)

    def _prepare_forward(self, step: Step, observe: Observer | None) -> tuple[Rows, Pass]:
        token_ids = self._requests.read_chunks(step.chunks)
        rows = Rows.of(step.chunks, token_ids, step.states)
        if not self._requests.adapted.isdisjoint(rows.request_indexes):
            running = self._requests.running
            rows = replace(rows, adapter_slots=[running[owner].adapter_slot for owner in rows.owners])
        if self._may_have_pairs and self._is_first:
            rows = replace(rows, token_types=token_types(step.chunks, self._requests.running, len(rows)))
        images = None
        if not self._requests.shifted.isdisjoint(rows.request_indexes):
            rows = with_positions(rows, step.chunks, self._requests)
            shown = [] if rows.image_positions is None else shown_images(step.chunks, self._requests)
            if shown and self._looks_ahead:
                rows = replace(rows, ahead=tokens_ahead(shown, len(rows)))
            if shown and self._is_first:
                images = partial(self._images.encode, shown)
        forward = self._forward.prepare(rows, images=images, observe=observe)

        if self._last_samples is not None and PENDING_TOKEN in token_ids:
            self._last_samples.fill_in(self._last_samples.upload_indexes(rows.owners), forward.token_ids)
        return rows, forward

    def _run(self, rows: Rows, forward: Pass, result: StepResult) -> Tensor:
        if not self._is_first:
            self._group.receive(self._forward.hidden_input(len(rows)))
        began = time.perf_counter()
        hidden = forward.run()
        result.kernel_seconds += time.perf_counter() - began
        return hidden

    def _pass_on(self, rows: Rows, forward: Pass) -> Wait:
        self._group.send_onward(self._run(rows, forward, StepResult()))
        return _no_result

    def _score(self, chunks: Sequence[Chunk], hidden: Tensor, read_back: ReadBack) -> None:
        end = 0
        for chunk in chunks:
            start = end
            end += chunk.end - chunk.start
            request = self._requests.running[chunk.request_index]
            if request.scores_prompt or request.wants_distributions:
                score_rows(self._model, hidden[start:end], chunk, request, read_back)

    def _logits(self, rows: Rows, hidden: Tensor, result: StepResult) -> Tensor:
        if len(rows.sampled) < len(rows):
            hidden = self._ops.take_rows(hidden, upload(rows.sampled, torch.int32, self._ops.device))
        slots = None
        if rows.adapter_slots is not None:
            slots = upload(rows.of_sampled(rows.adapter_slots), torch.int32, self._ops.device)
        began = time.perf_counter()
        logits = self._model.logits(hidden, slots)
        result.kernel_seconds += time.perf_counter() - began
        return logits

    def _keep_tokens(self, rows: Rows, tokens: Tensor, read_back: ReadBack) -> None:
        read_back.add(lambda on_host: read_back.result.tokens.extend(on_host.tolist()), tokens)
        if self._last_samples is not None:
            self._last_samples.keep(self._last_samples.upload_indexes(rows.of_sampled(rows.owners)), tokens)


def _no_result() -> StepResult:
    return StepResult()
