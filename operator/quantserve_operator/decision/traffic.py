"""Which revisions the gateway may route to.

The status lists those that may, not those that may not. So a gateway that has seen a pod, and has yet to see the
latest status, cannot send too much to it.
"""

from __future__ import annotations

from dataclasses import replace

from quantserve_operator.decision.groups import Group, Phase
from quantserve_operator.model import Model
from quantserve_operator.status import Status


def admitted(model: Model, status: Status, is_passed: bool) -> set[str]:
    """The unproven revisions that need only a ready replica to be good. `is_passed` is of the one on trial."""
    unproven = {revision.name for revision in status.revisions if revision.state == "Unproven"}
    if status.last_good is None:
        return unproven
    names = {status.current_revision} if is_passed else set()
    if model.spec.verification.max_regression is None and model.spec.rollout.canary is None:
        # One that the spec has left behind keeps what it had, unless that was only a share.
        before = model.status
        earlier = unproven if before.routed_revisions is None else set(before.routed_revisions)
        names |= earlier - {before.canary and before.canary.revision}
    return unproven & names


def route(status: Status, admitted: set[str], groups: list[Group]) -> list[Group]:
    """Writes the list. A ready group that gets no traffic is no capacity, so it is returned as still starting."""
    if status.on_trial is None:
        status.canary = None
    on_trial = admitted | {status.canary.revision} if status.canary else admitted
    routed = [
        revision.name
        for revision in status.revisions
        if revision.state == "Good" or (revision.state == "Unproven" and revision.name in on_trial)
    ]
    # After a restore that left the status out, what has served goes on serving.
    routed += sorted({group.revision for group in groups if group.served and not status.revision(group.revision)})
    status.routed_revisions = routed
    return [
        replace(group, phase=Phase.STARTING) if group.ready and group.revision not in routed else group
        for group in groups
    ]
