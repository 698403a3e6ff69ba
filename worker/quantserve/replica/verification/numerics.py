"""Hold the serving path against a reference that shares none of its shards, packing, cache or collectives."""

from __future__ import annotations

import logging
import math
import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from quantserve.engine.control import EngineControl
from quantserve.engine.messages import Output, Request
from quantserve.engine.ranks import RankCalls, RankControl
from quantserve.errors import GenerationError
from quantserve.plan import Plan
from quantserve.replica.offline import run_requests
from quantserve.replica.verification.experts import check_experts
from quantserve.replica.verification.kept import KeptTruth
from quantserve.replica.verification.report import Finding, Report
from quantserve.replica.verification.truth import compute_truth, truth_key
from quantserve.sampling import Sampling

log = logging.getLogger(__name__)

# Unequal, so that the batch is ragged and its requests cross a block's edge at different steps.
_PROMPT_LENGTHS = (37, 13, 26)
_DECODED = 8
_FREE_PROMPT, _FREE_TOKENS = 3, 5
_DIVERGED = 0.1  # a layer's relative error; rounding alone stays well under it
# Rounding can flip a near tie between experts, which moves one position's logits far more than rounding does.
_FLIPPED_SHARE = 0.2


def divergence(truth: np.ndarray, found: np.ndarray) -> np.ndarray:
    """The KL of each row of log-probabilities."""
    return (np.exp(truth) * (truth - found)).sum(1)


def mean_divergence(divergences: list[float], *, has_experts: bool) -> float:
    """With experts, it leaves out the worst positions, where a near tie may have flipped."""
    mean = float(np.mean(divergences))
    if not has_experts or not math.isfinite(mean):
        return mean
    kept = len(divergences) - int(len(divergences) * _FLIPPED_SHARE)
    return float(np.mean(sorted(divergences)[:kept]))


def _scored(prompt: list[int], sampling: Sampling, forced_answer: Sequence[int] = ()) -> Request:
    return Request(prompt=prompt, sampling=sampling, forced_answer=forced_answer, wants_distributions=True)


def _rows(output: Output) -> np.ndarray:
    assert output.distributions is not None  # `_scored` asks for them
    return output.distributions


