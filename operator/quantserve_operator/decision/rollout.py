"""Which groups to start and which to retire. Pure arithmetic.

- A new revision is tried on one extra group, or a canary on a few, while the last good one is kept at full strength.
- Once proven it replaces the rest, one extra group at a time. An old group drains only when a new one is ready.
- A group on a cordoned node or with an old key counts as old, so drains and rotations go the same way as a rollout.
- With no room for the extra group, one old group is displaced first; never the last one, unless downtime is allowed.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime

from quantserve_operator.decision.groups import Group, Phase
from quantserve_operator.decision.revisions import (
    HALF_PLACED_SECONDS,
    QUOTA_EXCEEDED,
    lacks_room,
    retry_at,
)
from quantserve_operator.status import Revision


@dataclass
class Step:
    start: list[Revision] = field(default_factory=list)
    retire: list[Group] = field(default_factory=list)
    displaces: bool = False  # the one group in `retire` goes before its replacement is ready
    blocked: bool = False  # only downtime would make room


def next_step(
    groups: list[Group],
    wanted: Revision | None,
    last_good: Revision | None,
    replicas: int,
    *,
    trial_replicas: int,
    stopped: bool,
    allow_downtime: bool,
    room_wait_seconds: int,
    now: datetime,
) -> Step:
    live = [group for group in groups if group.live]
    if wanted is None or stopped:
        return Step(retire=[group for group in live if stopped or not group.ready])

    # The status is written first, so an operator that died then has left this undone.
    if undone := [group for group in live if group.name == wanted.displaced_group]:
        return Step(retire=undone)

    step = Step()
    if last_good is None or wanted.state == "Good":
        _converge(step, live, wanted, replicas, now)
    else:
        on_trial = [group for group in live if group.revision == wanted.name]
        others = [group for group in live if group.revision != wanted.name]
        _converge(step, on_trial, wanted, trial_replicas, now)
        if wanted.displaced_at and not any(group.phase >= Phase.STARTING for group in on_trial):
            step.retire += [group for group in others if not group.ready]  # they would take the room just made
        else:
            _converge(step, others, last_good, max(0, replicas - bool(wanted.displaced_at)), now)
        if any(group.ready for group in on_trial):  # a canary that has one replica is worth no other's room
            return step

    room_is_coming = step.retire or any(not group.live for group in groups)
    if not room_is_coming and not wanted.displaced_at and _waits_in_vain(live, wanted, room_wait_seconds, now):
        ready = [group for group in live if group.ready]
        # Room on a cordoned node is of no use.
        old = [group for group in ready if not group.can_stay_as(wanted.name) and not group.cordoned]
        if old and (len(ready) > 1 or allow_downtime):
            return Step(retire=old[:1], displaces=True)
        step.blocked = bool(old)
    return step


def min_available(groups: list[Group], replicas: int, allow_downtime: bool, canary: str | None = None) -> int:
    """A disruption budget counts pods, and any one of them takes its group along: so spare one pod, or none."""
    ready = [group for group in groups if group.ready]
    can_spare_a_group = sum(group.revision != canary for group in ready) >= max(replicas, 1 if allow_downtime else 2)
    return sum(len(group.pods) for group in ready) - can_spare_a_group


def _converge(step: Step, live: list[Group], revision: Revision, replicas: int, now: datetime) -> None:
    fresh = [group for group in live if group.can_stay_as(revision.name)]
    fresh.sort(key=lambda group: -group.phase)
    old = [group for group in live if group not in fresh]
    step.retire += fresh[replicas:] + [group for group in old if not group.ready]
    fresh = fresh[:replicas]

    old = sorted((group for group in old if group.ready), key=lambda group: not group.cordoned)
    surplus = max(0, len(old) + sum(group.ready for group in fresh) - replicas)
    step.retire += old[:surplus]

    extra = 0 if revision.displaced_at else 1
    count = min(replicas, replicas + extra - len(old[surplus:])) - len(fresh)
    if revision.pods > 1:  # two groups that each hold half of their nodes would wait for each other
        count = 0 if any(group.phase == Phase.PENDING for group in fresh) else min(count, 1)
    if now >= retry_at(revision):
        step.start += [revision] * count


def _waits_in_vain(live: list[Group], wanted: Revision, seconds: int, now: datetime) -> bool:
    """A new group has lacked room for so many `seconds`, and none is promised."""
    fresh = [group for group in live if group.can_stay_as(wanted.name)]
    if any(group.phase == Phase.STARTING or group.awaits_room for group in fresh):
        return False
    if any(lacks_room(group.trouble) and (now - group.since).total_seconds() >= seconds for group in fresh):
        return True
    failure = wanted.last_failure
    if failure is None or not lacks_room(failure):
        return False
    # No node relieves a quota. Any other such failure is a half-placed group that let go.
    return failure.reason == QUOTA_EXCEEDED or failure.count * HALF_PLACED_SECONDS >= seconds
