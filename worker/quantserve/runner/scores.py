"""Log-probabilities for the requests that ask for them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from quantserve.engine.messages import Logprobs
from quantserve.engine.step import Chunk, StepResult
from quantserve.models.interface import Model
from quantserve.runner.read_back import ReadBack
from quantserve.runner.requests import RequestState
from quantserve.runner.upload import upload

# A whole prompt's logits could take gigabytes. On a CPU, a few rows' stay in its cache.
_ROWS_AT_ONCE = {"cpu": 32, "cuda": 128}


def _report(
    distributions: Tensor, tokens: Tensor, alternatives: int, read_back: ReadBack, entries: list[Logprobs]
) -> None:
    """Each row's entry is added to `entries` when it reaches the host."""

    def read(chosen: Tensor, values: Tensor, ids: Tensor) -> None:
        entries.extend(map(Logprobs, chosen.tolist(), map(tuple, ids.tolist()), map(tuple, values.tolist())))

    chosen = distributions.gather(1, tokens.long().clamp(min=0)[:, None]).flatten()
    read_back.add(read, chosen, *distributions.topk(min(alternatives, distributions.shape[1])))


class Reports:
    """The log-probabilities of a step's sampled rows. All the requests that want them share each kernel."""

    def __init__(self, rows: Mapping[int, slice], alternatives: Mapping[int, int], device: torch.device) -> None:
        """Both are by request index."""
        self._owners = [index for index, own in rows.items() for _ in range(own.start, own.stop)]
        self._alternatives = {index: alternatives[index] for index in rows}
        wanted = [row for own in rows.values() for row in range(own.start, own.stop)]
        self._batches = upload(wanted, torch.int64, device).split(_ROWS_AT_ONCE[device.type])
        self._distributions: list[Tensor] = []

    def read(self, logits: Tensor) -> None:
        """Before penalties and masks change them."""
        self._distributions = [logits.index_select(0, rows).log_softmax(-1) for rows in self._batches]

    def add_to(self, read_back: ReadBack, tokens: Tensor) -> None:
        most = max(self._alternatives.values())
        entries: list[Logprobs] = []
        for rows in self._batches:
            _report(self._distributions.pop(0), tokens.index_select(0, rows), most, read_back, entries)
        read_back.add(partial(self._share_out, entries, read_back.result))

    def _share_out(self, entries: list[Logprobs], result: StepResult) -> None:
        for index, entry in zip(self._owners, entries, strict=True):
            count = self._alternatives[index]
            own = Logprobs(entry.chosen, entry.top_ids[:count], entry.top_logprobs[:count])
            result.logprobs.setdefault(index, []).append(own)


def score_rows(model: Model, hidden: Tensor, chunk: Chunk, request: RequestState, read_back: ReadBack) -> None:
    """Add to the result what a request wants to know about every row of its chunk."""
    targets = []  # the prompt's tokens that these rows predict
    if request.scores_prompt:
        targets = request.tokens[chunk.start + 1 : min(chunk.end + 1, request.prompt_length)]
        request.scores_prompt = not chunk.samples  # they go out with the first token
    prompt_logprobs: list[Logprobs] = []
    parts = []
    at_once = _ROWS_AT_ONCE[hidden.device.type]
    for first in range(0, len(hidden), at_once):
        some = hidden[first : first + at_once]
        slots = None
        if request.adapter_slot >= 0:
            slots = upload([request.adapter_slot] * len(some), torch.int32, hidden.device)
        distributions = model.logits(some, slots).log_softmax(-1)
        if tokens := targets[first : first + at_once]:
            chosen = upload(tokens, torch.int64, hidden.device)
            alternatives = request.sampling.prompt_logprobs or 0
            _report(distributions[: len(tokens)], chosen, alternatives, read_back, prompt_logprobs)
        if request.wants_distributions:
            parts.append(distributions.cpu())  # it waits, since pinned memory of this size would never be freed
    read_back.result.prompt_logprobs[chunk.request_index] = prompt_logprobs
    if parts:
        read_back.result.distributions[chunk.request_index] = torch.cat(parts).numpy()
