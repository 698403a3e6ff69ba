"""One request's search for a replica: where to try next, how long to wait, and when to give up."""

from __future__ import annotations

import time
from types import TracebackType
from typing import Self

from quantserve.api.backend import HEARTBEAT_SECONDS, Caller
from quantserve.api.errors import ApiError
from quantserve.gateway.directory import Directory
from quantserve.gateway.metrics import result_of
from quantserve.gateway.options import GatewayOptions
from quantserve.gateway.replica import Replica
from quantserve.gateway.routing import Affinity, choose

MAX_RESUMES = 2  # so that a request which kills its replica cannot kill them all
RETRY_AFTER_SECONDS = 5
_REFUSALS = (400, 409, 413)


class Placement:
    """As a context, it counts the request as its model's demand while it lasts, and by its result when it ends."""

    def __init__(
        self, directory: Directory, options: GatewayOptions, name: str, caller: Caller, features: frozenset[str]
    ) -> None:
        """`name` is the model's, as the client gave it. `features` are those that the request needs of a replica."""
        self.pool = directory.find(name, caller)
        self.affinity = Affinity()
        self._directory = directory
        self._name = name
        self._caller = caller
        self._features = features
        self._options = options
        self._deadline = time.monotonic() + options.hold_seconds
        self._fingerprint: str | None = None  # set once the answer has begun
        self._full: dict[Replica, ApiError] = {}
        self._refusals: dict[Replica, ApiError] = {}  # of an answer that another replica began
        self._max_model_len = 0  # of the replica that began it
        self._admitted = False
        self._losses = 0

    def __enter__(self) -> Self:
        self.pool.enter()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.pool.leave("ok")
        elif isinstance(error, Exception):
            self.pool.leave(result_of(error.status if isinstance(error, ApiError) else 500))
        else:
            self.pool.leave("cancelled")

    def begin_answer(self, replica: Replica, fingerprint: str) -> None:
        """From now on only the same model can go on, and the request is never turned away for lack of room."""
        self._fingerprint = fingerprint
        self._max_model_len = replica.info.max_model_len
        self._admitted = True

    async def next(self) -> Replica | None:
        """The replica to try; or None after a wait, which is short enough for the caller to send heartbeats."""
        if self._fingerprint is None:
            self._follow_name()
        able = [replica for replica in self.pool.answering() if self._fits(replica)]
        # A shorter context may end the answer early, so one that is long enough is worth waiting for if it is full.
        long_enough = [replica for replica in able if replica.info.max_model_len >= self._max_model_len]
        if long_enough and time.monotonic() < self._deadline:
            able = long_enough
        candidates = {replica.endpoint.id: replica for replica in able if replica not in self._full}
        if candidates:
            return candidates[choose({id: len(replica.calls) for id, replica in candidates.items()}, self.affinity)]
        self._check_worth_waiting()
        self._admitted = True
        self._full.clear()
        await self.pool.wait(min(HEARTBEAT_SECONDS, self._deadline - time.monotonic()), self._caller.tenant)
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

    def _follow_name(self) -> None:
        """A request that has not begun goes with its name, if that has passed to another model."""
        pool = self._directory.look_up(self._name, self._caller)
        if pool is not None and pool is not self.pool:
            self.pool.leave(None)
            self.pool = pool
            self.pool.enter()
            self._full.clear()

    def _fits(self, replica: Replica) -> bool:
        is_same_model = self._fingerprint in (None, replica.info.fingerprint)
        return is_same_model and replica not in self._refusals and not self._lacking(replica)

    def _may_fit(self, replica: Replica) -> bool:
        """A new request also waits for a replica that has not said yet what it can do."""
        return self._fits(replica) or (self._fingerprint is None and not replica.info.fingerprint)

    def _lacking(self, replica: Replica) -> frozenset[str]:
        return self._features.difference(replica.info.features) if self._features else self._features

    def _check_worth_waiting(self) -> None:
        pool, listing = self.pool, self.pool.listing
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
        if pool.replicas and all(replica.refuses_key for replica in pool.replicas.values()):
            why = "they were made with a worker key that the release's Secret no longer holds"
            raise self._unavailable("worker_key_refused", f"has only replicas that refuse the gateway: {why}")
        if time.monotonic() >= self._deadline:
            why = listing.state or "its replicas do not answer"
            raise self._unavailable("model_not_ready", f"had no replica for {self._options.hold_seconds:g} s: {why}")
        if not self._admitted and self._has_no_room_to_wait():
            held = pool.held.total()
            raise self._unavailable("too_many_held", f"has no replica, and {held} requests wait for it already")

    def _has_no_room_to_wait(self) -> bool:
        """Past the limit, a tenant with less than an equal share still gets in, so that none can keep others out."""
        held, tenant, most = self.pool.held, self._caller.tenant, self._options.max_held_requests
        return held.total() >= most and held[tenant] >= most / len({tenant, *held})

    def _unsupported(self, feature: str) -> ApiError:
        message = (
            f"The replicas of {self.pool.listing.id} run an older release, which lacks {feature}. "
            "Leave it out, or roll the model out again with this release's image."
        )
        return ApiError(400, message, code="unsupported_parameter", param=feature)

    def _unavailable(self, code: str, predicate: str) -> ApiError:
        message = f"The model {self.pool.listing.id} {predicate.rstrip('.')}."
        return ApiError(503, message, code=code, retry_after=RETRY_AFTER_SECONDS)
