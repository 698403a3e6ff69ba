"""Prove each adapter's output before it takes traffic. One that fails is withheld, and the others are served."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from quantserve.engine.adapter_calls import name_of
from quantserve.engine.control import EngineControl
from quantserve.engine.messages import Request
from quantserve.errors import AdapterUnavailable, GenerationError
from quantserve.heap import shrinking_heaps
from quantserve.models.blocks.experts.spec import experts_by_layer
from quantserve.plan import Plan
from quantserve.replica.adapters.pool import AdapterPool
from quantserve.replica.offline import run_requests
from quantserve.replica.verification import texts
from quantserve.replica.verification.language import Language
from quantserve.replica.verification.numerics import divergence, mean_divergence
from quantserve.replica.verification.report import Finding
from quantserve.runner.host import available_memory
from quantserve.sampling import Sampling
from quantserve.text.tokenizer import Tokenizer

_TOKENS = 24
_DECODED = 4
_AT_ONCE = 16  # adapters in one pass of the reference, which reads all of the base's weights
_BYTES_A_LOGIT = 32  # both sides' float32 log-probabilities, and the copies on the way to them


def verify_adapters(
    plan: Plan, pool: AdapterPool, engine: EngineControl, tokenizer: Tokenizer | None
) -> dict[str, Finding]:
    """Those of the plan."""
    checker = AdapterChecker(plan, pool, engine, tokenizer)
    names = list(plan.adapters)
    size = checker.batch_size()
    findings: dict[str, Finding] = {}
    for first in range(0, len(names), size):
        findings |= checker.check(names[first : first + size])
    return findings


class AdapterChecker:
    def __init__(self, plan: Plan, pool: AdapterPool, engine: EngineControl, tokenizer: Tokenizer | None) -> None:
        self._plan = plan
        self._pool = pool
        self._engine = engine
        self._tokenizer = tokenizer
        ids = tokenizer.encode(texts.ENGLISH) if tokenizer else range(1, 7 * _TOKENS, 7)
        self._text = [token % plan.vocab_size for token in ids][: min(_TOKENS, engine.max_model_len)]

    def batch_size(self) -> int:
        """How many to check at once, in half of the memory that the host has left."""
        fitting = available_memory() // 2 // (_TOKENS * self._plan.vocab_size * _BYTES_A_LOGIT)
        return max(1, min(fitting, _AT_ONCE))

    @shrinking_heaps()
    def check(self, keys: Sequence[str]) -> dict[str, Finding]:
        findings: dict[str, Finding] = {}
        served = {}
        for key in keys:
            try:
                served[key] = self._logprobs(key)
                findings[key] = self._english(key)
            except AdapterUnavailable as error:
                findings[key] = Finding(_title(key), "failed", error.cause)
            except GenerationError:
                detail = "Its logits hold NaN or infinity, so its training diverged. Use an earlier checkpoint of it."
                findings[key] = Finding(_title(key), "failed", detail)
        if sound := [key for key in keys if findings[key].outcome != "failed"]:
            for key, truth in zip(sound, self._pool.reference(sound, self._text), strict=True):
                findings[key] = self._compare(truth, served[key], findings[key])
        return findings

    def _logprobs(self, key: str) -> np.ndarray:
        if self._pool.is_serving:  # sampling from NaN is counted in the metrics, and would raise the model's alert
            self._finite_rows(key, self._text, [])
        prompt = self._text[: max(1, len(self._text) - _DECODED)]
        return self._finite_rows(key, prompt, self._text[len(prompt) :])

    def _finite_rows(self, key: str, prompt: list[int], answer: list[int]) -> np.ndarray:
        sampling = Sampling(len(answer), temperature=0)
        request = Request(prompt=prompt, sampling=sampling, forced_answer=answer, wants_distributions=True, adapter=key)
        (output,) = run_requests(self._engine, [request])
        if output.distributions is None or not np.isfinite(output.distributions).all():
            raise GenerationError
        return output.distributions

    def _english(self, key: str) -> Finding:
        if self._tokenizer is None:
            return Finding(_title(key), "skipped", "")
        language = Language(self._engine, self._tokenizer, None, frozenset(), adapter=key)
        return language.english(_title(key), self._plan.options.max_bits_per_byte)

    def _compare(self, truth: np.ndarray, found: np.ndarray, english: Finding) -> Finding:
        has_experts = bool(experts_by_layer(self._plan.model))
        kl = max(mean_divergence(divergence(truth[: len(found)], found).tolist(), has_experts=has_experts), 0)
        limit = self._plan.options.max_kl
        detail = f"Mean KL from the reference is {kl:.2g}"
        if kl <= limit:
            return Finding(english.check, "passed", f"{detail}. {english.detail}".strip(), kl)
        remedy = "Try --kernels reference to narrow it down, or raise the limit."
        return Finding(english.check, "failed", f"{detail}, over --max-kl {limit:g}. {remedy}", kl)


def _title(key: str) -> str:
    return f"adapter {name_of(key)}"
