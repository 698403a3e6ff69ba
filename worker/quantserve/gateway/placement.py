"""One request's search for a replica: where to try next, how long to wait, and when to give up."""

from __future__ import annotations

import time

from quantserve.api.backend import HEARTBEAT_SECONDS
from quantserve.api.errors import ApiError
from quantserve.gateway.options import GatewayOptions
from quantserve.gateway.pool import Pool
from quantserve.gateway.replica import Replica
from quantserve.gateway.routing import Affinity, choose

MAX_RESUMES = 2  # so that a request which kills its replica cannot kill them all
RETRY_AFTER_SECONDS = 5
_REFUSALS = (400, 409, 413)


class Placement:
    def __init__(self, pool: Pool, options: GatewayOptions, affinity: Affinity, features: frozenset[str]) -> None:
        """`features` are those that the request needs of a replica."""
        self._features = features
        self._pool = pool
        self._options = options
        self._affinity = affinity
        self._deadline = time.monotonic() + options.hold_seconds
        self._fingerprint: str | None = None  # set once the answer has begun
        self._full: dict[Replica, ApiError] = {}
        self._refusals: dict[Replica, ApiError] = {}  # of an answer that another replica began
        self._max_model_len = 0  # of the replica that began it
        self._admitted = False
        self._losses = 0

    def begin_answer(self, replica: Replica, fingerprint: str) -> None:
        """From now on only the same model can go on, and the request is never turned away for lack of room."""
        self._fingerprint = fingerprint
        self._max_model_len = replica.info.max_model_len
        self._admitted = True

    async def next(self) -> Replica | None:
        """The replica to try; or None after a wait, which is short enough for the caller to send heartbeats."""
        able = [replica for replica in self._pool.answering() if self._fits(replica)]
        # A shorter context may end the answer early, so one that is long enough is worth waiting for if it is full.
        long_enough = [replica for replica in able if replica.info.max_model_len >= self._max_model_len]
        if long_enough and time.monotonic() < self._deadline:
            able = long_enough
        candidates = {replica.endpoint.id: replica for replica in able if replica not in self._full}
        if candidates:
            return candidates[choose({id: len(replica.calls) for id, replica in candidates.items()}, self._affinity)]
        self._check_worth_waiting()
        self._admitted = True
        self._full.clear()
        await self._pool.wait(min(HEARTBEAT_SECONDS, self._deadline - time.monotonic()))
        return None

    def failed(self, replica: Replica, error: ApiError, *, accepted: bool) -> None:
        """Raise, unless the request should be tried again. `accepted`: the replica had sent its `start`."""
        if error.status == 429:
            self._full[replica] = error
        elif error.status in _REFUSALS and self._fingerprint is not None and not accepted:
            self._refusals[replica] = error  # the request was good once, so it is this replica's limits that differ
        elif error.status != 503:
            raise error
        elif accepted or error.code is None:  # a refusal has a code; anything else, this request may have caused
            self._losses += 1
            if self._losses > MAX_RESUMES:
                message = (
                    f"{self._losses} replicas failed during this request, so it is not tried again. The last: {error}"
                )
                raise ApiError(500, message, code="too_many_resumes") from error
            self._deadline = time.monotonic() + self._options.hold_seconds

    def _fits(self, replica: Replica) -> bool:
        is_same_model = self._fingerprint in (None, replica.info.fingerprint)
        return is_same_model and replica not in self._refusals and not self._lacking(replica)

    def _may_fit(self, replica: Replica) -> bool:
        """A new request also waits for a replica that has not said yet what it can do."""
        return self._fits(replica) or (self._fingerprint is None and not replica.info.fingerprint)

    def _lacking(self, replica: Replica) -> frozenset[str]:
        return self._features.difference(replica.info.features) if self._features else self._features

    def _check_worth_waiting(self) -> None:
        pool, listing = self._pool, self._pool.listing
        if self._full and self._fingerprint is None:
            raise next(iter(self._full.values()))
        if pool.answering() and not any(map(self._may_fit, pool.replicas.values())):
            if self._fingerprint is None:
                raise self._unsupported(min(self._lacking(pool.answering()[0])))
            if self._refusals:
                raise next(iter(self._refusals.values()))
            raise self._unavailable("model_changed", "has changed, and no replica can finish this answer. Ask again")
        if listing.hopeless:
            raise self._unavailable("model_stopped", f"has no replica: {listing.state}")
        if time.monotonic() >= self._deadline:
            why = listing.state or "its replicas do not answer"
            raise self._unavailable("model_not_ready", f"had no replica for {self._options.hold_seconds:g} s: {why}")
        if not self._admitted and pool.held >= self._options.max_held_requests:
            raise self._unavailable("too_many_held", f"has no replica, and {pool.held} requests wait for it already")

    def _unsupported(self, feature: str) -> ApiError:
        message = (
            f"The replicas of {self._pool.listing.id} run an older release, which lacks {feature}. "
            "Leave it out, or roll the model out again with this release's image."
        )
        return ApiError(400, message, code="unsupported_parameter", param=feature)

    def _unavailable(self, code: str, predicate: str) -> ApiError:
        message = f"The model {self._pool.listing.id} {predicate.rstrip('.')}."
        return ApiError(503, message, code=code, retry_after=RETRY_AFTER_SECONDS)
