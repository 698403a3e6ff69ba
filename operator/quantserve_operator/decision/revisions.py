"""A revision's life: Unproven, then Good or Failed, by what becomes of its groups."""

from __future__ import annotations

import zlib
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from quantserve_operator.decision import pod_state
from quantserve_operator.decision.groups import Group, Phase
from quantserve_operator.decision.observed import Report
from quantserve_operator.decision.wording import in_fields
from quantserve_operator.spec import Rollout
from quantserve_operator.status import Cause, Failure, Revision, Status, Verdict

QUOTA_EXCEEDED = "QuotaExceeded"
UNPLACED = {"Unschedulable", QUOTA_EXCEEDED}
HALF_PLACED_SECONDS = 45
DEADLINE_EXCEEDED = "ProgressDeadlineExceeded"
VERIFICATION_FAILED = "VerificationFailed"
_NO_ROOM = "NoRoom"

# A revision on trial is given up at once for these reasons, and for others after a few attempts.
_HOPELESS = {"OutOfMemory", "InvalidOptions", "StoreChanged", DEADLINE_EXCEEDED, _NO_ROOM}
_BLAMELESS = {*UNPLACED, *pod_state.OUTAGES, pod_state.POD_LOST, "SupportRejected"}  # these are not attempts
_SIGNS_OF_NO_ROOM = (
    "exceeded quota",
    "Insufficient",
    "Too many pods",
    "anti-affinity",
    "ReadWriteOncePod",
    "cannot allocate all claims",
)
_ATTEMPTS = 3
_HISTORY = 3
_STUCK = timedelta(seconds=120)


def lacks_room(cause: Cause | None) -> bool:
    """Other pods are in the way, as opposed to no node ever suiting these."""
    return cause is not None and cause.reason in UNPLACED and any(sign in cause.message for sign in _SIGNS_OF_NO_ROOM)


def is_crowded_out(status: Status, groups: list[Group]) -> bool:
    """The serving revision has given up a replica for the one on trial, or finds no room beside it."""
    serving, candidate = status.last_good, status.on_trial
    if serving is None or candidate is None:
        return False
    troubles = [group.trouble for group in groups if group.revision == serving.name]
    return candidate.displaced_at is not None or any(map(lacks_room, [*troubles, serving.last_failure]))


def is_to_blame(cause: Cause) -> bool:
    return cause.reason not in _BLAMELESS


def is_exhausted(failure: Failure) -> bool:
    return failure.reason in _HOPELESS or failure.strikes >= _ATTEMPTS


def retry_at(revision: Revision) -> datetime:
    """The first failure is made good at once; then the wait doubles, from 5 seconds to 5 minutes."""
    failure = revision.last_failure
    room_was_made = failure and revision.displaced_at and revision.displaced_at > failure.time
    if failure is None or room_was_made or (failure.count == 1 and failure.group):  # no group: pods were refused
        return datetime.min.replace(tzinfo=UTC)
    return failure.time + timedelta(seconds=min(300, 5 * 2 ** max(0, min(failure.count - 2, 6))))


def time_out(groups: list[Group], status: Status, rollout: Rollout, now: datetime) -> list[Group]:
    """Fails the groups that have waited too long. With nothing to fall back on, a slow load is left alone."""
    draining = any(group.phase == Phase.DRAINING for group in groups)

    def overdue(group: Group) -> Cause | None:
        if group.awaits_room:
            return None
        age = now - group.since
        if _on_trial(status, group.revision) and not group.served:
            if age.total_seconds() > rollout.progress_deadline_seconds and not lacks_room(group.trouble):
                late = f"No replica was ready within {rollout.progress_deadline_seconds} seconds."
                return Cause(
                    reason=DEADLINE_EXCEEDED, message=f"{late} {group.trouble.message if group.trouble else ''}"
                )
            may_be_pulling = group.trouble and group.trouble.reason == pod_state.SLOW_START
            if group.phase == Phase.STARTING and age > _STUCK and not may_be_pulling:
                return group.trouble
        # Each group has its own limit, so that two which hold each other's nodes do not let go together.
        limit = HALF_PLACED_SECONDS + zlib.crc32(group.name.encode()) % HALF_PLACED_SECONDS
        return group.trouble if group.half_placed and not draining and age.total_seconds() > limit else None

    return [
        replace(group, phase=Phase.FAILED, trouble=cause)
        if group.live and not group.ready and (cause := overdue(group))
        else group
        for group in groups
    ]


def select(status: Status, name: str, groups: list[Group]) -> None:
    """Makes `name` the current revision, and forgets old ones. One that is only history is inspected and tried anew."""
    in_use = {status.current_revision, status.last_good_revision, *(group.revision for group in groups)}
    history = {revision.name for revision in status.revisions[-_HISTORY:]} - {name}
    status.revisions = [revision for revision in status.revisions if revision.name in in_use | history]
    status.current_revision = name


