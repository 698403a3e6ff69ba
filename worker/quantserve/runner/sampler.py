"""From hidden states to tokens: logits, then penalties, biases and masks, then the backend's draw."""

from __future__ import annotations

import struct
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

from quantserve.runner.last_samples import LastSamples
from quantserve.runner.penalties import Penalties
from quantserve.runner.read_back import ReadBack
from quantserve.runner.requests import RequestState
from quantserve.runner.rows import Rows
from quantserve.runner.scores import Reports
from quantserve.runner.upload import Staged, upload, upload_rows
from quantserve_kernels.ops import Ops
from quantserve_kernels.sampling import SamplingRows

_SEED_AND_CHOICE = struct.Struct("<QI")

Masks = Mapping[int, Sequence[bytes]]
Sample = Callable[[Tensor, Masks, ReadBack], Tensor]
"""Takes the logits of a step's sampled rows, adds log-probabilities to the result, and gives the tokens."""


class Sampler:
    def __init__(self, ops: Ops, running: dict[int, RequestState], max_requests: int, vocab_size: int) -> None:
        self._ops = ops
        self._running = running
        self._penalties = Penalties(ops, running, max_requests, vocab_size)
        self._staged = cache(partial(_stage_settings, device=ops.device))  # by the number of rows
        # By request index.
        self._settings = np.zeros((4, max_requests), np.int32)  # the bits of three floats, and top-k
        self._drawing: set[int] = set()  # those that are not greedy
        self._truncating: set[int] = set()
        self._seeded: dict[int, blake2b] = {}
        self._reports: dict[int, int] = {}  # how many alternatives
        self._biases: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # tokens, and what each gains

    def admit(self, index: int) -> None:
        self._drawing.discard(index)
        self._truncating.discard(index)
        self._reports.pop(index, None)
        self._biases.pop(index, None)

        request = self._running[index]
        sampling = request.sampling
        self._penalties.admit(index, request)
        self._settings.view(np.float32)[:3, index] = sampling.temperature, sampling.top_p, sampling.min_p
        self._settings[3, index] = max(sampling.top_k, 0)
        self._seeded[index] = blake2b(_SEED_AND_CHOICE.pack(sampling.seed % 2**64, sampling.choice), digest_size=8)
        if sampling.temperature > 0:
            self._drawing.add(index)
            if sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0:
                self._truncating.add(index)
        if sampling.logprobs is not None:
            self._reports[index] = sampling.logprobs
        if sampling.logit_bias:
            self._biases[index] = np.array(list(sampling.logit_bias)), np.array(list(sampling.logit_bias.values()))

    def prepare(self, rows: Rows, last_samples: LastSamples | None = None) -> Sample:
        """Do all that needs neither the logits nor the masks."""
        penalize = self._penalties.prepare(rows, last_samples)
        settings = self.settings(rows)
        reports = None
        if reported := self._logit_rows(rows, self._reports):
            reports = Reports(reported, self._reports, self._ops.device)
        add_biases = self._prepare_biases(rows)

        def sample(logits: Tensor, masks: Masks, read_back: ReadBack) -> Tensor:
            result = read_back.result
            if reports is not None:
                reports.read(logits)
            began = time.perf_counter()
            if penalize is not None:
                penalize(logits)
            result.kernel_seconds += time.perf_counter() - began
            if add_biases is not None:
                add_biases(logits)
            if masked := self._logit_rows(rows, masks):
                self._forbid(logits, masked, masks)

            began = time.perf_counter()
            tokens = self._ops.sample(logits, settings)
            result.kernel_seconds += time.perf_counter() - began
            if reports is not None:
                reports.add_to(read_back, tokens)
            return tokens

        return sample

    def settings(self, rows: Rows) -> SamplingRows | None:
        """How to draw each sampled row, or None if all are greedy. It is good until the next call."""
        owners = rows.of_sampled(rows.owners)
        if self._drawing.isdisjoint(owners):
            return None
        staged, settings = self._staged(len(owners))
        staged.host[:2] = self._noise_keys(owners, rows.of_sampled(rows.places)).reshape(2, -1)
        staged.host[2:] = self._settings.take(owners, axis=1)
        staged.send()
        return replace(settings, truncates=not self._truncating.isdisjoint(owners))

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

    def _noise_keys(self, indexes: list[int], places: list[int]) -> np.ndarray:
        """A hash of the seed, the choice and the position: the same for draft and target, and on any replica."""
        keys = bytearray()
        for index, place in zip(indexes, places, strict=True):
            hasher = self._seeded[index].copy()
            hasher.update(place.to_bytes(4, "little"))
            keys += hasher.digest()
        return np.frombuffer(keys, "<i4")

    def _logit_rows(self, rows: Rows, wanted: Collection[int]) -> dict[int, slice]:
        """Where the logits are of those `wanted` requests that sample in this step."""
        if not wanted:
            return {}
        found = {}
        end = 0
        for index, samples in zip(rows.request_indexes, rows.samples, strict=True):
            end += samples
            if samples and index in wanted:
                found[index] = slice(end - samples, end)
        return found


def _stage_settings(rows: int, device: torch.device) -> tuple[Staged, SamplingRows]:
    staged = Staged(6, rows, device)
    keys = staged.device[:2].flatten().view(torch.int64)
    temperature, top_p, min_p = staged.device[2:5].view(torch.float32)
    top_k = staged.device[5]
    return staged, SamplingRows(
        temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, keys=keys, truncates=True
    )
