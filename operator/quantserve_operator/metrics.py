"""The operator's Prometheus metrics."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from quantserve_operator.model import Key
from quantserve_operator.status import Status


class Metrics(Collector):
    def __init__(self) -> None:
        self.statuses: dict[Key, Status] = {}
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self.reconciles = Counter("quantserve_operator_reconciles", "Reconciles.", ["result"], registry=registry)
        self.reconciles.labels("error")  # increase() misses a series that is born at 1
        self.writes = Counter("quantserve_operator_writes", "Writes of a status.", registry=registry)
        self.watch_age = Gauge(
            "quantserve_operator_watch_age_seconds", "Since Kubernetes was last heard from.", registry=registry
        )
        self.leading = Gauge("quantserve_operator_leading", "1 if this operator holds the Lease.", registry=registry)
        self.silent_gateways = Gauge(
            "quantserve_operator_silent_gateways", "Gateways that do not tell their demand.", registry=registry
        )
        self.restarts = Counter("quantserve_group_restarts", "Replicas that failed.", ["model"], registry=registry)
        self.start_seconds = Histogram(
            "quantserve_group_start_seconds",
            "From a replica's placement until it is ready.",
            ["model"],
            buckets=(5, 10, 20, 40, 80, 160, 320, 640, 1280, 2560),
            registry=registry,
        )

    def show(self, key: Key, status: Status) -> None:
        self.statuses[key] = status
        self.restarts.labels(str(key))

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
