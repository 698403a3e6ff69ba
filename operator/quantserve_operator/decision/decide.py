"""One pass over one model, with no clock, network or memory of its own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from quantserve_operator.builders import support
from quantserve_operator.builders.pods import group_pods
from quantserve_operator.decision import canary, gate, inspection, revisions, rollout, served_names, traffic
from quantserve_operator.decision.actions import (
    Action,
    Announce,
    Apply,
    CountFailure,
    CreateKeys,
    MarkServing,
    Recheck,
    RecordName,
    RetireGroup,
    StartGroup,
)
from quantserve_operator.decision.adapters import Adapters
from quantserve_operator.decision.conditions import Situation
from quantserve_operator.decision.groups import KEYS_MISSING, Group, Phase, find_groups
from quantserve_operator.decision.observed import Observed
from quantserve_operator.model import MODEL, ROLE, SERVING, Key, Model, digest
from quantserve_operator.spec import SpecError
from quantserve_operator.status import Cause, Condition, Failure, Revision, Status

_LOADING_SECONDS = 2
_UNSETTLED_SECONDS = 5
_WAITING_SECONDS = 15
_BRIEF_GRACE_SECONDS = 5
_CALM_REASONS = {"Complete", "Stopped", "Starting", "Inspecting"}  # False, and no cause for alarm
_RESTATED = {"Reconciling", "Stalled", "AdaptersReady"}  # they repeat other conditions, or the adapters' own news


class Decision(NamedTuple):
    status: Status
    actions: list[Action]


def decide(observed: Observed) -> Decision:
    """The model's status, and what to do once that is written. A settled model gets its own status and no action."""
    model, now = observed.model, observed.now
    status = model.status.model_copy(deep=True)
    names = served_names.settle(model, observed.names, now)
    status.served_names, status.names_dropped_at = names.held, names.dropped_at
    status.adapter_names = names.held_by_adapters or None
    status.given_up_names = names.given_up or None

    groups = find_groups(observed)
    revisions.select(status, model.revision_name, groups)
    finding, inspecting = inspection.advance(observed, status)
    groups = revisions.time_out(groups, status, model.spec.rollout, now)

    regression_gate = gate.advance(observed, status, groups)
    adapters = Adapters(observed, status, groups)
    groups = adapters.hold_back(groups)
    trial = canary.advance(observed, status, groups, adapters, regression_gate.is_open)
    status.desired_replicas = _desired_replicas(observed, status, regression_gate)
    admitted = traffic.admitted(model, status, trial.is_passed)
    failures = _learn(observed, status, groups, admitted)
    groups = traffic.route(status, admitted, groups)

    step = rollout.next_step(
        groups,
        status.wanted,
        status.last_good,
        status.desired_replicas,
        trial_replicas=canary.trial_replicas(status, model.spec.rollout.canary, groups),
        stopped=model.spec.stopped,
        allow_downtime=model.spec.rollout.allow_downtime,
        room_wait_seconds=observed.settings.room_wait_seconds,
        now=now,
    )
    if step.displaces and status.wanted:
        status.wanted.displaced_at, status.wanted.displaced_group = now, step.retire[0].name
    starts = _starts(observed, status, step.start, adapters)
    staying = [group for group in groups if group.live and group not in step.retire]

    _summarize(status, model, staying)
    status.conditions = Situation(
        model=model,
        status=status,
        groups=staying,
        inspection=finding,
        gate=regression_gate.finding,
        canary=trial.progress,
        adapters=adapters.finding(names.refused_to_adapters),
        blocked=step.blocked,
        names=names,
        now=now,
    ).conditions()

    actions: list[Action] = [*_news(model.status, status, failures), *(CountFailure() for _ in failures)]
    actions += [*trial.news, *adapters.news()]
    actions += _retirements([group for group in groups if group not in staying])
    if groups or starts:
        actions += _support(observed, status, staying)
    actions += _marks(observed, staying)
    actions += adapters.updates(staying)
    actions += regression_gate.scorings
    if starts or any(group.trouble and group.trouble.reason == KEYS_MISSING for group in staying):
        actions.append(CreateKeys(secret=support.keys_secret(model, observed.settings)))
    actions += starts
    actions += inspecting
    actions += [RecordName(name=name.name, previous=name.recorded) for name in names.won]
    if adapters.are_loading:
        actions.append(Recheck(seconds=_LOADING_SECONDS))
    elif not _is_settled(model, status, groups):
        actions.append(Recheck(seconds=_UNSETTLED_SECONDS if groups or status.wanted else _WAITING_SECONDS))
    elif adapters.will_retry or (regression_gate.finding and regression_gate.finding.status == "False"):
        actions.append(Recheck(seconds=_WAITING_SECONDS))
    return Decision(status, actions)


