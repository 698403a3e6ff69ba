"""Log-probabilities for the requests that ask for them."""

from __future__ import annotations

import torch
from torch import Tensor

from quantserve.engine.messages import Logprobs
from quantserve.engine.step import Chunk, StepResult
from quantserve.models.interface import Stage
from quantserve.runner.requests import RequestState
from quantserve.runner.upload import upload

_ROWS_AT_ONCE = 128  # a whole prompt's logits could take gigabytes


def report(distributions: Tensor, tokens: Tensor, alternatives: int) -> list[Logprobs]:
    chosen = distributions.gather(1, tokens.long().clamp(min=0)[:, None]).flatten()
    values, ids = distributions.topk(min(alternatives, distributions.shape[1]))
    return [
        Logprobs(value, list(zip(top_ids, top_values, strict=True)))
        for value, top_ids, top_values in zip(chosen.tolist(), ids.tolist(), values.tolist(), strict=True)
    ]


def score_rows(model: Stage, hidden: Tensor, chunk: Chunk, request: RequestState, result: StepResult) -> None:
    """Add to `result` what a request wants to know about every row of its chunk."""
    targets = []  # the prompt's tokens that these rows predict
    if request.scores_prompt:
        targets = request.tokens[chunk.start + 1 : min(chunk.end + 1, request.prompt_length)]
        request.scores_prompt = not chunk.samples  # they go out with the first token
    prompt_logprobs: list[Logprobs] = []
    parts = []
    for first in range(0, len(hidden), _ROWS_AT_ONCE):
        distributions = model.logits(hidden[first : first + _ROWS_AT_ONCE]).log_softmax(-1)
        if tokens := targets[first : first + _ROWS_AT_ONCE]:
            chosen = upload(tokens, torch.int64, hidden.device)
            prompt_logprobs += report(distributions[: len(tokens)], chosen, request.sampling.prompt_logprobs or 0)
        if request.wants_distributions:
            parts.append(distributions.cpu())
    result.prompt_logprobs[chunk.request_index] = prompt_logprobs
    if parts:
        result.distributions[chunk.request_index] = torch.cat(parts).numpy()
