"""One rank's part in a step: receive, run the layers, then pass on or sample."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from quantserve.collectives import Group
from quantserve.engine.step import Chunk, Step, StepResult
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
from quantserve.runner.sampling_graphs import SamplingGraphs
from quantserve.runner.scores import score_rows
from quantserve.runner.upload import Pinned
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
        self._requests = RequestTable(model, capacity, ops.device)
        self._images = ImageEncoder(model, self._requests, ops.device)
        self._drafter: Drafter | None = None
        if draft_model is not None:
            self._drafter = ModelDrafter(draft_model, ops, capacity, self._requests, vocab_size, graphs=graphs)
        elif model.mtp is not None:
            self._drafter = MtpDrafter(model.mtp, ops, capacity, self._requests, vocab_size, graphs=graphs)
        last_samples = LastSamples(capacity.max_requests, ops.device) if runs_ahead else None
        self._forward = Forward(
            model,
            ops,
            capacity,
            self._requests.page_tables,
            graphs=graphs,
            takes_hidden=not self._is_first,
            has_adapters=has_adapters,
            last_samples=last_samples,
        )
        self._sampler: Sampler | None = None
        self._sampling_graphs: SamplingGraphs | None = None
        if group.following is None:
            self._sampler = Sampler(ops, self._requests.running, capacity.max_requests, vocab_size, last_samples)
            is_recordable = ops.device.type == "cuda" or last_samples is None  # a CPU records no call of torch
            if self._forward.shapes is not None and is_recordable:
                self._sampling_graphs = SamplingGraphs(
                    model, ops, self._forward, self._sampler, has_adapters=has_adapters
                )
        self._token_buffers: defaultdict[int, list[Pinned]] = defaultdict(list)
        self._awaiting_masks: Callable[[Masks], Wait] | None = None  # the rest of the last step

    def prepare(self, step: Step, observe: Observer | None = None) -> Callable[[], Wait]:
        """Do the host's part of a step. The function returned launches it, which must come before the next."""
        if finish_last := self._awaiting_masks:
            self._awaiting_masks = None
            return partial(finish_last, step.masks)
        self._take_news(step)
        if not step.chunks and step.decodes is None:
            return lambda: _no_result
        rows, forward = self._prepare_forward(step, observe)
        if self._sampler is None:
            return partial(self._pass_on, rows, forward)
        replay = None
        if self._sampling_graphs is not None and forward.is_graph and not (step.masks or step.awaits_masks):
            replay = self._sampling_graphs.prepare(rows)
        sample = self._sampler.prepare(rows) if replay is None and len(rows.sampled) else None
        is_scored = rows.has_any(self._requests.scored)
        read_back = ReadBack(self._ops.device, self._token_buffers)

        def launch() -> Wait:
            hidden = self._run(rows, forward, read_back.result)
            if is_scored:
                self._score(step.chunks, hidden[rows.decodes :], read_back)
            if self._pooler is not None:
                pool_prompts(self._pooler, hidden, step.chunks, self._requests.running, read_back)
            if replay is not None:
                began = time.perf_counter()
                tokens = replay()
                read_back.result.kernel_seconds += time.perf_counter() - began
                return finish(hidden, tokens)
            logits = None if sample is None else self._logits(rows, hidden, read_back.result)
            if not step.awaits_masks:
                return sample_and_finish(hidden, logits, step.masks)
            self._awaiting_masks = partial(sample_and_finish, hidden, logits)
            return _no_result

        def sample_and_finish(hidden: Tensor, logits: Tensor | None, masks: Masks) -> Wait:
            if sample is None or logits is None:
                return finish(hidden, None)
            return finish(hidden, sample(logits, masks, read_back))

        def finish(hidden: Tensor, tokens: Tensor | None) -> Wait:
            if tokens is not None:
                read_back.add_tokens(tokens, len(rows.sampled))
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
        if self._sampling_graphs is not None:
            self._sampling_graphs.forget_adapted_steps()

    def _take_news(self, step: Step) -> None:
        self._requests.take_news(step)
        self._images.drop(step.dropped_pixels)
        for index in step.admitted:
            if self._sampler is not None:
                self._sampler.admit(index)
            if self._drafter is not None:
                self._drafter.admit(index)

    def _prepare_forward(self, step: Step, observe: Observer | None) -> tuple[Rows, Pass]:
        requests = self._requests
        rows = Rows.of(step.chunks, requests.read_chunks(step.chunks), step.states, step.decodes)
        if rows.has_any(requests.adapted):
            rows = replace(rows, adapter_slots=requests.adapter_slots[rows.owners])
        if self._may_have_pairs and self._is_first:
            rows = replace(rows, token_types=token_types(step.chunks, requests.running, len(rows)))
        images = None
        if rows.has_any(requests.shifted):
            rows = with_positions(rows, step.chunks, requests)
            shown = [] if rows.image_positions is None else shown_images(step.chunks, requests, rows.decodes)
            if shown and self._looks_ahead:
                rows = replace(rows, ahead=tokens_ahead(shown, len(rows)))
            if shown and self._is_first:
                images = partial(self._images.encode, shown)
        return rows, self._forward.prepare(rows, images=images, observe=observe)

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
        assert self._sampler is not None
        inputs = self._sampler.inputs(len(rows.sampled))
        if len(rows.sampled) < len(rows):
            hidden = self._ops.take_rows(hidden, inputs.hidden_rows)
        slots = None if rows.adapter_slots is None else inputs.adapter_slots
        began = time.perf_counter()
        logits = self._model.logits(hidden, slots)
        result.kernel_seconds += time.perf_counter() - began
        return logits


def _no_result() -> StepResult:
    return StepResult()
