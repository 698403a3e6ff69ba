"""From logits to tokens: penalties, biases and masks, then the backend's draw."""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Sequence
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

from quantserve.engine.inputs import upload
from quantserve.engine.step import Work
from quantserve.sampling import Sampling
from quantserve_kernels.sampling import SamplingRows

_LARGEST_TOP_K = 2**31 - 1
_KEY_FIELDS = struct.Struct("<QII")


def noise_key(sampling: Sampling, position: int) -> int:
    """The same for draft and target, in any batch and on any replica."""
    fields = _KEY_FIELDS.pack(sampling.seed % 2**64, sampling.choice, position)
    return int.from_bytes(blake2b(fields, digest_size=8).digest(), "little", signed=True)


def sampling_rows(works: Sequence[Work], device: torch.device) -> SamplingRows | None:
    """The settings for each sampled row, or None if all are greedy."""
    if not any(work.sampling.temperature for work in works):
        return None
    settings, keys = [], []
    for work in works:
        sampling, end = work.sampling, work.start + work.rows
        for position in range(end - work.samples, end):
            settings.append((sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p))
            keys.append(noise_key(sampling, position))
    temperature, top_k, top_p, min_p = np.array(settings, dtype=np.float64).T.copy()
    return SamplingRows(
        temperature=upload(temperature, torch.float32, device),
        top_k=upload(top_k.clip(0, _LARGEST_TOP_K), torch.int32, device),
        top_p=upload(top_p, torch.float32, device),
        min_p=upload(min_p, torch.float32, device),
        keys=upload(keys, torch.int64, device),
        truncates=bool(((temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0))).any()),
    )


def needs_adjusting(work: Work) -> bool:
    return bool(work.history or work.masks or work.sampling.logit_bias)


def adjust(logits: Tensor, work: Work) -> None:
    """Change a work's rows of logits in place. All is added or multiplied, so a NaN stays one."""
    device, sampling = logits.device, work.sampling
    if work.history:
        prompt, answer = work.history
        drafts = work.tokens[len(work.tokens) - work.samples + 1 :]
        for row in range(work.samples):
            _penalize(logits[row], prompt, answer + drafts[:row], sampling)
    if sampling.logit_bias:
        tokens = upload(list(sampling.logit_bias), torch.int64, device)
        logits[:, tokens] += upload(list(sampling.logit_bias.values()), torch.float32, device)
    if work.masks:
        bits = np.stack([np.frombuffer(mask, np.uint8) for mask in work.masks])
        allowed = np.unpackbits(bits, axis=1, count=logits.shape[1], bitorder="little")
        logits += torch.where(upload(allowed, torch.bool, device), 0.0, -torch.inf)


def _penalize(logits: Tensor, prompt: list[int], answer: list[int], sampling: Sampling) -> None:
    if sampling.repetition_penalty != 1:
        seen = upload(list({*prompt, *answer}), torch.int64, logits.device)
        values = logits[seen]
        logits[seen] = torch.where(
            values > 0, values / sampling.repetition_penalty, values * sampling.repetition_penalty
        )
    if answer and (sampling.presence_penalty or sampling.frequency_penalty):
        counts = Counter(answer)
        costs = [sampling.presence_penalty + sampling.frequency_penalty * count for count in counts.values()]
        logits[upload(list(counts), torch.int64, logits.device)] -= upload(costs, torch.float32, logits.device)
