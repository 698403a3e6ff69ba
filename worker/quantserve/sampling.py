"""Sampling parameters."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

ANY_SEED = -1  # how vLLM's and llama.cpp's clients ask for a random one


@dataclass(frozen=True)
class Sampling:
    max_tokens: int  # resumed tokens count; 0 only scores the prompt
    seed: int = 0
    choice: int = 0  # which of a request's n answers this is
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop_token_ids: frozenset[int] = frozenset()  # the model's own end tokens belong here too
    logprobs: int | None = None  # how many alternatives to report; None reports nothing
    prompt_logprobs: int | None = None
