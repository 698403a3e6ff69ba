"""How evenly tokens spread over experts and over ranks, in one series a layer and one a rank."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from quantserve.models.blocks.experts.spec import ExpertsSpec, experts_by_layer
from quantserve.plan import Plan
from quantserve.replica.backend.metrics import replica_labels

# Tokens, not seconds: over a few tokens, chance alone makes any router look uneven.
_WINDOW_TOKENS = 10_000
_REFRESH_SECONDS = 5  # routers scrape every 50 ms


class _LayerLoad:
    def __init__(self, whole: ExpertsSpec, shards: Mapping[int, ExpertsSpec]) -> None:
        """`shards` is by rank."""
        self.ranks = list(shards)
        self._window = _WINDOW_TOKENS * whole.routing.top_k
        self._window_start = self._next_start = np.zeros(whole.count, np.int64)
        self._shares = np.zeros((len(shards), whole.count))  # of each expert's width, on each rank
        for shares, shard in zip(self._shares, shards.values(), strict=True):
            shares[shard.held] = shard.width / whole.width

    def recent(self, counts: np.ndarray) -> np.ndarray:
        """The counts of at least a window of the latest tokens, or of all while there are fewer."""
        if (counts - self._next_start).sum() >= self._window:
            self._window_start = self._next_start
            self._next_start = counts
        return counts - self._window_start

    def by_rank(self, counts: np.ndarray) -> np.ndarray:
        return (self._shares * counts).sum(1)


class ExpertMetrics:
    """A collector. All of its work is done in a scrape, and none in a step."""

    def __init__(self, plan: Plan, read_counts: Callable[[], Mapping[int, np.ndarray]], model_name: str) -> None:
        self._read_counts = read_counts
        self._labels = replica_labels(model_name)
        by_rank = [experts_by_layer(rank.spec) for rank in plan.ranks]
        self._layers = {
            layer: _LayerLoad(whole, {rank: own[layer] for rank, own in enumerate(by_rank) if layer in own})
            for layer, whole in experts_by_layer(plan.model).items()
        }
        self._families: list[Metric] = []
        self._refreshed = -math.inf

    def collect(self) -> list[Metric]:
        if self._layers and time.monotonic() - self._refreshed >= _REFRESH_SECONDS:
            self._refreshed = time.monotonic()
            counts = self._read_counts()
            self._families = [self._rank_tokens(counts), *self._balance(counts)]
        return self._families

    def _rank_tokens(self, counts: Mapping[int, np.ndarray]) -> Metric:
        totals: Counter[int] = Counter()
        for layer, own in counts.items():
            load = self._layers[layer]
            totals.update(dict(zip(load.ranks, load.by_rank(own), strict=True)))
        help = "Tokens through a rank's experts, in all layers. A slice of an expert counts as its share."
        family = CounterMetricFamily("quantserve_expert_tokens", help, labels=[*self._labels, "rank"])
        for rank, total in totals.items():
            family.add_metric([*self._labels.values(), str(rank)], total)
        return family

    def _balance(self, counts: Mapping[int, np.ndarray]) -> list[Metric]:
        recent = {layer: self._layers[layer].recent(own) for layer, own in counts.items() if own.any()}
        if not recent:
            return []
        help = "The busiest expert's recent tokens over the layer's mean."
        over_experts = GaugeMetricFamily("quantserve_expert_imbalance", help, labels=[*self._labels, "layer"])
        for layer, own in recent.items():
            over_experts.add_metric([*self._labels.values(), str(layer)], _imbalance(own))
        # Layer by layer, since each waits for its busiest rank. A sum over layers would look even.
        over_ranks = np.mean([_imbalance(self._layers[layer].by_rank(own)) for layer, own in recent.items()])
        idle = np.mean(np.concatenate(list(recent.values())) == 0)
        return [
            over_experts,
            self._gauge("expert_rank_imbalance", "The busiest rank's recent tokens over its layer's mean.", over_ranks),
            self._gauge("expert_idle_ratio", "The share of experts that no recent token chose.", idle),
        ]

    def _gauge(self, name: str, help: str, value: np.floating) -> Metric:
        family = GaugeMetricFamily(f"quantserve_{name}", help, labels=list(self._labels))
        family.add_metric(list(self._labels.values()), float(value))
        return family


def _imbalance(loads: np.ndarray) -> float:
    return loads.max() / loads.mean()