def _desired_replicas(observed: Observed, status: Status, regression_gate: gate.Gate) -> int:
    """A sleeping model wakes to be compared with."""
    spec = observed.model.spec
    is_compared = regression_gate.needs_baseline or (spec.rollout.canary and status.on_trial is status.wanted)
    if is_compared and status.on_trial and not spec.stopped:
        return max(1, observed.needed_replicas)
    return observed.needed_replicas


def _learn(observed: Observed, status: Status, groups: list[Group], admitted: set[str]) -> list[Failure]:
    failures = revisions.learn(status, groups, admitted, observed.now)
    for name, report in observed.reports.items():
        if revision := status.revision(name):
            revisions.record_report(revision, report)
    if observed.refusal and (revision := status.revision(observed.refusal.revision)):
        revisions.record_failure(status, revision, observed.refusal.cause, "", observed.now)
    return failures


def _starts(observed: Observed, status: Status, wanted: list[Revision], adapters: Adapters) -> list[StartGroup]:
    starts, forbidden = [], set()
    for index, revision in enumerate(wanted):
        if revision.name in forbidden:
            continue
        try:
            pods = group_pods(
                observed.model,
                revision,
                digest(f"{observed.nonce}/{index}", 6),
                observed.settings,
                adapters=adapters.list_at_start(revision.name),
                adapter_claims=observed.adapter_claims,
            )
        except SpecError as error:  # the chart allows less than it did at the inspection
            revisions.record_failure(status, revision, Cause(reason=error.reason, message=str(error)), "", observed.now)
            forbidden.add(revision.name)
        else:
            starts.append(StartGroup(revision=revision.name, pods=pods))
    return starts


def _summarize(status: Status, model: Model, groups: list[Group]) -> None:
    status.observed_generation = model.generation
    status.restarted_at = model.template.restarted_at
    status.selector = f"{MODEL}={model.key.name},{ROLE}=leader"
    status.replicas = len(groups)
    status.ready_replicas = sum(group.ready for group in groups)
    shown = status.last_good or status.current
    status.format, status.layout = (shown.format, shown.layout) if shown else (None, None)


def _news(before: Status, after: Status, failures: list[Failure]) -> list[Announce]:
    """A reason that several conditions share is told once."""

    def is_new(condition: Condition) -> bool:
        old = before.condition(condition.type)
        changed = old is None or old.reason != condition.reason
        return changed and condition.status != "Unknown" and condition.type not in _RESTATED

    news = {}
    for condition in filter(is_new, after.conditions):
        alarming = condition.status == "False" and condition.reason not in _CALM_REASONS
        warning = alarming or condition.reason in ("NameTaken", "Degraded")
        news[condition.reason] = Announce(cause=condition, warning=warning)
    for failure in failures:
        news[failure.reason] = Announce(cause=failure, warning=True)
    return list(news.values())


def _retirements(groups: list[Group]) -> Iterator[RetireGroup]:
    for group in groups:
        broken = group.phase == Phase.FAILED and group.trouble and group.trouble.reason != "Unresponsive"
        has_requests = (group.ready or group.served) and not broken
        if pods := [Key.of(pod) for pod in group.pods if "deletionTimestamp" not in pod["metadata"]]:
            yield RetireGroup(pods=pods, grace_seconds=None if has_requests else _BRIEF_GRACE_SECONDS)


def _marks(observed: Observed, groups: list[Group]) -> Iterator[MarkServing]:
    for group in groups:
        pods = [Key.of(pod) for pod in group.pods if SERVING not in pod["metadata"]["labels"]]
        if group.ready and pods:
            yield MarkServing(pods=pods, start_seconds=(observed.now - group.since).total_seconds())


def _support(observed: Observed, status: Status, groups: list[Group]) -> Iterator[Apply]:
    model = observed.model
    on_trial = status.canary.revision if status.canary else None
    min_available = rollout.min_available(groups, status.desired_replicas, model.spec.rollout.allow_downtime, on_trial)
    wanted = [support.disruption_budget(model, min_available), support.service(model)]
    if observed.settings.network_policies:
        wanted.append(support.network_policy(model, observed.settings))
    found = {body["kind"]: body["spec"] for body in observed.support}
    return (Apply(body=body) for body in wanted if not _holds(found.get(body["kind"]), body["spec"]))


def _holds(found: Any, wanted: Any) -> bool:
    """Equal, but for fields that the API server added."""
    if isinstance(found, dict) and isinstance(wanted, dict):
        return all(_holds(found.get(name), value) for name, value in wanted.items())
    if isinstance(found, list) and isinstance(wanted, list):
        return len(found) == len(wanted) and all(map(_holds, found, wanted))
    return found == wanted


def _is_settled(model: Model, status: Status, groups: list[Group]) -> bool:
    will_retry = status.wanted and status.wanted.last_failure and not model.spec.stopped
    if status.current is None or status.names_dropped_at or status.canary or will_retry:
        return False
    unreported = {revision.name for revision in status.revisions if revision.verification is None}
    return all(group.ready and group.revision not in unreported for group in groups)
