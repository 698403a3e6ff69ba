"""From logits to tokens: penalties, biases and masks, and then the backend's draw."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from quantserve.runner.last_samples import LastSamples
from quantserve.runner.penalties import Penalties
from quantserve.runner.read_back import ReadBack
from quantserve.runner.requests import RequestState
from quantserve.runner.rows import Rows
from quantserve.runner.sampling_inputs import RequestSettings, SamplingInputs
from quantserve.runner.scores import Reports
from quantserve.runner.upload import upload, upload_rows
from quantserve_kernels.ops import Ops
from quantserve_kernels.sampling import SamplingRows

Masks = Mapping[int, Sequence[bytes]]
Sample = Callable[[Tensor, Masks, ReadBack], Tensor]
"""Takes the logits of a step's sampled rows, adds log-probabilities to the result, and gives the tokens."""


class Sampler:
    def __init__(
        self,
        ops: Ops,
        running: dict[int, RequestState],
        max_requests: int,
        vocab_size: int,
        last_samples: LastSamples | None = None,
    ) -> None:
        self._settings = RequestSettings(max_requests)
        self.penalties = Penalties(ops, running, self._settings, vocab_size, last_samples)
        self.new_inputs = partial(SamplingInputs, settings=self._settings, device=ops.device)  # for so many rows
        self.inputs = lru_cache(max_requests)(self.new_inputs)
        self._ops = ops
        self._running = running
        self._last_samples = last_samples
        # By request index.
        self._drawing: set[int] = set()  # those that are not greedy
        self._truncating: set[int] = set()
        self._reports: dict[int, int] = {}  # how many alternatives
        self._biases: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # tokens, and what each gains

    def admit(self, index: int) -> None:
        self._drawing.discard(index)
        self._truncating.discard(index)
        self._reports.pop(index, None)
        self._biases.pop(index, None)

        request = self._running[index]
        sampling = request.sampling
        self.penalties.admit(index, request)
        self._settings.set(index, sampling, adapter_slot=request.adapter_slot)
        if sampling.temperature > 0:
            self._drawing.add(index)
            if sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0:
                self._truncating.add(index)
        if sampling.logprobs is not None:
            self._reports[index] = sampling.logprobs
        if sampling.logit_bias:
            self._biases[index] = np.array(list(sampling.logit_bias)), np.array(list(sampling.logit_bias.values()))

    def draws_any(self, rows: Rows) -> bool:
        return rows.has_any(self._drawing)

    def candidates(self, rows: Rows) -> int:
        """How many of its largest logits the step's one sampled row is drawn from. 0 if it may be any."""
        (index,) = rows.of_sampled(rows.owners).tolist()
        if self.penalties.apply_to(rows):
            return 0
        return max(self._running[index].sampling.top_k, 0) if index in self._drawing else 1

    def is_plain(self, rows: Rows) -> bool:
        """Whether their logits need only one pass of the penalties and the draw, unless they are masked."""
        if rows.has_drafts and self.penalties.apply_to(rows):
            return False
        return not rows.has_any(self._reports.keys()) and not rows.has_any(self._biases.keys())

    def prepare(self, rows: Rows) -> Sample:
        """Write `inputs` if anything reads them, and do all else that needs neither the logits nor the masks."""
        inputs = self.inputs(len(rows.sampled))
        new_tokens = self.penalties.take_new_tokens(rows) if self.penalties.apply_to(rows) else None
        draws = self.draws_any(rows)
        head_reads_them = len(rows.sampled) < len(rows.places) or rows.adapter_slots is not None
        if draws or head_reads_them or new_tokens is not None or self._last_samples is not None:
            inputs.write(rows, new_tokens)
        settings = self._draws(rows, inputs) if draws else None
        reports = None
        if reported := self._logit_rows(rows, self._reports):
            reports = Reports(reported, self._reports, self._ops.device)
        add_biases = self._prepare_biases(rows)

        def sample(logits: Tensor, masks: Masks, read_back: ReadBack) -> Tensor:
            result = read_back.result
            if reports is not None:
                reports.read(logits)
            began = time.perf_counter()
            if new_tokens is not None and rows.has_drafts:
                self.penalties.apply_with_drafts(logits, rows, new_tokens)
            elif new_tokens is not None:
                self.penalties.apply(logits, inputs)
            result.kernel_seconds += time.perf_counter() - began
            if add_biases is not None:
                add_biases(logits)
            if masked := self._logit_rows(rows, masks):
                self._forbid(logits, masked, masks)

            began = time.perf_counter()
            tokens = self.draw(logits, inputs, settings)
            result.kernel_seconds += time.perf_counter() - began
            if reports is not None:
                reports.add_to(read_back, tokens)
            return tokens

        return sample

    def draw(self, logits: Tensor, inputs: SamplingInputs, settings: SamplingRows | None) -> Tensor:
        tokens = self._ops.sample(logits, settings)
        if self._last_samples is not None:
            self._last_samples.keep(inputs.request_indexes, tokens)
        return tokens

    def settings(self, rows: Rows) -> SamplingRows | None:
        """How to draw each sampled row, or None if all are greedy. It is good until the next call."""
        if not self.draws_any(rows):
            return None
        inputs = self.inputs(len(rows.sampled))
        inputs.write(rows, new_tokens=None)
        return self._draws(rows, inputs)

    def _draws(self, rows: Rows, inputs: SamplingInputs) -> SamplingRows:
        return inputs.draws(inputs.noise_keys(self._ops), truncates=rows.has_any(self._truncating))

    def _prepare_biases(self, rows: Rows) -> Callable[[Tensor], None] | None:
        """All requests' biases are added at once."""
        logit_rows = []
        tokens = []
        gains = []
        for index, own in self._logit_rows(rows, self._biases).items():
            own_tokens, own_gains = self._biases[index]
            for row in range(own.start, own.stop):
                logit_rows.append(np.full_like(own_tokens, row))
                tokens.append(own_tokens)
                gains.append(own_gains)
        if not tokens:
            return None
        cells = tuple(upload_rows(np.stack([np.concatenate(logit_rows), np.concatenate(tokens)]), self._ops.device))
        biases = upload(np.concatenate(gains), torch.float32, self._ops.device)

        def add_biases(logits: Tensor) -> None:
            logits[cells] += biases

        return add_biases

    def _forbid(self, logits: Tensor, masked: Mapping[int, slice], masks: Masks) -> None:
        logit_rows = [row for own in masked.values() for row in range(own.start, own.stop)]
        width = (logits.shape[1] + 7) // 8  # a grammar pads its masks to whole words
        bits = bytearray().join(mask[:width] for index in masked for mask in masks[index])
        allowed = upload(np.frombuffer(bits, np.uint8).reshape(-1, width), None, self._ops.device)
        self._ops.forbid(logits, upload(logit_rows, torch.int32, self._ops.device), allowed)

    def _logit_rows(self, rows: Rows, wanted: Mapping[int, object]) -> dict[int, slice]:
        """Where the logits are of those `wanted` requests that sample in this step."""
        if not wanted:
            return {}
        found = {}
        end = 0
        for index, samples in zip(rows.request_indexes.tolist(), rows.samples.tolist(), strict=True):
            end += samples
            if samples and index in wanted:
                found[index] = slice(end - samples, end)
        return found
