"""What each key uses of this gateway pod: for its limits, and for the metrics."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from time import monotonic
from typing import Literal, get_args

from pydantic import BaseModel

from quantserve.gateway.metrics import KEY_RESULTS, Metrics

WINDOW_SECONDS = 60

TokenKind = Literal["prompt", "completion"]


class Snapshot(BaseModel):
    """One key's use of one pod, as the pods tell each other."""

    active: int = 0  # requests that were let in
    arrivals: list[int] = []  # time.time_ns() of those that wait to hear from the other pods
    tokens: list[tuple[float, int]] = []  # in how many seconds they leave the window, and how many they are


class KeyUsage:
    def __init__(self, name: str, metrics: Metrics) -> None:
        self.active = 0
        self.arrivals: list[int] = []
        self.results = {result: metrics.key_requests.labels(name, result) for result in KEY_RESULTS}
        self.totals = {kind: metrics.key_tokens.labels(name, kind) for kind in get_args(TokenKind)}
        self._tokens: deque[list[int]] = deque()  # a second, and its tokens
        metrics.key_active.labels(name).set_function(lambda: self.active)

    def add_tokens(self, count: int) -> None:
        second = int(monotonic())
        if self._tokens and self._tokens[-1][0] == second:
            self._tokens[-1][1] += count
            return
        self._tokens.append([second, count])
        while self._tokens[0][0] <= second - WINDOW_SECONDS:
            self._tokens.popleft()

    def snapshot(self) -> Snapshot:
        start = monotonic() - WINDOW_SECONDS
        tokens = [(second - start, count) for second, count in self._tokens if second > start]
        return Snapshot(active=self.active, arrivals=self.arrivals, tokens=tokens)


class Meter:
    """Counts one request's tokens as they pass, so that an answer which is cut short counts too."""

    def __init__(self, usage: KeyUsage, metrics: Metrics, key_name: str, model: str) -> None:
        self._usage = usage
        self._by_model = {kind: metrics.key_model_tokens.labels(key_name, model, kind) for kind in usage.totals}

    def add(self, kind: TokenKind, tokens: int) -> None:
        self._usage.add_tokens(tokens)
        self._usage.totals[kind].inc(tokens)
        self._by_model[kind].inc(tokens)


class Usage:
    """By the key's name. A key without one, and a gateway without keys, count under the empty name."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._keys: dict[str, KeyUsage] = {}

    def of(self, name: str) -> KeyUsage:
        if name not in self._keys:
            self._keys[name] = KeyUsage(name, self._metrics)
        return self._keys[name]

    def meter(self, name: str, model: str) -> Meter:
        return Meter(self.of(name), self._metrics, name, model)

    def snapshot(self, name: str) -> Snapshot:
        """For any name that is asked for, so it must not make an entry."""
        return self._keys[name].snapshot() if name in self._keys else Snapshot()

    def keep(self, names: Iterable[str]) -> None:
        """Have metrics for these keys, from zero on, and drop any other's once its requests have ended."""
        kept = set(names)
        for name in kept:
            self.of(name)
        for name in self._keys.keys() - kept:
            if not self._keys[name].active:
                del self._keys[name]
                self._metrics.forget_key(name)
