"""How many drafts pay, from what steps cost and how often drafts are accepted."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

_PRIOR_ACCEPTANCE = 0.75
_MEMORY = 0.985  # per draft judged
_RECOVERY = 0.002  # per step without drafts, towards the prior: a model that backed off tries again
_WORTHWHILE = 1.08  # times the speed without drafts


@dataclass(frozen=True)
class StepCosts:
    """Seconds for a step of so many rows, measured at start."""

    rows: list[int]
    target: list[float]
    draft: list[float]

    def seconds(self, curve: list[float], rows: int) -> float:
        return float(np.interp(rows, self.rows, curve)) * max(1.0, rows / self.rows[-1])


class Pacer:
    """Chooses the draft length that gives the most tokens a second, which may be none."""

    def __init__(self, costs: StepCosts, longest: int) -> None:
        self._costs = costs
        self._longest = longest
        self.acceptance = _PRIOR_ACCEPTANCE

    def judge(self, drafted: int, accepted: int) -> None:
        for _ in range(accepted):
            self.acceptance = _MEMORY * self.acceptance + (1 - _MEMORY)
        if accepted < drafted:  # drafts after the first rejected one were never put to the test
            self.acceptance *= _MEMORY

    def length(self, rows: int, drafting: int) -> int:
        """For a step of `rows` rows, `drafting` of which could be followed by drafts."""
        costs = self._costs
        best = 0
        best_rate = _WORTHWHILE * rows / costs.seconds(costs.target, rows)
        draft_seconds = costs.seconds(costs.draft, drafting)
        tokens = float(rows)
        for length in range(1, self._longest + 1):
            tokens += drafting * self.acceptance**length
            rate = tokens / (costs.seconds(costs.target, rows + drafting * length) + length * draft_seconds)
            if rate > best_rate:
                best = length
                best_rate = rate
        if not best:
            self.acceptance += _RECOVERY * max(0.0, _PRIOR_ACCEPTANCE - self.acceptance)
        return best
