"""Means and quantiles of a value for each token, with 95% intervals, in memory that does not grow."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

_Z = 1.96
_RUN = 64  # tokens
_FEWEST_RUNS = 4
_EDGES = np.geomspace(1e-10, 1e3, 1 << 14)  # each is 0.2% above the last


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float] | None  # None if there are too few tokens to tell

    def within(self, least: float, most: float = math.inf) -> Estimate:
        if self.interval is None:
            return self
        return Estimate(self.value, (max(self.interval[0], least), min(self.interval[1], most)))

    def exp(self) -> Estimate:
        return Estimate(_exp(self.value), self.interval and (_exp(self.interval[0]), _exp(self.interval[1])))

    @property
    def may_be_zero(self) -> bool:
        return self.interval is None or self.interval[0] <= 0 <= self.interval[1]


class Mean:
    """Neighbouring tokens are alike, so the interval comes from how the means of runs of tokens vary (batch means)."""

    def __init__(self) -> None:
        self.count = 0
        self.total = 0.0
        self._runs = 0
        self._run_total = 0.0
        self._run_squares = 0.0
        self._unfinished = np.zeros(0)

    def add(self, values: np.ndarray) -> None:
        self.count += len(values)
        self.total += float(values.sum(dtype=np.float64))
        waiting = np.concatenate([self._unfinished, values])
        whole = len(waiting) - len(waiting) % _RUN
        means = waiting[:whole].reshape(-1, _RUN).mean(1)
        self._runs += len(means)
        self._run_total += float(means.sum())
        self._run_squares += float(means @ means)
        self._unfinished = waiting[whole:]

    def estimate(self) -> Estimate:
        mean = self.total / self.count
        if self._runs < _FEWEST_RUNS:
            return Estimate(mean, None)
        freedom = self._runs - 1
        variance = max(self._run_squares - self._run_total**2 / self._runs, 0) / freedom
        student = _Z + 2.37 / freedom + 2.82 / freedom**2 + 2.56 / freedom**3  # Fisher's series for the t quantile
        margin = student * math.sqrt(variance * _RUN / self.count)
        return Estimate(mean, (mean - margin, mean + margin))


class Histogram:
    """Of values that are not negative."""

    def __init__(self) -> None:
        self._counts = np.zeros(len(_EDGES), np.int64)

    def add(self, values: np.ndarray) -> None:
        np.add.at(self._counts, np.searchsorted(_EDGES[:-1], values), 1)

    def quantile(self, share: float) -> Estimate:
        """The interval is that of the rank, which is binomial."""
        count = int(self._counts.sum())
        rank = share * count
        margin = _Z * math.sqrt(rank * (1 - share))
        if rank + margin > count:
            return Estimate(self._at(rank), None)
        return Estimate(self._at(rank), (self._at(rank - margin), self._at(rank + margin)))

    def _at(self, rank: float) -> float:
        index = np.searchsorted(self._counts.cumsum(), rank)
        return float(_EDGES[index]) if index else 0.0


def _exp(value: float) -> float:
    return math.exp(min(value, 700))  # more would overflow