class Numerics:
    def __init__(self, plan: Plan, ranks: RankControl, text: Sequence[int], cache: Path | None) -> None:
        """Computes the reference, unless `cache` has it, on pieces of `text` and then on random tokens."""
        self._plan, self._ranks = plan, ranks
        noise = random.Random(0)
        source = iter([token for token in text if token < plan.vocab_size])
        self._texts = [
            [next(source, noise.randrange(plan.vocab_size)) for _ in range(min(length + _DECODED, plan.max_model_len))]
            for length in _PROMPT_LENGTHS
        ]
        key = truth_key(plan, ranks, self._texts) if cache else None
        self._kept = KeptTruth(cache, key) if cache and key else None
        kept = self._kept.read() if self._kept else None
        self._is_fresh = kept is None
        self._truth = kept or compute_truth(plan, ranks, self._texts)

    def run(self, engine: EngineControl) -> list[Finding]:
        requests = []
        for whole in self._texts:
            text = whole[: engine.max_model_len]
            prompt = text[: max(1, len(text) - _DECODED)]
            sampling = Sampling(len(text) - len(prompt), temperature=0)
            requests.append(_scored(prompt, sampling, forced_answer=text[len(prompt) :]))
        outputs: list[Output] = []
        try:
            outputs = run_requests(engine, requests)
            drift = self._drift(engine)
        except GenerationError:
            drift = math.nan
        engine.wait_until_idle()  # probing experts and locating a fault need the ranks to themselves
        findings = self._judge(requests, outputs, drift)
        if self._kept and not self._is_fresh:
            if not Report(findings).failures:
                log.info("Verification used the reference that is kept in %s.", self._kept.folder)
                return findings
            # Only a fresh reference may fail a start. The outputs stay, so a rare fault gets no second chance.
            log.warning("The output disagrees with the kept reference, which is now computed again.")
            self._kept.discard()
            self._truth = compute_truth(self._plan, self._ranks, self._texts)
            self._is_fresh = True
            findings = self._judge(requests, outputs, drift)
        if self._kept and not Report(findings).failures:
            self._kept.write(self._truth)
        return findings

    def _judge(self, requests: Sequence[Request], outputs: Sequence[Output], drift: float) -> list[Finding]:
        experts = [check_experts(self._ranks, self._truth.experts)] if self._truth.experts else []
        if math.isnan(drift) or not all(np.isfinite(_rows(output)).all() for output in outputs):
            return [self._not_finite(), *experts]
        finite = Finding("finite logits", "passed", "No NaN or infinity.")
        return [finite, self._compare(requests, outputs, drift), *experts]

    def _drift(self, engine: EngineControl) -> float:
        """Free decoding against a rereading of its tokens. Forced ones never pass between steps on the device."""
        prompts = [text[: min(_FREE_PROMPT, engine.max_model_len - 1)] for text in self._texts]
        decoded = run_requests(engine, [_scored(prompt, Sampling(_FREE_TOKENS, temperature=0)) for prompt in prompts])
        texts = [[*prompt, *output.token_ids[:-1]] for prompt, output in zip(prompts, decoded, strict=True)]
        reread = run_requests(engine, [_scored(text, Sampling(0)) for text in texts])
        rows = [
            divergence(_rows(again), _rows(output))[len(prompt) - 1 :]
            for prompt, output, again in zip(prompts, decoded, reread, strict=True)
        ]
        return self._mean(np.concatenate(rows).tolist())

    def _mean(self, divergences: list[float]) -> float:
        return mean_divergence(divergences, has_experts=bool(self._truth.experts))

    def _not_finite(self) -> Finding:
        if all(np.isfinite(rows).all() for rows in self._truth.logprobs):
            cause = (
                "The float32 reference has none, so a value overflowed: try --dtype bfloat16 or, on a GPU without it "
                "such as a T4, --kernels reference --dtype float32."
            )
        else:
            cause = "So has the float32 reference: the checkpoint is damaged. Download or quantize it again."
        return Finding("finite logits", "failed", f"The logits hold NaN or infinity. {cause}{self._locate()}")

    def _compare(self, requests: Sequence[Request], outputs: Sequence[Output], drift: float) -> Finding:
        prefill: list[float] = []
        decode: list[float] = []
        for request, output, logprobs in zip(requests, outputs, self._truth.logprobs, strict=True):
            rows = divergence(logprobs[: len(_rows(output))], _rows(output)).tolist()
            prefill += rows[: len(request.prompt)]
            decode += rows[len(request.prompt) :]
        # Apart, so that a fault in the few decode rows is not averaged away.
        means = np.array([self._mean(prefill), max(self._mean(decode or [0]), drift)]).clip(min=0)
        kl, limit = float(means.max()), self._plan.options.max_kl
        detail = f"Mean KL from the reference is {means[0]:.2g} in prefill and {means[1]:.2g} in decode"
        if self._truth.experts:
            detail += f", without the worst {_FLIPPED_SHARE:.0%} of positions"
        if kl <= limit:
            return Finding("reference", "passed", f"{detail} (--max-kl {limit:g}).", kl)
        remedy = "Try --kernels reference or fewer ranks to narrow it down, or raise the limit."
        return Finding("reference", "failed", f"{detail}, over --max-kl {limit:g}.{self._locate()} {remedy}", kl)

    def _locate(self) -> str:
        """Name the first layer whose output strays from the reference's on any rank."""
        traces = self._ranks.call(RankCalls.trace, self._texts[0])
        for layer, truth in self._truth.residuals.items():
            for ours in (trace[layer] for trace in traces if layer in trace):
                with np.errstate(all="ignore"):
                    error = np.mean(np.linalg.norm(ours - truth, axis=1) / np.linalg.norm(truth, axis=1))
                if not np.isfinite(error):
                    return f" The first layer whose output is not finite is layer {layer}."
                if error > _DIVERGED:
                    return f" The first layer that diverges is layer {layer}, by {error:.0%}."
        return " No single layer diverges in prefill."
