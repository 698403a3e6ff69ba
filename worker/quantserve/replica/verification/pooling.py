"""The checks of a model that embeds or reranks."""

from __future__ import annotations

import numpy as np

from quantserve.engine.control import EngineControl
from quantserve.engine.ranks import RankCalls, RankControl
from quantserve.errors import GenerationError, InvalidRequest
from quantserve.plan import Plan
from quantserve.replica.pooling.batch import run_prompts
from quantserve.replica.pooling.prompts import PoolingPrompts, Prompt
from quantserve.replica.pooling.results import unit_vectors
from quantserve.replica.verification import texts
from quantserve.replica.verification.report import Finding, Report
from quantserve.text.tokenizer import Tokenizer

_LENGTHS = (45, 21, 34)  # unequal, so that the batch is ragged
_LEAST_COSINE = 0.98
_LOGIT_ERROR, _LOGIT_SHARE = 0.5, 0.1  # a score may be off by the one, plus so much of itself
_LEAST_ORDERED = 0.75  # chance gives half
_REMEDY = "Try --kernels reference or fewer ranks to narrow it down."


class PoolingVerification:
    """Made before the weights load, since that is when the reference has the device to itself."""

    def __init__(self, plan: Plan, ranks: RankControl, tokenizer: Tokenizer) -> None:
        self._embeds = plan.task == "embed"
        before, after = tokenizer.frame
        ids = [token for token in tokenizer.encode(texts.ENGLISH, False) if token < plan.vocab_size]
        longest = plan.max_model_len
        self._texts = [[*before, *ids[length : 2 * length], *after][:longest] for length in _LENGTHS]
        hidden = None
        for stage in range(plan.pipeline):
            (part,) = filter(None, ranks.call(RankCalls.reference, stage, self._texts, hidden))
            hidden = part.hidden
        assert part.pooled is not None
        self._truth = part.pooled

    def run(self, engine: EngineControl, prompts: PoolingPrompts) -> Report:
        try:
            found = run_prompts(engine, list(map(Prompt, self._texts)))
        except (GenerationError, InvalidRequest) as error:
            return Report([Finding("finite output", "failed", str(error))])
        finite = Finding("finite output", "passed", "No NaN or infinity.")
        compare = self._compare_vectors if self._embeds else self._compare_logits
        return Report([finite, compare(found), self._retrieval(engine, prompts)])

    def _compare_vectors(self, found: np.ndarray) -> Finding:
        cosine = float((unit_vectors(found) * unit_vectors(self._truth)).sum(1).min())
        detail = f"The lowest cosine with the reference is {cosine:.5f}"
        if cosine >= _LEAST_COSINE:
            return Finding("reference", "passed", f"{detail}.")
        return Finding("reference", "failed", f"{detail}, under {_LEAST_COSINE}. {_REMEDY}")

    def _compare_logits(self, found: np.ndarray) -> Finding:
        errors = np.abs(found - self._truth)
        detail = f"A score's logit is up to {errors.max():.2g} from the reference's"
        if (errors <= _LOGIT_ERROR + _LOGIT_SHARE * np.abs(self._truth)).all():
            return Finding("reference", "passed", f"{detail}.")
        return Finding("reference", "failed", f"{detail}, which is more than rounding explains. {_REMEDY}")

    def _retrieval(self, engine: EngineControl, prompts: PoolingPrompts) -> Finding:
        """It finds weights that are read wrongly in the reference too."""
        questions, passages = zip(*texts.ANSWERED_QUESTIONS, strict=True)
        try:
            if self._embeds:
                vectors = unit_vectors(run_prompts(engine, list(prompts.of_inputs(questions + passages, keep=-1))))
                scores = vectors[: len(questions)] @ vectors[len(questions) :].T
            else:
                pairs = [pair for question in questions for pair in prompts.of_pairs(question, passages, keep=-1)]
                scores = run_prompts(engine, pairs).reshape(len(questions), -1)
        except (GenerationError, InvalidRequest) as error:
            return Finding("retrieval", "failed", f"It could not run. {error}")
        share = float((scores.diagonal()[:, None] > scores).sum() / (scores.size - len(scores)))
        detail = f"A question's own answer beats another passage {share:.0%} of the time"
        if share >= _LEAST_ORDERED:
            return Finding("retrieval", "passed", f"{detail}.", share)
        cause = "The checkpoint is damaged, was not trained for this, or knows no English."
        return Finding("retrieval", "failed", f"{detail}, under {_LEAST_ORDERED:.0%}. {cause}", share)