def learn(status: Status, groups: list[Group], admitted: set[str], now: datetime) -> list[Failure]:
    """Writes into `status` what the groups show. Returns the failures that it had not heard of.

    Of the unproven revisions, only the `admitted` can become good.
    """
    failures = []
    for revision in status.revisions:
        own = [group for group in groups if group.revision == revision.name]
        may_be_good = revision.state == "Good" or revision.name in admitted
        if may_be_good and _has_recovered(revision, own, status.desired_replicas):
            revision.state, revision.last_failure, revision.displaced_at = "Good", None, None
        failed = [group for group in own if group.phase == Phase.FAILED]
        known = revision.last_failure and revision.last_failure.group in {group.name for group in failed}
        if failed and failed[0].trouble and not known and revision.state != "Failed":
            failures.append(record_failure(status, revision, failed[0].trouble, failed[0].name, now))
            if revision.state == "Failed" and revision.verification is None:
                revision.bits_per_byte = _figure(pod_state.termination_message(failed[0].pods[0]).get("bits_per_byte"))
        elif _displaced_in_vain(status, revision, groups, now):
            cause = Cause(reason=_NO_ROOM, message="It found no room even after an older replica was taken down.")
            failures.append(record_failure(status, revision, cause, "", now))
    if status.current and status.current.state == "Good":
        status.last_good_revision = status.current.name
    elif status.last_good is None:  # the first became ready just as the spec left it, and the next must answer to it
        status.last_good_revision = next((each.name for each in status.revisions if each.state == "Good"), None)
    _track_displacement(status, groups, now)
    return failures


def record_failure(status: Status, revision: Revision, cause: Cause, group: str, now: datetime) -> Failure:
    before = revision.last_failure
    count, strikes = (before.count, before.strikes) if before else (0, 0)
    if is_to_blame(cause):
        strikes += 1
    revision.last_failure = Failure(
        reason=cause.reason, message=cause.message, group=group, time=now, count=count + 1, strikes=strikes
    )
    wrong = cause.reason == VERIFICATION_FAILED and revision.state == "Unproven"
    if wrong or (is_exhausted(revision.last_failure) and _on_trial(status, revision.name)):
        revision.state = "Failed"
    return revision.last_failure


def give_up(revision: Revision, cause: Cause, now: datetime) -> None:
    revision.state = "Failed"
    revision.last_failure = Failure(reason=cause.reason, message=cause.message, group="", time=now, count=1)


def record_report(revision: Revision, report: Report) -> None:
    revision.all_reduce_gbps = _figure(report.all_reduce_gbps)
    if (measured := report.verification) is None:
        revision.verification = Verdict(message="Verification is skipped.")
        return
    revision.verification = Verdict(passed=measured.passed, message=in_fields(measured.message))
    revision.bits_per_byte = _figure(measured.bits_per_byte)


def _track_displacement(status: Status, groups: list[Group], now: datetime) -> None:
    """Until a displaced replica is made good no other is taken down, whichever revision is wanted by then."""
    wanted = status.wanted
    for revision in status.revisions:
        if revision.displaced_at and revision is not wanted:
            revision.displaced_at = None
            if wanted:
                wanted.displaced_at = now
    good = {revision.name for revision in status.revisions if revision.state == "Good"}  # so not a canary
    is_made_good = sum(group.ready and group.revision in good for group in groups) >= status.desired_replicas
    for revision in status.revisions:
        if is_made_good or not revision.displaced_at:
            revision.displaced_at = revision.displaced_group = None


def _has_recovered(revision: Revision, groups: list[Group], replicas: int) -> bool:
    """A group has just become ready, or none is missing."""
    ready = [group for group in groups if group.ready]
    if revision.state == "Good":
        return (
            any(not group.served for group in ready)
            or sum(group.can_stay_as(revision.name) for group in ready) >= replicas
        )
    return revision.state == "Unproven" and bool(ready)


def _on_trial(status: Status, name: str) -> bool:
    revision = status.revision(name)
    return revision is not None and revision.state == "Unproven" and status.last_good is not None


def _displaced_in_vain(status: Status, revision: Revision, groups: list[Group], now: datetime) -> bool:
    if not (revision.displaced_at and status.last_good and _on_trial(status, revision.name)):
        return False
    own = [group for group in groups if group.revision == revision.name and group.live]
    if any(group.phase >= Phase.STARTING or group.awaits_room for group in own):
        return False
    since = revision.displaced_at
    if revision.last_failure and revision.last_failure.reason not in UNPLACED:  # it has had room, and may have lost it
        if not own:
            return False
        since = max(since, own[0].since)
    return now > since + timedelta(seconds=status.last_good.spec.drain_seconds) + _STUCK


def _figure(value: object) -> str | None:
    return f"{value:.4g}" if isinstance(value, int | float) else None
