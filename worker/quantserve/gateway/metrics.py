"""The gateway's metrics. Their only labels from outside are the names of models and keys that exist."""

from __future__ import annotations

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from quantserve.api.front import CLIENT_LEFT

RESULTS = ("ok", "cancelled", "invalid", "overloaded", "unavailable", "failed")
KEY_RESULTS = (*RESULTS, "limited")
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def make(kind: type, name: str, help: str, labels: tuple[str, ...] = ("model",), **more: object) -> Any:
            return kind(f"quantserve_gateway_{name}", help, labels, registry=registry, **more)

        self.requests = make(Counter, "requests", "Requests that ended.", ("model", "result"))
        self.resumes = make(Counter, "resumes", "Answers that another replica took up.")
        self.key_refusals = make(Counter, "worker_key_refusals", "Heartbeats whose key a replica refused.")
        self.active = make(Gauge, "requests_active", "Requests in flight, the held ones included.")
        self.held = make(Gauge, "requests_held", "Requests that wait for a replica.")
        self.replicas = make(Gauge, "replicas", "Replicas that take requests.")
        self.first_token = make(
            Histogram,
            "time_to_first_token_seconds",
            "From arrival to first output, holding included.",
            buckets=_SECONDS,
        )
        by_revision = ("model", "revision")
        self.revision_requests = make(Counter, "revision_requests", "Attempts that ended.", by_revision)
        self.revision_errors = make(Counter, "revision_errors", "Those that failed, retried or not.", by_revision)
        self.revision_first_token = make(
            Histogram,
            "revision_time_to_first_token_seconds",
            "From an attempt's start to its first output.",
            by_revision,
            buckets=_SECONDS,
        )
        self.revision_duration = make(
            Histogram, "revision_request_duration_seconds", "Of attempts that succeeded.", by_revision, buckets=_SECONDS
        )
        self._by_revision = (
            self.revision_requests,
            self.revision_errors,
            self.revision_first_token,
            self.revision_duration,
        )
        self.discovery_age = make(Gauge, "discovery_age_seconds", "Time since Kubernetes was last heard from.", ())
        self.key_requests = make(Counter, "key_requests", "A key's requests that ended.", ("key", "result"))
        self.key_active = make(Gauge, "key_requests_active", "A key's requests in flight.", ("key",))
        self.key_tokens = make(Counter, "key_tokens", "A key's prompt and completion tokens.", ("key", "type"))
        # These series are too many to begin at zero, so `rate` misses each one's first tokens.
        self.key_model_tokens = make(Counter, "key_model_tokens", "The same by model.", ("key", "model", "type"))

    def forget(self, model: str) -> None:
        for metric in (self.resumes, self.key_refusals, self.active, self.held, self.replicas, self.first_token):
            metric.remove(model)
        for metric in (self.requests, self.key_model_tokens, *self._by_revision):
            metric.remove_by_labels({"model": model})

    def forget_revision(self, model: str, revision: str) -> None:
        for metric in self._by_revision:
            metric.remove(model, revision)

    def forget_key(self, name: str) -> None:
        for metric in (self.key_requests, self.key_active, self.key_tokens, self.key_model_tokens):
            metric.remove_by_labels({"key": name})


def result_of(status: int) -> str:
    if status < 400:
        return "ok"
    return {429: "overloaded", CLIENT_LEFT: "cancelled", 503: "unavailable"}.get(
        status, "invalid" if status < 500 else "failed"
    )
