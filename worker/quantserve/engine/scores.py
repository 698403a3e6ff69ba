"""Log-probabilities for the requests that ask for them."""

from __future__ import annotations

import torch
from torch import Tensor

from quantserve.engine.inputs import upload
from quantserve.engine.messages import Logprobs
from quantserve.engine.step import StepResult, Work
from quantserve.models.interface import Model

_ROWS_AT_ONCE = 128  # a whole prompt's logits could take gigabytes


def report(distributions: Tensor, tokens: Tensor, alternatives: int) -> list[Logprobs]:
    chosen = distributions.gather(1, tokens.long().clamp(min=0)[:, None]).flatten()
    values, ids = distributions.topk(min(alternatives, distributions.shape[1]))
    return [
        Logprobs(value, list(zip(top_ids, top_values, strict=True)))
        for value, top_ids, top_values in zip(chosen.tolist(), ids.tolist(), values.tolist(), strict=True)
    ]


def score_rows(model: Model, hidden: Tensor, work: Work, result: StepResult, index: int) -> None:
    """Add to `result` what a work wants to know about every one of its rows."""
    known = work.tokens[1:] if work.following is None else [*work.tokens[1:], work.following]
    prompt_logprobs: list[Logprobs] = []
    parts = []
    for first in range(0, len(hidden), _ROWS_AT_ONCE):
        distributions = model.logits(hidden[first : first + _ROWS_AT_ONCE]).log_softmax(-1)
        if work.scores_prompt and (tokens := known[first : first + _ROWS_AT_ONCE]):
            targets = upload(tokens, torch.int64, hidden.device)
            prompt_logprobs += report(distributions[: len(tokens)], targets, work.sampling.prompt_logprobs or 0)
        if work.wants_distributions:
            parts.append(distributions.cpu())
    if work.scores_prompt:
        result.prompt_logprobs[index] = prompt_logprobs
    if parts:
        result.distributions[index] = torch.cat(parts).numpy()
