"""The operator's Prometheus metrics."""

from __future__ import annotations

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from quantserve_operator.model import Key
from quantserve_operator.status import Status


class Metrics(Collector):
    def __init__(self) -> None:
        self.statuses: dict[Key, Status] = {}
        self.watch_confirmed = time.monotonic()
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self.reconciles = Counter("quantserve_operator_reconciles", "Reconciles.", ["result"], registry=registry)
        self.reconciles.labels("error")  # increase() misses a series that is born at 1
        self.writes = Counter("quantserve_operator_writes", "Writes of a status.", registry=registry)
        self.restarts = Counter("quantserve_group_restarts", "Replicas that failed.", ["model"], registry=registry)
        self.start_seconds = Histogram(
            "quantserve_group_start_seconds",
            "From a replica's placement until it is ready.",
            ["model"],
            buckets=(5, 10, 20, 40, 80, 160, 320, 640, 1280, 2560),
            registry=registry,
        )

    @property
    def watch_age(self) -> float:
        return time.monotonic() - self.watch_confirmed

    def forget(self, key: Key) -> None:
        self.statuses.pop(key, None)
        self.restarts.remove(str(key))
        self.start_seconds.remove(str(key))

    def collect(self) -> Iterator[GaugeMetricFamily]:
        conditions = GaugeMetricFamily(
            "quantserve_model_condition", "1 if the condition is True.", labels=["model", "condition", "reason"]
        )
        replicas = GaugeMetricFamily("quantserve_model_replicas", "Replicas.", labels=["model", "state"])
        bits = GaugeMetricFamily("quantserve_model_bits_per_byte", "Of the last good revision.", labels=["model"])
        for key, status in self.statuses.items():
            for condition in status.conditions:
                conditions.add_metric([str(key), condition.type, condition.reason], condition.status == "True")
            replicas.add_metric([str(key), "desired"], status.desired_replicas)
            replicas.add_metric([str(key), "ready"], status.ready_replicas)
            if status.last_good and status.last_good.bits_per_byte:
                bits.add_metric([str(key)], float(status.last_good.bits_per_byte))
        yield from (conditions, replicas, bits)
        yield GaugeMetricFamily(
            "quantserve_operator_watch_age_seconds", "Since the watch last agreed with a listing.", self.watch_age
        )
