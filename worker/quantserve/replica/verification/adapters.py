"""Prove each adapter's output before it takes traffic. One that fails is withheld, and the others are served."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from quantserve.engine.loop import EngineLoop
from quantserve.engine.messages import Request
from quantserve.engine.ranks import RankCalls, Ranks
from quantserve.errors import AdapterUnavailable, GenerationError
from quantserve.models.blocks.experts.spec import experts_by_layer
from quantserve.plan import Plan
from quantserve.replica.offline import run_requests
from quantserve.replica.verification import texts
from quantserve.replica.verification.language import Language
from quantserve.replica.verification.numerics import divergence, mean_divergence
from quantserve.replica.verification.report import Finding
from quantserve.sampling import Sampling
from quantserve.text.tokenizer import Tokenizer

_TOKENS = 24
_DECODED = 4
_AT_ONCE = 16  # adapters in one pass of the reference, which reads all of the base's weights


def verify_adapters(plan: Plan, ranks: Ranks, engine: EngineLoop, tokenizer: Tokenizer | None) -> dict[str, Finding]:
    checker = _Checker(plan, ranks, engine, tokenizer)
    names = list(plan.adapters)
    findings: dict[str, Finding] = {}
    for first in range(0, len(names), _AT_ONCE):
        findings |= checker.check(names[first : first + _AT_ONCE])
    return findings


class _Checker:
    def __init__(self, plan: Plan, ranks: Ranks, engine: EngineLoop, tokenizer: Tokenizer | None) -> None:
        self._plan = plan
        self._ranks = ranks
        self._engine = engine
        self._tokenizer = tokenizer
        ids = tokenizer.encode(texts.ENGLISH) if tokenizer else range(1, 7 * _TOKENS, 7)
        self._text = [token % plan.vocab_size for token in ids][: min(_TOKENS, engine.max_model_len)]

    def check(self, names: Sequence[str]) -> dict[str, Finding]:
        findings: dict[str, Finding] = {}
        served = {}
        for name in names:
            try:
                served[name] = self._logprobs(name)
                findings[name] = self._english(name)
            except AdapterUnavailable as error:
                findings[name] = Finding(f"adapter {name}", "failed", error.cause)
            except GenerationError:
                detail = "Its logits hold NaN or infinity, so its training diverged. Use an earlier checkpoint of it."
                findings[name] = Finding(f"adapter {name}", "failed", detail)
        sound = [name for name in names if findings[name].outcome != "failed"]
        for name, truth in zip(sound, self._reference(sound), strict=True):
            findings[name] = self._compare(truth, served[name], findings[name])
        return findings

    def _logprobs(self, name: str) -> np.ndarray:
        prompt = self._text[: max(1, len(self._text) - _DECODED)]
        answer = self._text[len(prompt) :]
        sampling = Sampling(len(answer), temperature=0)
        request = Request(
            prompt=prompt, sampling=sampling, forced_answer=answer, wants_distributions=True, adapter=name
        )
        (output,) = run_requests(self._engine, [request])
        if output.distributions is None or not np.isfinite(output.distributions).all():
            raise GenerationError
        return output.distributions

    def _english(self, name: str) -> Finding:
        if self._tokenizer is None:
            return Finding(f"adapter {name}", "skipped", "")
        language = Language(self._engine, self._tokenizer, None, frozenset(), adapter=name)
        return language.english(f"adapter {name}", self._plan.options.max_bits_per_byte)

    def _reference(self, names: list[str]) -> list[np.ndarray]:
        if not names:
            return []
        self._engine.wait_until_idle()
        hidden = None
        for stage in range(self._plan.pipeline):
            (part,) = filter(None, self._ranks.call(RankCalls.adapter_reference, stage, names, self._text, hidden))
            hidden = part.hidden
        return part.logprobs

    def _compare(self, truth: np.ndarray, found: np.ndarray, english: Finding) -> Finding:
        has_experts = bool(experts_by_layer(self._plan.model))
        kl = max(mean_divergence(divergence(truth[: len(found)], found).tolist(), has_experts=has_experts), 0)
        limit = self._plan.options.max_kl
        detail = f"Mean KL from the reference is {kl:.2g}"
        if kl <= limit:
            return Finding(english.check, "passed", f"{detail}. {english.detail}".strip(), kl)
        remedy = "Try --kernels reference to narrow it down, or raise the limit."
        return Finding(english.check, "failed", f"{detail}, over --max-kl {limit:g}. {remedy}", kl)
