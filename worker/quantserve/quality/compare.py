"""Score the same passages with a baseline and with candidates.

Each batch goes through one model after another, and only its last hidden states are kept. So no model is ever whole
in memory, and no distribution is stored.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, permutations

import numpy as np
import torch
from rich.progress import Progress
from torch import Tensor

from quantserve.errors import CheckpointError
from quantserve.models import reference
from quantserve.models.adapters.reference import AdaptedWeights
from quantserve.models.reference_weights import Weights
from quantserve.plan.fetch import fetch_weights
from quantserve.quality.forward import final_states, head_rows
from quantserve.quality.model import Model, check_passages
from quantserve.quality.passages import Passage, Passages, in_batches
from quantserve.quality.statistics import Histogram, Mean

_BATCH_TOKENS = 4096  # enough that reading the weights again for each batch costs little
_PARTINGS_KEPT = 3
_CONTEXT_TOKENS = 12


@dataclass(frozen=True, kw_only=True)
class Parting:
    """A place where two models' likeliest tokens differ."""

    kl: float
    line: int | None
    context: str
    baseline_token: str
    candidate_token: str


@dataclass(kw_only=True)
class Scores:
    """One model's. The baseline has only a loss."""

    model: Model
    loss: Mean = field(default_factory=Mean)  # in nats
    extra_loss: Mean = field(default_factory=Mean)  # over the baseline's, token by token
    kl: Mean = field(default_factory=Mean)
    kl_histogram: Histogram = field(default_factory=Histogram)
    same_top_token: Mean = field(default_factory=Mean)
    partings: list[Parting] = field(default_factory=list)  # those with the highest KL
    parted_answers: int = 0


@dataclass(kw_only=True)
class Comparison:
    baseline: Scores
    candidates: list[Scores]
    # One candidate's KL less another's, token by token. The tokens' own difficulty cancels, so this is far less noisy.
    kl_gaps: dict[tuple[int, int], Mean] = field(default_factory=lambda: defaultdict(Mean))
    scored_bytes: int = 0
    answers: int = 0

    def bits_per_byte(self, scores: Scores) -> float:
        return scores.loss.total / math.log(2) / max(self.scored_bytes, 1)


@dataclass(frozen=True, kw_only=True)
class _Tokens:
    """A value for each scored token of a batch."""

    loss: np.ndarray
    kl: np.ndarray
    top: np.ndarray


@torch.inference_mode()
def compare_models(baseline: Model, candidates: Sequence[Model], passages: Passages, progress: Progress) -> Comparison:
    """The candidates must have the baseline's tokens: see `check_same_tokens`."""
    models = [baseline, *candidates]
    for model in models:
        check_passages(model, passages)
    for model in models:
        fetch_weights(model.plan)
    comparison = Comparison(baseline=Scores(model=baseline), candidates=[Scores(model=each) for each in candidates])
    steps = sum(len(model.plan.model.layers) for model in models) + 1
    task = progress.add_task(f"Comparing on {passages.tokens:,} tokens", total=passages.tokens * steps)
    for batch in in_batches(passages, _BATCH_TOKENS):
        advance = partial(progress.advance, task, sum(len(passage.ids) for passage in batch))
        _add(comparison, batch, _score(models, batch, advance))
        advance()
    return comparison


