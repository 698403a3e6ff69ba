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
from quantserve.runner.inputs import upload
from quantserve.runner.penalties import Penalties
from quantserve.runner.requests import RequestState
from quantserve.runner.rows import Rows
from quantserve.runner.scores import report
from quantserve_kernels.ops import Ops
from quantserve_kernels.sampling import SamplingRows

_SEED_AND_CHOICE = struct.Struct("<QI")
_LARGEST_TOP_K = 2**31 - 1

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
        self._truncates = np.zeros(max_requests, bool)
        self._seeded: dict[int, blake2b] = {}
        self._reports: dict[int, int] = {}  # how many alternatives
        self._biases: dict[int, tuple[Tensor, Tensor]] = {}

    def admit(self, index: int) -> None:
        request = self._running[index]
        sampling = request.sampling
        self._settings[:, index] = sampling.temperature, sampling.top_p, sampling.min_p
        self._top_k[index] = min(max(sampling.top_k, 0), _LARGEST_TOP_K)
        cuts_tail = sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0
        self._truncates[index] = sampling.temperature > 0 and cuts_tail
        self._seeded[index] = blake2b(_SEED_AND_CHOICE.pack(sampling.seed % 2**64, sampling.choice), digest_size=8)
        self._reports.pop(index, None)
        if sampling.logprobs is not None:
            self._reports[index] = sampling.logprobs
        self._penalties.admit(index, request)
        self._biases.pop(index, None)
        if sampling.logit_bias:
            tokens = upload(list(sampling.logit_bias), torch.int64, self._ops.device)
            self._biases[index] = tokens, upload(list(sampling.logit_bias.values()), torch.float32, self._ops.device)

    def prepare(self, rows: Rows, masks: Mapping[int, Sequence[bytes]]) -> Sample:
        """Do all that does not need the logits."""
        penalize = self._penalties.prepare(rows)
        settings = self.settings(rows)
        reported = self._logit_rows(rows, self._reports)
        biased = self._logit_rows(rows, self._biases)
        masked = self._logit_rows(rows, masks)

        def sample(logits: Tensor, result: StepResult) -> Tensor:
            distributions = {index: logits[own].log_softmax(-1) for index, own in reported.items()}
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
            for index, own in reported.items():
                result.logprobs[index] = report(distributions[index], tokens[own], self._reports[index])
            return tokens

        return sample

    def settings(self, rows: Rows) -> SamplingRows | None:
        """How to draw each sampled row, or None if all are greedy."""
        indexes = rows.owners[rows.sampled]
        values = self._settings.take(indexes, axis=1)
        if not values[0].any():
            return None
        device = self._ops.device
        temperature, top_p, min_p = upload(values, torch.float32, device)
        return SamplingRows(
            temperature=temperature,
            top_k=upload(self._top_k[indexes], torch.int32, device),
            top_p=top_p,
            min_p=min_p,
            keys=upload(self._noise_keys(indexes, rows.places[rows.sampled]), torch.int64, device),
            truncates=bool(self._truncates[indexes].any()),
        )

    def _noise_keys(self, indexes: np.ndarray, places: np.ndarray) -> np.ndarray:
        """A hash of the seed, the choice and the position: the same for draft and target, and on any replica."""
        keys = bytearray()
        for index, place in zip(indexes.tolist(), places.tolist(), strict=True):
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
        for index, samples in zip(rows.request_indexes.tolist(), rows.samples.tolist(), strict=True):
            end += samples
            if samples and index in wanted:
                found[index] = slice(end - samples, end)
        return found


def _forbidden(masks: Sequence[bytes], like: Tensor) -> Tensor:
    """Minus infinity for each token that a mask leaves out. It is added to the logits, so that a NaN stays one."""
    bits = np.stack([np.frombuffer(mask, np.uint8) for mask in masks])
    allowed = np.unpackbits(bits, axis=1, count=like.shape[1], bitorder="little")
    return torch.where(upload(allowed, torch.bool, like.device), 0.0, -torch.inf)
