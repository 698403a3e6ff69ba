"""A canary: a revision on trial that gets a share of the traffic, until it is promoted or rolled back.

The status holds its share and its start, and the gateways count its requests, so the operator remembers nothing.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from datetime import timedelta

from quantserve_operator.decision import revisions
from quantserve_operator.decision.actions import Action, Announce, CountFailure
from quantserve_operator.decision.conditions import Finding
from quantserve_operator.decision.groups import Group, Phase
from quantserve_operator.decision.observed import Observed, Tally
from quantserve_operator.status import CanaryStatus, Cause, Revision, Status

CANARY_FAILED = "CanaryFailed"

_FEWEST_ERRORS = 3
_ERROR_MARGIN = 0.02  # above the error rate of the other revisions


@dataclass(frozen=True, kw_only=True)
class Trial:
    is_passed: bool  # the revision may have all of the traffic
    progress: Finding | None = None
    news: list[Action] = field(default_factory=list)


def advance(observed: Observed, status: Status, groups: list[Group], gate_is_open: bool) -> Trial:
    """Sets `status.canary` for as long as one runs."""
    policy, candidate = observed.model.spec.rollout.canary, status.on_trial
    canary, status.canary = status.canary, None
    if candidate is None:
        return Trial(is_passed=gate_is_open)
    if canary and canary.revision != candidate.name:
        canary = None
    own = [group for group in groups if group.revision == candidate.name]
    has_replica = any(group.ready for group in own) and not observed.model.spec.stopped
    if policy is None:
        if canary and gate_is_open and has_replica:
            return _promote(canary, "rollout.canary was removed")
        return Trial(is_passed=gate_is_open)

    is_counted = canary is not None and _count(canary, observed)
    if failure := _failed_replica(own):
        return Trial(is_passed=False, news=[_roll_back(candidate, failure, observed), CountFailure()])
    if canary and canary.errors >= _FEWEST_ERRORS and _is_worse(canary):
        return Trial(is_passed=False, news=[_roll_back(candidate, _errors(canary), observed)])
    if not (gate_is_open and has_replica):  # its time starts again with its next replica
        if canary and candidate.displaced_at:  # and so does its wait for room
            candidate.displaced_at = observed.now
        return Trial(is_passed=False)

    canary = canary or CanaryStatus(revision=candidate.name, percent=policy.percent, started_at=observed.now)
    canary.percent = policy.percent
    canary.ends_at = canary.started_at + timedelta(seconds=policy.seconds) if policy.seconds else None
    if canary.ends_at is None:
        until = "until rollout.canary is removed"
    elif observed.now < canary.ends_at:
        until = f"until {canary.ends_at:%Y-%m-%dT%H:%M:%SZ}"
    elif not is_counted:
        until = "until every gateway has told its errors"
    elif _is_worse(canary):
        until = "until more requests show whether its errors are chance"
    else:
        return _promote(canary, "its time is over")
    status.canary = canary
    message = f"Revision {candidate.name} gets {canary.percent}% of the conversations {until}. {_errors(canary)}"
    return Trial(is_passed=False, progress=Finding("True", "Canary", message))


def trial_replicas(status: Status) -> int:
    """They come on top of the serving revision's, which must be able to take everything back at once."""
    return max(1, math.ceil(status.desired_replicas * status.canary.percent / 100)) if status.canary else 1


def _count(canary: CanaryStatus, observed: Observed) -> bool:
    """False if a gateway is silent, since it may have seen all of the errors."""
    own, others = Tally(), Tally()
    for counts in observed.canary_counts:
        if counts and counts.started_at == canary.started_at:
            for revision, tally in counts.revisions.items():
                if revision == canary.revision:
                    own += tally
                else:
                    others += tally
    canary.requests, canary.errors = own.requests, own.errors
    canary.other_requests, canary.other_errors = others.requests, others.errors
    return bool(observed.canary_counts) and None not in observed.canary_counts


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