def _score(models: list[Model], batch: list[Passage], after_layer: Callable[[], None]) -> list[_Tokens]:
    device = torch.device(models[0].plan.options.device)
    starts = accumulate((len(passage.ids) for passage in batch), initial=0)
    rows = [start + place - 1 for passage, start in zip(batch, starts, strict=False) for place in _scored(passage)]
    targets = torch.tensor([passage.ids[place] for passage in batch for place in _scored(passage)], device=device)
    lengths = [len(passage.ids) for passage in batch]
    states = [final_states(_weights(model, lengths), model.plan.model, batch, after_layer)[rows] for model in models]

    vocab_size = min(model.plan.vocab_size for model in models)  # the rest is padding
    losses = torch.empty(len(models), len(rows), device=device)
    kls = torch.zeros_like(losses)
    tops = torch.empty_like(losses, dtype=torch.int64)
    step = head_rows(models[0].plan.model)
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        for index, model in enumerate(models):
            hidden = states[index][part]
            logits = reference.lm_head(_weights(model, [len(hidden)]), model.plan.model, hidden)
            logprobs = logits[:, :vocab_size].log_softmax(-1)
            losses[index, part] = -logprobs.gather(1, targets[part, None])[:, 0]
            tops[index, part] = logprobs.argmax(-1)
            _check_finite(model, losses[index, part])
            if index == 0:
                truth = logprobs
                probabilities = truth.exp()
            else:
                kls[index, part] = logprobs.neg_().add_(truth).mul_(probabilities).sum(-1).clamp_(min=0)
    each = zip(losses.cpu().numpy(), kls.cpu().numpy(), tops.cpu().numpy(), strict=True)
    return [_Tokens(loss=loss, kl=kl, top=top) for loss, kl, top in each]


def _weights(model: Model, lengths: list[int]) -> Weights:
    plan = model.plan
    device = torch.device(plan.options.device)
    if plan.default_adapter is None:
        return Weights(checkpoint=plan.checkpoint, device=device)
    adapters = [plan.adapters[plan.default_adapter]] * len(lengths)
    return AdaptedWeights(
        checkpoint=plan.checkpoint, device=device, stage=plan.model, adapters=adapters, lengths=lengths
    )


def _scored(passage: Passage) -> range:
    return range(passage.first_scored, len(passage.ids))


def _check_finite(model: Model, losses: Tensor) -> None:
    if not losses.isfinite().all():
        message = f"The logits of {model.name} are not finite, so it is damaged. `quantserve verify` can tell more."
        raise CheckpointError.of("corrupt_tensor", message)


def _add(comparison: Comparison, batch: list[Passage], results: list[_Tokens]) -> None:
    truth, *others = results
    tokenizer = comparison.baseline.model.needed_tokenizer()
    for passage in batch:
        comparison.scored_bytes += sum(len(tokenizer.token_bytes(passage.ids[place])) for place in _scored(passage))
        if passage.line is not None:
            comparison.answers += 1
    comparison.baseline.loss.add(truth.loss)
    for scores, tokens in zip(comparison.candidates, others, strict=True):
        scores.loss.add(tokens.loss)
        scores.extra_loss.add(tokens.loss - truth.loss)
        scores.kl.add(tokens.kl)
        scores.kl_histogram.add(tokens.kl)
        scores.same_top_token.add(tokens.top == truth.top)
        _add_partings(scores, comparison.baseline.model, batch, truth, tokens)
    for first, second in permutations(range(len(others)), 2):
        comparison.kl_gaps[first, second].add(others[first].kl - others[second].kl)


def _add_partings(scores: Scores, baseline: Model, batch: list[Passage], truth: _Tokens, tokens: _Tokens) -> None:
    tokenizer = baseline.needed_tokenizer()
    start = 0
    for passage in batch:
        rows = np.arange(start, start + len(_scored(passage)))
        rows = rows[truth.top[rows] != tokens.top[rows]]
        if passage.line is not None and len(rows):  # after the first difference, greedy answers are other texts
            rows = rows[:1]
            scores.parted_answers += 1
        for row in rows[tokens.kl[rows].argsort()[-_PARTINGS_KEPT:]]:
            before = passage.ids[: passage.first_scored + row - start]
            parting = Parting(
                kl=float(tokens.kl[row]),
                line=passage.line,
                context=tokenizer.decode(before[-_CONTEXT_TOKENS:]),
                baseline_token=tokenizer.token_bytes(int(truth.top[row])).decode(errors="backslashreplace"),
                candidate_token=tokenizer.token_bytes(int(tokens.top[row])).decode(errors="backslashreplace"),
            )
            scores.partings.append(parting)
        start += len(_scored(passage))
    scores.partings = sorted(scores.partings, key=lambda parting: -parting.kl)[:_PARTINGS_KEPT]
