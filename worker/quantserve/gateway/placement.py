"""One request's search for a replica: where to try next, how long to wait, and when to give up."""

from __future__ import annotations

import time
from collections.abc import Callable
from types import TracebackType
from typing import Self

from quantserve.api.backend import HEARTBEAT_SECONDS, Caller
from quantserve.api.errors import ApiError, model_not_found
from quantserve.gateway.canary import is_chosen
from quantserve.gateway.directory import Directory, adapter_named
from quantserve.gateway.metrics import result_of
from quantserve.gateway.options import GatewayOptions
from quantserve.gateway.replica import Replica
from quantserve.gateway.routing import choose
from quantserve.gateway.tally import Tally
from quantserve.gateway.traits import Traits

MAX_RESUMES = 2  # so that a request which kills its replica cannot kill them all
RETRY_AFTER_SECONDS = 5
_REFUSALS = (400, 404, 409, 413)
_NO_ADAPTER = ("model_not_found", "adapter_unavailable")


class Placement:
    """As a context, it counts the request as its model's demand while it lasts, and by its result when it ends."""

    def __init__(self, directory: Directory, options: GatewayOptions, name: str, caller: Caller) -> None:
        self.name = name  # as the client gave it
        self.pool = directory.find(self.name, caller)
        self.adapter = adapter_named(self.name, self.pool)  # empty for the base
        self.traits = Traits()  # until the request has been read
        self.tally = Tally()
        self.allows_other_weights = False  # a canary began the answer
        self._directory = directory
        self._caller = caller
        self._options = options
        self._deadline = time.monotonic() + options.hold_seconds
        self._admitted = False
        self._has_begun = False
        self._is_accepted = False  # by the replica that was tried last
        self._failed_canary: str | None = None  # its revision
        self._losses = 0
        self._full: dict[Replica, ApiError] = {}
        self._refusals: dict[Replica, ApiError] = {}  # of a request that another replica may yet take

        # Of the replica that has the answer, once it has begun.
        self._fingerprint: str | None = None
        self._max_model_len = 0

    def __enter__(self) -> Self:
        self.pool.enter()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.tally.close()
        is_refused = isinstance(error, ApiError) and error.status < 500
        if self._wants_canary() and not is_refused:
            self.pool.revisions.count_share(is_answered=self.tally.canary_answered)
        if error is None:
            self.pool.leave("ok")
        elif isinstance(error, Exception):
            self.pool.leave(result_of(error.status if isinstance(error, ApiError) else 500))
        else:
            self.pool.leave("cancelled")

    async def next(self) -> Replica | None:
        """The replica to try; or None after a wait, which is short enough for the caller to send heartbeats."""
        if self._fingerprint is None:
            self._follow_name()
        if candidates := {replica.endpoint.id: replica for replica in self._candidates()}:
            replica = candidates[choose({id: len(each.calls) for id, each in candidates.items()}, self.traits.affinity)]
            self._is_accepted = False
            self.tally.begin(self.pool.revisions, replica.endpoint.revision, on_canary=self._is_canary(replica))
            return replica
        self._check_worth_waiting()
        self._admitted = True
        self._full.clear()
        await self.pool.wait(min(HEARTBEAT_SECONDS, self._deadline - time.monotonic()), self._caller.tenant)
        return None

    def accepted(self, replica: Replica, fingerprint: str) -> None:
        """From now on only the same model can go on, and the request is never turned away for lack of room."""
        self.tally.accepted()
        self._is_accepted = True
        self._has_begun = True
        self._admitted = True
        if self._fingerprint is None:
            self._max_model_len = replica.info.max_model_len
        self._fingerprint = fingerprint
        if self.tally.on_canary:
            self.allows_other_weights = True

    def begin_again(self) -> None:
        """The client has seen nothing of the answer, so any revision can make a new one."""
        self._fingerprint = None
        self._max_model_len = 0
        self.allows_other_weights = False

    def failed(self, replica: Replica, error: ApiError) -> None:
        """Raise, unless the request should be tried again."""
        is_passed_over = self._is_passed_over(error)
        self.tally.failed(error, is_passed_over=is_passed_over)
        if error.status == 429:
            self._full[replica] = error
            return
        if self.tally.on_canary and not is_passed_over:
            self._failed_canary = replica.endpoint.revision
        if error.status == 503:
            if self._is_accepted or error.code is None:  # a refusal has a code; this request may have caused the rest
                self._note_loss(error)
        elif is_passed_over or self.tally.on_canary:
            self._refusals[replica] = error
        else:
            raise error

    def _is_passed_over(self, error: ApiError) -> bool:
        """Whether the error says something of this replica, and nothing of the request or the revision."""
        if self._is_accepted or error.status not in _REFUSALS:
            return False
        if self._fingerprint is not None:
            return True  # the request was good once, so it is this replica's limits that differ
        return bool(self.adapter) and error.code in _NO_ADAPTER  # it has dropped it since its last heartbeat

    def _note_loss(self, error: ApiError) -> None:
        self._losses += 1
        if self._losses > MAX_RESUMES:
            message = f"{self._losses} replicas failed during this request, so it is not tried again. The last: {error}"
            raise ApiError(500, message, code="too_many_resumes") from error
        self._deadline = time.monotonic() + self._options.hold_seconds

    def _follow_name(self) -> None:
        """A request that has not begun goes with its name, if that has passed to another model."""
        pool = self._directory.look_up(self.name, self._caller)
        if pool is None:
            if self.adapter:
                raise model_not_found(self.name)
            return
        self.adapter = adapter_named(self.name, pool)
        if pool is not self.pool:
            self.pool.leave(None)
            self.pool = pool
            self.pool.enter()
            self._full.clear()
            self._refusals.clear()

    def _candidates(self) -> list[Replica]:
        able = [replica for replica in self.pool.answering() if self._fits(replica)]
        able = _preferring(able, lambda replica: replica.endpoint.revision != self._failed_canary)
        if time.monotonic() < self._deadline:
            # These are worth waiting for if they are full: a shorter context may end the answer early.
            able = _preferring(able, self._has_same_weights)
            able = _preferring(able, lambda replica: replica.info.max_model_len >= self._max_model_len)
        able = [replica for replica in able if replica not in self._full]
        if self.pool.listing.canary is None:
            return able
        wants_canary = self._wants_canary()
        return _preferring(able, lambda replica: self._is_canary(replica) == wants_canary)

    def _wants_canary(self) -> bool:
        canary = self.pool.listing.canary
        return (
            canary is not None and self.traits.conversation is not None and is_chosen(self.traits.conversation, canary)
        )

    def _is_canary(self, replica: Replica) -> bool:
        canary = self.pool.listing.canary
        return canary is not None and replica.endpoint.revision == canary.revision

    def _has_same_weights(self, replica: Replica) -> bool:
        model = replica.model(self.adapter)
        return model is not None and self._fingerprint in (None, model.fingerprint)

    def _fits(self, replica: Replica) -> bool:
        if replica.model(self.adapter) is None or replica in self._refusals or self._lacking(replica):
            return False
        return self.allows_other_weights or self._has_same_weights(replica)

    def _may_fit(self, replica: Replica) -> bool:
        """Now, or once it has said what it can do, or has loaded the adapter."""
        if not replica.info.fingerprint and self._fingerprint is None:
            return True
        adapter = self.pool.listing.adapters.get(self.adapter)
        if adapter and not adapter.refusal and replica.model(self.adapter) is None:
            return not self._lacking(replica)
        return self._fits(replica)

    def _lacking(self, replica: Replica) -> frozenset[str]:
        return self.traits.features.difference(replica.info.features) if self.traits.features else self.traits.features

    def _check_worth_waiting(self) -> None:
        pool, listing = self.pool, self.pool.listing
        if self._full and not self._has_begun:
            raise next(iter(self._full.values()))
        adapter = listing.adapters.get(self.adapter)
        if not any(map(self._may_fit, pool.replicas.values())):
            if adapter and adapter.refusal and self._fingerprint is None:
                message = f"The adapter {self.adapter} is not served. {adapter.refusal}"
                raise ApiError(400, message, code="adapter_unavailable", param="model")
            if pool.answering() and not self._awaits_other_side():
                raise self._why_none_fits()
        if listing.hopeless:
            raise self._unavailable("model_stopped", f"has no replica: {listing.state}")
        if pool.replicas and all(replica.refuses_key for replica in pool.replicas.values()):
            why = "they were made with a worker key that the release's Secret no longer holds"
            raise self._unavailable("worker_key_refused", f"has only replicas that refuse the gateway: {why}")
        if time.monotonic() >= self._deadline:
            is_loading = adapter and pool.answering()
            why = f"none has loaded the adapter {self.adapter}" if is_loading else listing.state
            predicate = f"had no replica for {self._options.hold_seconds:g} s: {why or 'its replicas do not answer'}"
            raise self._unavailable("model_not_ready", predicate)
        if not self._admitted and self._has_no_room_to_wait():
            held = pool.held.total()
            raise self._unavailable("too_many_held", f"has no replica, and {held} requests wait for it already")

    def _awaits_other_side(self) -> bool:
        """During a canary, a revision that has no replica will get one again, unless the canary has taken its room."""
        canary = self.pool.listing.canary
        if canary is None or canary.percent == 100:
            return False
        return len(set(map(self._is_canary, self.pool.answering()))) < 2

    def _why_none_fits(self) -> ApiError:
        for error in self._refusals.values():
            if error.status != 409 or self._fingerprint is None:
                return error
        if self._fingerprint is not None:
            return self._unavailable("model_changed", "has changed, and no replica can finish this answer. Ask again")
        feature = min(feature for replica in self.pool.answering() for feature in self._lacking(replica))
        message = (
            f"The replicas of {self.pool.listing.id} run an older release, which lacks {feature}. "
            "Leave it out, or roll the model out again with this release's image."
        )
        return ApiError(400, message, code="unsupported_parameter", param=feature)

    def _has_no_room_to_wait(self) -> bool:
        """Past the limit, a tenant with less than an equal share still gets in, so that none can keep others out."""
        held, tenant, most = self.pool.held, self._caller.tenant, self._options.max_held_requests
        return held.total() >= most and held[tenant] >= most / len({tenant, *held})

    def _unavailable(self, code: str, predicate: str) -> ApiError:
        message = f"The model {self.pool.listing.id} {predicate.rstrip('.')}."
        return ApiError(503, message, code=code, retry_after=RETRY_AFTER_SECONDS)


def _preferring(replicas: list[Replica], is_better: Callable[[Replica], bool]) -> list[Replica]:
    return list(filter(is_better, replicas)) or replicas
