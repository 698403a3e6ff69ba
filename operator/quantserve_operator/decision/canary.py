"""A canary: a revision on trial that gets a share of the traffic, until it is promoted or rolled back.

The status holds its share and its start, and the gateways count its requests, so the operator remembers nothing.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from datetime import timedelta

from quantserve_operator.decision import revisions
from quantserve_operator.decision.actions import Action, Announce, CountFailure
from quantserve_operator.decision.adapters import Adapters
from quantserve_operator.decision.conditions import Finding
from quantserve_operator.decision.groups import Group, Phase
from quantserve_operator.decision.observed import CanaryCounts, Observed, Tally
from quantserve_operator.spec import Canary
from quantserve_operator.status import CanaryStatus, Cause, Revision, Status

CANARY_FAILED = "CanaryFailed"

_FEWEST_ERRORS = 3
_ERROR_MARGIN = 0.02  # above the error rate of the other revisions


@dataclass(frozen=True, kw_only=True)
class Trial:
    is_passed: bool  # the revision may have all of the traffic
    progress: Finding | None = None
    news: list[Action] = field(default_factory=list)


def advance(observed: Observed, status: Status, groups: list[Group], adapters: Adapters, gate_is_open: bool) -> Trial:
    """Sets `status.canary` for as long as one runs."""
    policy, candidate = observed.model.spec.rollout.canary, status.on_trial
    canary, status.canary = status.canary, None
    if candidate is None:
        return Trial(is_passed=gate_is_open)
    if canary and canary.revision != candidate.name:
        canary = None
    own = [group for group in groups if group.revision == candidate.name]
    is_ready = any(group.ready for group in own)
    # A missed probe must not wipe the errors and the time, or a canary that keeps stalling would run for ever.
    has_stalled = canary is not None and any(group.live and group.served for group in own)
    has_replica = (is_ready or has_stalled) and not observed.model.spec.stopped
    if policy is None:
        if canary and gate_is_open and has_replica and is_ready:
            return _promote(canary, "rollout.canary was removed")
        return Trial(is_passed=gate_is_open)

    if canary:
        _count(canary, observed)
    if failure := _failed_replica(own):
        return Trial(is_passed=False, news=[_roll_back(candidate, failure, observed), CountFailure()])
    if loss := adapters.lost_by(candidate.name):  # the gateway sends it no request for one, so no error would tell
        return Trial(is_passed=False, news=[_roll_back(candidate, loss, observed)])
    if canary and canary.errors >= _FEWEST_ERRORS and _is_worse(canary):
        return Trial(is_passed=False, news=[_roll_back(candidate, _errors(canary), observed)])
    if not (gate_is_open and has_replica):  # its time starts again with its next replica
        if canary and candidate.displaced_at:  # and so does its wait for room
            candidate.displaced_at = observed.now
        return Trial(is_passed=False)

    canary = canary or CanaryStatus(revision=candidate.name, percent=policy.percent, started_at=observed.now)
    canary.percent = 100 if _is_alone(status, groups) else policy.percent
    canary.ends_at = canary.started_at + timedelta(seconds=policy.seconds) if policy.seconds else None
    if canary.ends_at is None:
        until = "until rollout.canary is removed"
    elif observed.now < canary.ends_at:
        until = f"until {canary.ends_at:%Y-%m-%dT%H:%M:%SZ}"
    elif not is_ready:
        until = "until its replica is ready again"
    elif doubt := _doubt(canary, observed):
        until = doubt
    else:
        return _promote(canary, "its time is over")
    status.canary = canary
    message = f"Revision {candidate.name} gets {canary.percent}% of the conversations {until}. {_errors(canary)}"
    return Trial(is_passed=False, progress=Finding("True", "Canary", message))


def trial_replicas(status: Status, policy: Canary | None, groups: list[Group]) -> int:
    """They come on top of the serving revision's, which must be able to take everything back at once."""
    if policy is None or status.canary is None or revisions.is_crowded_out(status, groups):
        return 1
    return max(1, math.ceil(status.desired_replicas * policy.percent / 100))


def _is_alone(status: Status, groups: list[Group]) -> bool:
    """No replica of the serving revision is coming, so the gateway must not hold a request for one."""
    others = [group for group in groups if group.revision != status.current_revision and group.phase != Phase.DRAINING]
    return revisions.is_crowded_out(status, groups) and all(revisions.lacks_room(group.trouble) for group in others)


def _doubt(canary: CanaryStatus, observed: Observed) -> str | None:
    """Why it goes on past its time."""
    if not observed.canary_counts or None in observed.canary_counts:  # that gateway may have seen all of the errors
        return "until every gateway has told its errors"
    if _is_worse(canary):
        return "until more requests show whether its errors are chance"
    counts = _counts_of(canary, observed)
    missed = sum(each.missed for each in counts)
    if missed >= _FEWEST_ERRORS and not any(each.answered for each in counts):
        return f"until it answers one: it has missed all {missed} requests of its share. See the gateway's log"
    return None


def _counts_of(canary: CanaryStatus, observed: Observed) -> list[CanaryCounts]:
    return [counts for counts in observed.canary_counts if counts and counts.started_at == canary.started_at]


def _count(canary: CanaryStatus, observed: Observed) -> None:
    own, others = Tally(), Tally()
    for counts in _counts_of(canary, observed):
        for revision, tally in counts.revisions.items():
            if revision == canary.revision:
                own += tally
            else:
                others += tally
    canary.requests, canary.errors = own.requests, own.errors
    canary.other_requests, canary.other_errors = others.requests, others.errors


def _is_worse(canary: CanaryStatus) -> bool:
    usual = canary.other_errors / max(1, canary.other_requests)
    return canary.errors / max(1, canary.requests) > usual + _ERROR_MARGIN


def _failed_replica(groups: list[Group]) -> str | None:
    for group in groups:
        if group.phase == Phase.FAILED and group.served and group.trouble and revisions.is_to_blame(group.trouble):
            return f"A replica failed ({group.trouble.reason}). {group.trouble.message}"
    return None


def _errors(canary: CanaryStatus) -> str:
    return (
        f"It has failed {canary.errors} of {canary.requests} requests, "
        f"and the serving revision {canary.other_errors} of {canary.other_requests}."
    )


def _roll_back(revision: Revision, why: str, observed: Observed) -> Announce:
    cause = Cause(reason=CANARY_FAILED, message=f"The canary was rolled back. {why}")
    revisions.give_up(revision, cause, observed.now)
    return Announce(cause=cause, warning=True)


def _promote(canary: CanaryStatus, why: str) -> Trial:
    message = f"Revision {canary.revision} is promoted, as {why}. {_errors(canary)}"
    return Trial(is_passed=True, news=[Announce(cause=Cause(reason="CanaryPromoted", message=message), warning=False)])
