"""One rank's part in a step: receive, run the layers, then pass on or sample."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from quantserve.collectives import Group
from quantserve.engine import sampler, scores
from quantserve.engine.drafters import Drafter
from quantserve.engine.forward import Forward
from quantserve.engine.inputs import upload
from quantserve.engine.step import StepResult, Work
from quantserve_kernels.ops import Ops


class Runner:
    def __init__(
        self,
        forward: Forward,
        ops: Ops,
        group: Group,
        seats: int,
        *,
        first: bool,
        last: bool,
        runs_ahead: bool,
        drafter: Drafter | None = None,
    ) -> None:
        self.drafter = drafter
        self._forward = forward
        self._ops = ops
        self._group = group
        self._first, self._last = first, last
        self._last_samples = torch.zeros(seats, dtype=torch.int32, device=ops.device) if runs_ahead else None

    def launch(
        self, works: Sequence[Work], observe: Callable[[int, Tensor], None] | None = None
    ) -> Callable[[], StepResult] | None:
        """Queue a step on the device. The last stage gets a function that waits for the result."""
        if not self._first:
            self._group.receive(self._forward.hidden_input(sum(work.rows for work in works)))
        hidden = self._forward.run(works, self._last_samples, observe=observe)
        if not self._last:
            self._group.send_onward(hidden)
            return None

        result = StepResult([], self._forward.kernel_seconds)
        sampled_rows: list[int] = []
        end = 0
        for index, work in enumerate(works):
            start, end = end, end + (len(work.tokens) or 1)
            sampled_rows += range(end - work.samples, end)
            if work.scores_prompt or work.wants_distributions:
                scores.score_rows(self._forward.model, hidden[start:end], work, result, index)
        tokens = self._sample(works, hidden, sampled_rows, result) if sampled_rows else None
        if self.drafter is not None:
            self.drafter.follow(works, hidden, tokens)
        return (lambda: result) if tokens is None else _read_back(tokens, result)

    def _sample(self, works: Sequence[Work], hidden: Tensor, rows: list[int], result: StepResult) -> Tensor:
        ops = self._ops
        if len(rows) < len(hidden):
            hidden = ops.take_rows(hidden, upload(rows, torch.int32, ops.device))
        settings = sampler.sampling_rows(works, ops.device)
        began = time.perf_counter()
        logits = self._forward.model.logits(hidden)
        result.kernel_seconds += time.perf_counter() - began

        reported = []
        end = 0
        for index, work in enumerate(works):
            start, end = end, end + work.samples
            if work.samples and work.sampling.logprobs is not None:
                reported.append((index, slice(start, end), logits[start:end].log_softmax(-1), work.sampling.logprobs))
            if work.samples and sampler.needs_adjusting(work):
                sampler.adjust(logits[start:end], work)

        began = time.perf_counter()
        tokens = ops.sample(logits, settings)
        result.kernel_seconds += time.perf_counter() - began
        if self._last_samples is not None:
            seats = upload([work.seat for work in works if work.samples], torch.int64, ops.device)
            self._last_samples.index_copy_(0, seats, tokens)
        for index, span, distributions, alternatives in reported:
            result.logprobs[index] = scores.report(distributions, tokens[span], alternatives)
        return tokens


def _read_back(tokens: Tensor, result: StepResult) -> Callable[[], StepResult]:
    """Waits for these tokens only, and not for the next step that may be queued behind them."""
    copied, device = None, tokens.device
    if tokens.is_cuda:
        tokens = torch.empty(len(tokens), dtype=tokens.dtype, pin_memory=True).copy_(tokens, non_blocking=True)
        copied = torch.cuda.Event()
        copied.record()

    def wait() -> StepResult:
        if copied is not None:
            torch.cuda.set_device(device)  # or a new thread would open a context on GPU 0
            copied.synchronize()
        result.tokens = tokens.tolist()
        return result

    return wait
