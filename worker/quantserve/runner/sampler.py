"""From hidden states to tokens: logits, then penalties, biases and masks, then the backend's draw."""

from __future__ import annotations

import struct
import time
from collections.abc import Callable, Mapping, Sequence
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

from quantserve.engine.step import Chunk, Step, StepResult, has_penalties
from quantserve.runner.inputs import upload
from quantserve.runner.penalties import Penalties
from quantserve.runner.requests import RequestState
from quantserve.runner.scores import report
from quantserve_kernels.ops import Ops
from quantserve_kernels.sampling import SamplingRows

_KEY_FIELDS = struct.Struct("<QII")
_LARGEST_TOP_K = 2**31 - 1

Sample = Callable[[Tensor, StepResult], Tensor]
"""Takes the logits of a step's sampled rows, adds log-probabilities to the result, and gives the tokens."""


class Sampler:
    def __init__(self, ops: Ops, running: dict[int, RequestState], max_requests: int, vocab_size: int) -> None:
        self._ops = ops
        self._running = running
        self._penalties = Penalties(ops, max_requests, vocab_size)
        # By request index.
        self._settings = np.zeros((3, max_requests), np.float32)
        self._top_k = np.zeros(max_requests, np.int32)
        self._truncates = np.zeros(max_requests, bool)
        self._is_penalized = [False] * max_requests
        self._biases: dict[int, tuple[Tensor, Tensor]] = {}

    def admit(self, index: int) -> None:
        request = self._running[index]
        sampling = request.sampling
        self._settings[:, index] = sampling.temperature, sampling.top_p, sampling.min_p
        self._top_k[index] = min(max(sampling.top_k, 0), _LARGEST_TOP_K)
        cuts_tail = sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0
        self._truncates[index] = sampling.temperature > 0 and cuts_tail
        self._is_penalized[index] = has_penalties(sampling)
        self._penalties.admit(index, request)
        self._biases.pop(index, None)
        if sampling.logit_bias:
            tokens = upload(list(sampling.logit_bias), torch.int64, self._ops.device)
            self._biases[index] = tokens, upload(list(sampling.logit_bias.values()), torch.float32, self._ops.device)

    def prepare(self, step: Step, chunks: Sequence[Chunk]) -> Sample:
        """Do all that does not need the logits, for the step's `chunks` that sample."""
        penalized = []
        penalized_rows = []
        reported = {}
        adjusted = {}
        row = 0
        for chunk in chunks:
            index = chunk.request_index
            if self._is_penalized[index]:
                penalized.append(chunk)
                penalized_rows.append(row)
            if self._running[index].sampling.logprobs is not None:
                reported[index] = slice(row, row + chunk.samples)
            if index in self._biases or index in step.masks:
                adjusted[index] = slice(row, row + chunk.samples)
            row += chunk.samples
        penalize = self._penalties.prepare(penalized, penalized_rows, self._running) if penalized else None
        settings = self.settings(chunks)

        def sample(logits: Tensor, result: StepResult) -> Tensor:
            distributions = {index: logits[rows].log_softmax(-1) for index, rows in reported.items()}
            began = time.perf_counter()
            if penalize is not None:
                penalize(logits)
            result.kernel_seconds += time.perf_counter() - began
            self._adjust(logits, adjusted, step.masks)

            began = time.perf_counter()
            tokens = self._ops.sample(logits, settings)
            result.kernel_seconds += time.perf_counter() - began
            for index, rows in reported.items():
                alternatives = self._running[index].sampling.logprobs or 0
                result.logprobs[index] = report(distributions[index], tokens[rows], alternatives)
            return tokens

        return sample

    def settings(self, chunks: Sequence[Chunk]) -> SamplingRows | None:
        """How to draw each sampled row, or None if all are greedy."""
        indexes = np.array([chunk.request_index for chunk in chunks])
        if not self._settings[0, indexes].any():
            return None
        indexes = indexes.repeat([chunk.samples for chunk in chunks])
        device = self._ops.device
        temperature, top_p, min_p = upload(self._settings.take(indexes, axis=1), torch.float32, device)
        return SamplingRows(
            temperature=temperature,
            top_k=upload(self._top_k[indexes], torch.int32, device),
            top_p=top_p,
            min_p=min_p,
            keys=upload(self._noise_keys(chunks), torch.int64, device),
            truncates=bool(self._truncates[indexes].any()),
        )

    def _noise_keys(self, chunks: Sequence[Chunk]) -> np.ndarray:
        """A function of the seed, the choice and the position: the same for draft and target, and on any replica."""
        keys = bytearray()
        for index, _, end, _, samples in chunks:
            sampling = self._running[index].sampling
            for position in range(end - samples, end):
                fields = _KEY_FIELDS.pack(sampling.seed % 2**64, sampling.choice, position)
                keys += blake2b(fields, digest_size=8).digest()
        return np.frombuffer(keys, "<i8")

    def _adjust(self, logits: Tensor, adjusted: dict[int, slice], masks: Mapping[int, Sequence[bytes]]) -> None:
        """Biases and masks are added, so a NaN stays one."""
        for index, rows in adjusted.items():
            if index in self._biases:
                tokens, biases = self._biases[index]
                logits[rows, tokens] += biases
            if index in masks:
                bits = np.stack([np.frombuffer(mask, np.uint8) for mask in masks[index]])
                allowed = np.unpackbits(bits, axis=1, count=logits.shape[1], bitorder="little")
                logits[rows] += torch.where(upload(allowed, torch.bool, logits.device), 0.0, -torch.inf)
