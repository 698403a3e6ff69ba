"""Sampling whose noise is a pure function of a key and the token, so that any device repeats it."""

from __future__ import annotations

from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

NO_TOKEN = -1
LEAST_TEMPERATURE = 1e-6
_LOW_32 = 0xFFFFFFFF
_KEY_HASH = blake2b(digest_size=8)


@dataclass(frozen=True)
class SamplingRows:
    temperature: Tensor  # float32 [R]; 0 is greedy
    top_k: Tensor  # int32 [R]; 0 keeps all
    top_p: Tensor  # float32 [R]; 1 keeps all
    min_p: Tensor  # float32 [R]; 0 keeps all
    keys: Tensor  # int64 [R]
    truncates: bool  # whether any row sets top_k, top_p or min_p


def noise_keys(counters: Tensor) -> Tensor:
    """int64 [R]: the 8-byte BLAKE2b of each column of int32 `counters` [4, R], as little-endian words."""
    messages = counters.cpu().numpy().tobytes("F")
    keys = bytearray()
    for start in range(0, len(messages), 16):
        hasher = _KEY_HASH.copy()
        hasher.update(messages[start : start + 16])
        keys += hasher.digest()
    return torch.frombuffer(keys, dtype=torch.int64).to(counters.device)


def forbid(logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
    """Add minus infinity, so that a NaN stays one, to each logit that is not allowed.

    int32 `rows` [M] are distinct, or -1 for none. In uint8 `allowed` [M, bytes], token t is bit t % 8 of byte t // 8.
    """
    for row, mask in zip(rows.tolist(), allowed.cpu().numpy(), strict=True):
        if row >= 0:
            bits = torch.from_numpy(np.unpackbits(mask, count=logits.shape[1], bitorder="little").view(np.bool_))
            logits[row] += torch.where(bits.to(logits.device), 0.0, -torch.inf)


def draw(scaled: Tensor, keys: Tensor) -> Tensor:
    """For each row, a token with probability `softmax(scaled)`."""
    return (scaled - exponential_noise(keys, scaled.shape[1]).log()).argmax(-1)


def sample(logits: Tensor, rows: SamplingRows | None) -> Tensor:
    """int32 [R] tokens, all greedy if `rows` is None. A row whose maximum is NaN or infinite gets NO_TOKEN."""
    best, tokens = logits.max(-1)
    if rows is not None:
        scaled = (logits - best[:, None]) / rows.temperature.clamp(min=LEAST_TEMPERATURE)[:, None]
        if rows.truncates:
            scaled = scaled.masked_fill(scaled < _lowest_kept(scaled, rows), -torch.inf)
        tokens = torch.where(rows.temperature > 0, draw(scaled, rows.keys), tokens)
    return torch.where(best.isfinite(), tokens, NO_TOKEN).int()


def _lowest_kept(scaled: Tensor, rows: SamplingRows) -> Tensor:
    """Top-k, then top-p over what is left, and min-p. Tokens that tie with the last one kept stay."""
    ordered = scaled.sort(-1, descending=True).values
    last = scaled.shape[1] - 1
    kth = ordered.gather(1, torch.where(rows.top_k > 0, rows.top_k - 1, last).clamp(max=last).long()[:, None])
    probabilities = ordered.masked_fill(ordered < kth, -torch.inf).softmax(-1)
    reached = (probabilities.cumsum(-1) < rows.top_p[:, None]).sum(-1).clamp(max=last)
    nucleus = ordered.gather(1, torch.where(rows.top_p < 1, reached, last)[:, None])
    return kth.maximum(nucleus).maximum(rows.min_p.log()[:, None])


def exponential_noise(keys: Tensor, vocabulary: int) -> Tensor:
    tokens = torch.arange(vocabulary, device=keys.device)
    low, high = keys[:, None] & _LOW_32, (keys[:, None] >> 32) & _LOW_32
    bits = _mix(_mix((tokens + low) & _LOW_32) ^ high)
    # Small noise wins the draw, so it takes the end of (0, 1) where float32 is fine-grained.
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log1p(-uniform)


def _mix(x: Tensor) -> Tensor:
    """A 32-bit multiply-xorshift hash, in int64 because torch has no unsigned arithmetic."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _LOW_32
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _LOW_32
    return x ^ (x >> 15)
