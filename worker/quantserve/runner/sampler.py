"""From hidden states to tokens: logits, then penalties, biases and masks, then the backend's draw."""

from __future__ import annotations

import struct
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

from quantserve.engine.step import StepResult
from quantserve.runner.penalties import Penalties
from quantserve.runner.requests import RequestState
from quantserve.runner.rows import Rows
from quantserve.runner.scores import Reports
from quantserve.runner.upload import upload, upload_rows
from quantserve_kernels.ops import Ops
from quantserve_kernels.sampling import SamplingRows

_SEED_AND_CHOICE = struct.Struct("<QI")

Sample = Callable[[Tensor, StepResult], Tensor]
"""Takes the logits of a step's sampled rows, adds log-probabilities to the result, and gives the tokens."""


class Sampler:
    def __init__(self, ops: Ops, running: dict[int, RequestState], max_requests: int, vocab_size: int) -> None:
        self._ops = ops
        self._running = running
        self._penalties = Penalties(ops, running, max_requests, vocab_size)
        # By request index.
        self._settings = np.zeros((3, max_requests), np.float32)
        self._top_k = np.zeros(max_requests, np.int32)
        self._drawing: set[int] = set()  # those that are not greedy
        self._truncating: set[int] = set()
        self._seeded: dict[int, blake2b] = {}
        self._reports: dict[int, int] = {}  # how many alternatives
        self._biases: dict[int, tuple[Tensor, Tensor]] = {}

    def admit(self, index: int) -> None:
        self._drawing.discard(index)
        self._truncating.discard(index)
        self._reports.pop(index, None)
        self._biases.pop(index, None)

        request = self._running[index]
        sampling = request.sampling
        self._penalties.admit(index, request)
        self._settings[:, index] = sampling.temperature, sampling.top_p, sampling.min_p
        self._top_k[index] = max(sampling.top_k, 0)
        self._seeded[index] = blake2b(_SEED_AND_CHOICE.pack(sampling.seed % 2**64, sampling.choice), digest_size=8)
        if sampling.temperature > 0:
            self._drawing.add(index)
            if sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0:
                self._truncating.add(index)
        if sampling.logprobs is not None:
            self._reports[index] = sampling.logprobs
        if sampling.logit_bias:
            tokens = upload(list(sampling.logit_bias), torch.int64, self._ops.device)
            self._biases[index] = tokens, upload(list(sampling.logit_bias.values()), torch.float32, self._ops.device)

    def prepare(self, rows: Rows, masks: Mapping[int, Sequence[bytes]]) -> Sample:
        """Do all that does not need the logits."""
        penalize = self._penalties.prepare(rows)
        settings = self.settings(rows)
        reports = None
        if reported := self._logit_rows(rows, self._reports):
            reports = Reports(reported, self._reports, self._ops.device)
        biased = self._logit_rows(rows, self._biases)
        masked = self._logit_rows(rows, masks)

        def sample(logits: Tensor, result: StepResult) -> Tensor:
            if reports is not None:
                reports.read(logits)
            began = time.perf_counter()
            if penalize is not None:
                penalize(logits)
            result.kernel_seconds += time.perf_counter() - began
            for index, own in biased.items():
                biased_tokens, biases = self._biases[index]
                logits[own, biased_tokens] += biases
            for index, own in masked.items():
                logits[own] += _forbidden(masks[index], like=logits)

            began = time.perf_counter()
            tokens = self._ops.sample(logits, settings)
            result.kernel_seconds += time.perf_counter() - began
            if reports is not None:
                reports.add_to(result, tokens)
            return tokens

        return sample

    def settings(self, rows: Rows) -> SamplingRows | None:
        """How to draw each sampled row, or None if all are greedy."""
        owners = rows.of_sampled(rows.owners)
        if self._drawing.isdisjoint(owners):
            return None
        indexes = np.array(owners)
        device = self._ops.device
        temperature, top_p, min_p = upload_rows(self._settings.take(indexes, axis=1), device)
        return SamplingRows(
            temperature=temperature,
            top_k=upload(self._top_k[indexes], torch.int32, device),
            top_p=top_p,
            min_p=min_p,
            keys=upload(self._noise_keys(owners, rows.of_sampled(rows.places)), torch.int64, device),
            truncates=not self._truncating.isdisjoint(owners),
        )

    def _noise_keys(self, indexes: list[int], places: list[int]) -> np.ndarray:
        """A hash of the seed, the choice and the position: the same for draft and target, and on any replica."""
        keys = bytearray()
        for index, place in zip(indexes, places, strict=True):
            hasher = self._seeded[index].copy()
            hasher.update(place.to_bytes(4, "little"))
            keys += hasher.digest()
        return np.frombuffer(keys, "<i8")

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


def _forbidden(masks: Sequence[bytes], like: Tensor) -> Tensor:
    """Minus infinity for each token that a mask leaves out. It is added to the logits, so that a NaN stays one."""
    bits = np.stack([np.frombuffer(mask, np.uint8) for mask in masks])
    allowed = np.unpackbits(bits, axis=1, count=like.shape[1], bitorder="little")
    return torch.where(upload(allowed, torch.bool, like.device), 0.0, -torch.inf)
