"""Which adapters each replica should hold, and how far they have got.

A leader reads its list from an annotation, and says at /internal/status what became of each entry.

- A new entry goes to one replica first. The version that it finds is pinned, and only then do the others get it.
- Where a whole revision refuses a replacement, its replicas keep the previous version.
- A replica that refuses what its peers hold gets no version at all, so that none answers differently.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from quantserve.escaping import escape_controls
from quantserve_operator.builders import adapter_list
from quantserve_operator.decision import pod_state
from quantserve_operator.decision.actions import Announce, SetAdapters
from quantserve_operator.decision.conditions import ADAPTER_REFUSED, LOADING_ADAPTERS, REPLICA_TOO_OLD, Finding
from quantserve_operator.decision.groups import Group, Phase
from quantserve_operator.decision.observed import AdapterReport, Observed
from quantserve_operator.decision.wording import in_fields
from quantserve_operator.model import ADAPTERS, RESTARTED_AT, Key, digest
from quantserve_operator.spec import Adapter
from quantserve_operator.status import AdapterRefusal, AdapterStatus, AdapterVersion, Cause, Status

_RETRY = timedelta(minutes=3)
# How the reasons begin that can go away with no change to the adapter's entry.
_MENDED_ELSEWHERE = (
    "Hub",
    "Store",
    "Missing",
    "ModelNotFound",
    "RevisionNotFound",
    "AdapterChanged",
    "DiskFull",
    "DoesNotFit",
)
_LONGEST_WAIT = timedelta(minutes=10)
_MESSAGE_LENGTH = 1000
_OLD_RELEASE = Cause(
    reason=REPLICA_TOO_OLD,
    message=f"A replica runs a release that takes no adapters. Set the annotation {RESTARTED_AT} to restart the model "
    "on the chart's image, or name a newer image in podTemplate.",
)


@dataclass(frozen=True, kw_only=True)
class _Leader:
    group: Group
    listed: dict[str, str] | None  # the id of each adapter in its annotation; None if it was made without one
    reports: dict[str, AdapterReport]
    is_too_old: bool

    @classmethod
    def of(cls, group: Group, observed: Observed) -> _Leader:
        listed = adapter_list.ids(group.pods[0])
        reports = observed.adapter_reports.get(group.name, [])
        return cls(
            group=group,
            listed=listed,
            reports={report.name: report for report in reports or []},
            is_too_old=listed is None or reports is None,
        )

    @property
    def id(self) -> str:
        return f"{self.group.revision}/{self.group.name}"

    def report(self, adapter: AdapterStatus) -> AdapterReport | None:
        report = self.reports.get(adapter.name)
        return report if report and report.id == adapter.id and self.group.ready else None

    def holds(self, adapter: AdapterStatus) -> bool:
        report = self.report(adapter)
        return report is not None and report.state == "ready" and report.version == adapter.version

    def obstacle(self, adapter: AdapterStatus) -> Cause | None:
        """Why it is no use asking."""
        if self.is_too_old:
            return _OLD_RELEASE
        claim = adapter_list.claim_of(adapter.source)
        if claim and not adapter_list.mounts(self.group.pods[0], claim):
            message = (
                f"A running pod cannot mount the claim {claim}. Use the claim of spec.model or spec.cache. Or see "
                f"that it is bound and ReadWriteMany or ReadOnlyMany, and set the annotation {RESTARTED_AT}."
            )
            return Cause(reason="ClaimNotMounted", message=message)
        return None


class _Spread:
    """One adapter over a model's replicas. It writes what they show into `adapter`."""

    def __init__(self, adapter: AdapterStatus, leaders: list[_Leader], status: Status, now: datetime) -> None:
        self.adapter = adapter
        self.ready = [leader for leader in leaders if leader.group.ready]
        self._pin()
        self.holders = [leader for leader in self.ready if leader.holds(adapter)]
        self._holding_revisions = {leader.group.revision for leader in self.holders}
        self._note_refusals(leaders, status, now)
        self.awaited = [leader for leader in self.ready if not leader.holds(adapter) and self._may_try(leader)]
        self._scout = next(filter(self._has_listed, self.awaited), next(iter(self.awaited), None))
        if self.holders:
            adapter.verified = True
            if not self.awaited and all(leader.group.revision in self._holding_revisions for leader in self.ready):
                adapter.previous = None
        if self._previous_is_lost():
            adapter.previous = None
        self._describe()

    def version_for(self, leader: _Leader) -> AdapterVersion | None:
        adapter = self.adapter
        if not self._may_try(leader):
            return None if leader.group.revision in self._holding_revisions else adapter.previous
        if adapter.version or leader is self._scout:
            return adapter
        return adapter.previous if adapter.name in (leader.listed or {}) else None

    def version_at_start(self, revision: str) -> AdapterVersion | None:
        if self._is_refused_by(revision):
            return self.adapter.previous
        return self.adapter if self.adapter.version else None

    def lost_by(self, revision: str) -> Cause | None:
        """Why a revision will not serve it, though another does."""
        if not self.holders or revision in self._holding_revisions:
            return None
        if self._is_refused_by(revision):
            return self.adapter.refusal
        own = (leader for leader in self.ready if leader.group.revision == revision)
        return next(filter(None, (leader.obstacle(self.adapter) for leader in own)), None)

    def _pin(self) -> None:
        for leader in self.ready:
            report = leader.report(self.adapter)
            if report and report.state != "refused":
                self.adapter.version = self.adapter.version or report.version

    def _note_refusals(self, leaders: list[_Leader], status: Status, now: datetime) -> None:
        refusal = self.adapter.refusal
        if refusal and _is_retried(refusal) and now >= refusal.time + _RETRY:
            refusal = None
            if not self.adapter.verified:  # the pin may be of an upload that was not complete
                self.adapter.version = None

        # A revision's refusal outlives its replicas, unless another of them has proved it wrong.
        live = {leader.id for leader in leaders} - {leader.id for leader in self.holders}
        lasting = {status.current_revision, status.last_good_revision} - self._holding_revisions
        refusers = [
            each for each in (refusal.replicas if refusal else []) if each in live or _revision(each) in lasting
        ]
        for leader in self.ready:
            report = leader.report(self.adapter)
            if report and report.state == "refused" and leader.id not in refusers:
                refusers.append(leader.id)
                reason = (report.reason or ADAPTER_REFUSED)[:64]
                refusal = AdapterRefusal(reason=reason, message=_quoted(report), time=now, replicas=[])
        self.adapter.refusal = refusal.model_copy(update={"replicas": refusers}) if refusal and refusers else None
        self._refusers = set(refusers)

    def _previous_is_lost(self) -> bool:
        """No replica holds it, and a new one cannot load it."""
        previous = self.adapter.previous
        reports = (leader.reports.get(self.adapter.name) for leader in self.ready)
        states = {report.state if report and previous and report.id == previous.id else None for report in reports}
        return states == {"refused"}

    def _is_refused_by(self, revision: str) -> bool:
        return revision not in self._holding_revisions and revision in map(_revision, self._refusers)

    def _may_try(self, leader: _Leader) -> bool:
        has_refused = leader.id in self._refusers or self._is_refused_by(leader.group.revision)
        return not has_refused and leader.obstacle(self.adapter) is None

    def _has_listed(self, leader: _Leader) -> bool:
        return (leader.listed or {}).get(self.adapter.name) == self.adapter.id

    def _describe(self) -> None:
        adapter = self.adapter
        cause = adapter.refusal or next(filter(None, (leader.obstacle(adapter) for leader in self.ready)), None)
        count = f"Ready on {len(self.holders)} of {len(self.ready)} replicas."
        if self.holders and (adapter.state == "Ready" or not self.awaited):
            adapter.state = "Ready"
            sentences = [count]
        elif self.awaited:
            adapter.state = "Loading"
            sentences = [count]
        elif cause:
            adapter.state = "Unsupported" if cause.reason == REPLICA_TOO_OLD else "Refused"
            sentences = []
        else:
            adapter.state = "Pending"
            sentences = ["It loads when a replica is ready."]

        reports = filter(None, (leader.report(adapter) for leader in self.awaited))
        sentences += [_quoted(report) for report in reports if report.message][:1]
        if cause:
            sentences.append(cause.message)
        if adapter.previous and adapter.state == "Refused":
            sentences.append(f"The previous version, from {adapter.previous.source}, is served.")
        adapter.ready_replicas = len(self.holders)
        adapter.reason = cause.reason if cause else None
        adapter.message = " ".join(sentences)


