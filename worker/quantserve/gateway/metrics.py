"""The gateway's metrics. Their only label from outside is the id of a model that exists."""

from __future__ import annotations

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

RESULTS = ("ok", "cancelled", "invalid", "overloaded", "unavailable", "failed")
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def make(kind: type, name: str, help: str, labels: tuple[str, ...] = ("model",), **more: object) -> Any:
            return kind(f"quantserve_gateway_{name}", help, labels, registry=registry, **more)

        self.requests = make(Counter, "requests", "Requests that ended.", ("model", "result"))
        self.resumes = make(Counter, "resumes", "Answers that another replica took up.")
        self.active = make(Gauge, "requests_active", "Requests in flight, the held ones included.")
        self.held = make(Gauge, "requests_held", "Requests that wait for a replica.")
        self.replicas = make(Gauge, "replicas", "Replicas that take requests.")
        self.first_token = make(
            Histogram,
            "time_to_first_token_seconds",
            "From arrival to first output, holding included.",
            buckets=_SECONDS,
        )
        self.discovery_age = make(Gauge, "discovery_age_seconds", "Time since Kubernetes was last heard from.", ())

    def forget(self, model: str) -> None:
        for metric in (self.resumes, self.active, self.held, self.replicas, self.first_token):
            metric.remove(model)
        for result in RESULTS:
            self.requests.remove(model, result)


def result_of(status: int) -> str:
    return {429: "overloaded", 503: "unavailable"}.get(status, "invalid" if status < 500 else "failed")
