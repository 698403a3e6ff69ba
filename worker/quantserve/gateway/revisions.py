"""How each revision of one model fares: for the operator, which judges a canary by it, and for the dashboard."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

from quantserve.gateway.discovery import Listing
from quantserve.gateway.metrics import Metrics

_KEPT_WITHOUT_REPLICAS = 3  # so that the errors of a revision whose last replica died are still scraped


@dataclass(frozen=True, kw_only=True)
class _Series:
    requests: Any
    errors: Any
    first_token: Any
    duration: Any


class Revisions:
    """It counts attempts, so a request that is retried counts for each revision that it reached."""

    def __init__(self, model: str, metrics: Metrics) -> None:
        self._model = model
        self._metrics = metrics
        self._series: dict[str, _Series] = {}  # the one that had a replica most recently is last
        self._rollout: tuple[str, str] | None = None  # the canary's revision and start
        self._requests: Counter[str] = Counter()  # since then
        self._errors: Counter[str] = Counter()
        self._share = {"answered": 0, "missed": 0}  # of the requests that were meant for the canary

    def update(self, listing: Listing) -> None:
        rollout = (listing.canary.revision, listing.canary.started_at) if listing.canary else None
        if rollout != self._rollout:
            self._rollout = rollout
            self._requests.clear()
            self._errors.clear()
            self._share = dict.fromkeys(self._share, 0)
        current = {endpoint.revision for endpoint in listing.endpoints}
        for revision in current:
            self._series.pop(revision, None)
            self._series[revision] = self._series_of(revision)
        for revision in list(self._series)[: -len(current) - _KEPT_WITHOUT_REPLICAS]:
            del self._series[revision]
            self._metrics.forget_revision(self._model, revision)

    def count(self, revision: str, *, is_error: bool) -> None:
        self._requests[revision] += 1
        if is_error:
            self._errors[revision] += 1
        if series := self._series.get(revision):
            series.requests.inc()
            if is_error:
                series.errors.inc()

    def count_share(self, *, is_answered: bool) -> None:
        """A canary that is out of reach, always full or hung makes no errors. It only answers nothing."""
        self._share["answered" if is_answered else "missed"] += 1

    def time_first_token(self, revision: str, seconds: float) -> None:
        if series := self._series.get(revision):
            series.first_token.observe(seconds)

    def time_answer(self, revision: str, seconds: float) -> None:
        if series := self._series.get(revision):
            series.duration.observe(seconds)

    def report(self) -> dict[str, Any]:
        """What a model's entry in /internal/demand gains during a canary."""
        if self._rollout is None:
            return {}
        counts = {name: {"requests": count, "errors": self._errors[name]} for name, count in self._requests.items()}
        return {"canary": {"started_at": self._rollout[1], "revisions": counts, **self._share}}

    def _series_of(self, revision: str) -> _Series:
        """They begin at zero, so that `rate` sees the first error."""
        metrics, labels = self._metrics, (self._model, revision)
        return _Series(
            requests=metrics.revision_requests.labels(*labels),
            errors=metrics.revision_errors.labels(*labels),
            first_token=metrics.revision_first_token.labels(*labels),
            duration=metrics.revision_duration.labels(*labels),
        )