class Adapters:
    """Brings `status.adapters` up to date, and says what follows from it."""

    def __init__(self, observed: Observed, status: Status, groups: list[Group]) -> None:
        model = observed.model
        self._now = observed.now
        self._before = {adapter.name: adapter for adapter in model.status.adapters or []}
        self._leaders = [_Leader.of(group, observed) for group in groups if group.live]
        adapters = [
            _carried_over(adapter, self._before.get(adapter.name), model.template.restarted_at)
            for adapter in model.spec.adapters
        ]
        self._spreads = [_Spread(adapter, self._leaders, status, observed.now) for adapter in adapters]
        status.adapters = adapters or None
        ready = sum(adapter.state == "Ready" for adapter in adapters)
        status.ready_adapters = f"{ready}/{len(adapters)}" if adapters else None

    @property
    def are_loading(self) -> bool:
        return any(spread.awaited for spread in self._spreads)

    @property
    def will_retry(self) -> bool:
        return any(spread.adapter.refusal and _is_retried(spread.adapter.refusal) for spread in self._spreads)

    def hold_back(self, groups: list[Group]) -> list[Group]:
        """A new group counts as starting until it has the adapters in use, so that no old one goes too soon."""
        if not any(group.ready and group.served for group in groups):
            return groups
        in_use = [spread for spread in self._spreads if spread.adapter.verified or spread.adapter.previous]
        loading = {leader.group.name for spread in in_use for leader in spread.awaited}

        def waits(group: Group) -> bool:
            if group.name not in loading or group.served:
                return False
            return self._now - pod_state.ready_changed_at(group.pods[0]) < _LONGEST_WAIT

        return [replace(group, phase=Phase.STARTING) if waits(group) else group for group in groups]

    def lost_by(self, revision: str) -> str | None:
        """Names an adapter that would no longer be served if this revision took over."""
        for spread in self._spreads:
            if cause := spread.lost_by(revision):
                return f"It cannot serve the adapter {spread.adapter.name} ({cause.reason}). {cause.message}"
        return None

    def list_at_start(self, revision: str) -> str:
        return adapter_list.text({spread.adapter.name: spread.version_at_start(revision) for spread in self._spreads})

    def updates(self, staying: list[Group]) -> list[SetAdapters]:
        names = {group.name for group in staying}
        actions = []
        for leader in self._leaders:
            if leader.listed is None or leader.group.name not in names:
                continue
            pod = leader.group.pods[0]
            text = adapter_list.text({spread.adapter.name: spread.version_for(leader) for spread in self._spreads})
            if text != pod["metadata"]["annotations"][ADAPTERS]:
                actions.append(SetAdapters(pod=Key.of(pod), text=text))
        return actions

    def news(self) -> list[Announce]:
        """Each adapter that has become ready or been refused."""
        news = []
        for adapter in (spread.adapter for spread in self._spreads):
            before = self._before.get(adapter.name)
            if before and (before.id, before.state, before.reason) == (adapter.id, adapter.state, adapter.reason):
                continue
            message = f"Adapter {adapter.name}: {adapter.message}"
            if adapter.reason and adapter.state != "Loading":
                news.append(Announce(cause=Cause(reason=adapter.reason, message=message), warning=True))
            elif adapter.state == "Ready" and not (before and before.id == adapter.id and before.state == "Pending"):
                news.append(Announce(cause=Cause(reason="AdapterReady", message=message), warning=False))
        return news

    def finding(self, names_refused: list[str]) -> Finding | None:
        adapters = [spread.adapter for spread in self._spreads]
        if not adapters:
            return None
        count = f"{sum(adapter.state == 'Ready' for adapter in adapters)} of {len(adapters)} adapters are ready."
        for adapter in adapters:
            if adapter.reason and adapter.state != "Loading":
                reason = REPLICA_TOO_OLD if adapter.reason == REPLICA_TOO_OLD else ADAPTER_REFUSED
                return Finding("False", reason, f"{count} {adapter.name}: {adapter.message}")
        for adapter in adapters:
            if adapter.state == "Loading":
                return Finding("Unknown", LOADING_ADAPTERS, f"{count} {adapter.name}: {adapter.message}")
        if any(adapter.state == "Pending" for adapter in adapters):
            return Finding("Unknown", "NoReplica", "They load when a replica is ready.")
        if names_refused:
            return Finding("True", "NameTaken", " ".join([count, *names_refused[:3]]))
        return Finding("True", "AdaptersServed", count)


def _is_retried(refusal: AdapterRefusal) -> bool:
    return refusal.reason.startswith(_MENDED_ELSEWHERE)


def _carried_over(wanted: Adapter, before: AdapterStatus | None, restarted_at: str | None) -> AdapterStatus:
    """What is known of the spec's entry. A restart resolves its branch anew, as it does the model's."""
    identity = digest(json.dumps([wanted.source, wanted.revision, restarted_at]), 8)
    if before and before.id == identity:
        return before.model_copy(deep=True)
    adapter = AdapterStatus(name=wanted.name, id=identity, source=wanted.source, revision=wanted.revision)
    if before and before.previous and before.previous.id == identity:  # a revert
        adapter.version = before.previous.version
    if before and before.verified:
        adapter.previous = AdapterVersion(**before.model_dump(include=set(AdapterVersion.model_fields)))
    elif before and adapter.version:
        adapter.verified = True
    elif before:
        adapter.previous = before.previous
    return adapter


def _revision(leader_id: str) -> str:
    return leader_id.partition("/")[0]


def _quoted(report: AdapterReport) -> str:
    return escape_controls(in_fields((report.message or "")[:_MESSAGE_LENGTH]))
