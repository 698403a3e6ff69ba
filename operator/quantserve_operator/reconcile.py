"""One pass over one model: read, decide, record, act.

Everything is read afresh from the API server, so a late or lost event delays a pass but never misleads one.
"""

from __future__ import annotations

import logging
import random
from dataclasses import dataclass
from datetime import UTC, datetime

import aiohttp

from quantserve.kube import MODELS, PODS, Kube, Object
from quantserve_operator import revisions, rollout
from quantserve_operator.children import Children
from quantserve_operator.conditions import Finding, Situation
from quantserve_operator.groups import Group, observe
from quantserve_operator.inspection import Inspections
from quantserve_operator.metrics import Metrics
from quantserve_operator.model import GROUP, HTTP_PORT, MODEL, ROLE, Key, Model
from quantserve_operator.scaling import Autoscaler, pod_url
from quantserve_operator.served_names import ServedNames
from quantserve_operator.settings import Settings
from quantserve_operator.spec import SpecError
from quantserve_operator.status import Cause, Condition, Failure, Revision, Status

log = logging.getLogger(__name__)

_UNSETTLED_SECONDS = 5
_WAITING_SECONDS = 15
_RESYNC_SECONDS = 120
_CALM_REASONS = {"Complete", "Stopped", "Starting", "Inspecting"}  # False, and no cause for alarm


@dataclass
class Reconciler:
    kube: Kube
    http: aiohttp.ClientSession
    settings: Settings
    inspections: Inspections
    names: ServedNames
    autoscaler: Autoscaler
    metrics: Metrics
    cordoned_nodes: set[str]

    async def __call__(self, key: Key) -> float | None:
        """Returns the seconds until the next pass, should no event come sooner."""
        result = "error"
        try:
            body = await self.kube.get(MODELS, *key)
            delay = None
            if body is None or "deletionTimestamp" in body["metadata"]:
                self._forget(key)  # owner references do the rest
            else:
                delay = await self._reconcile(body)
            result = "ok"
            return delay
        finally:
            self.metrics.reconciles.labels(result).inc()

    def _forget(self, key: Key) -> None:
        self.autoscaler.forget(key)
        self.names.claimants.pop(key, None)
        self.metrics.forget(key)

    async def _reconcile(self, body: Object) -> float:
        model, now = Model.parse(body), datetime.now(UTC).replace(microsecond=0)
        status = model.status.model_copy(deep=True)
        status.served_names, refused_names = await self.names.settle(body)
        pods = await self.kube.select(PODS, model.key.namespace, f"{MODEL}={model.key.name},{GROUP}")
        groups = observe(filter(model.owns, pods), self.cordoned_nodes, now)
        revisions.select(status, model.revision_name, groups)
        inspection = await self._inspect(model, status, now)
        groups = revisions.time_out(groups, status, model.spec.rollout, now)
        status.desired_replicas = self.autoscaler.replicas(model, proven=status.last_good is not None)
        failures = revisions.learn(status, groups, now)
        await self._collect_reports(status, groups)

        step = rollout.next_step(
            groups,
            status.wanted,
            status.last_good,
            status.desired_replicas,
            stopped=model.spec.stopped,
            allow_downtime=model.spec.rollout.allow_downtime,
            now=now,
        )
        if step.displaces and status.wanted:
            status.wanted.displaced_at = now
        staying = [group for group in groups if group.live and group not in step.retire]
        _summarize(status, model, staying)
        status.conditions = Situation(model, status, staying, inspection, step.blocked, refused_names, now).conditions()

        # The status goes first: no pod may exist whose revision is unrecorded, and no failed one go unexplained.
        children = Children(self.kube, self.settings, model, now)
        if status != model.status:
            body = await self._write(body, status)
            for cause, warning in _news(model.status, status, failures):
                await children.announce(cause, warning)
        self.metrics.statuses[model.key] = status
        self.metrics.restarts.labels(str(model.key)).inc(len(failures))

        for group in groups:
            if group not in staying:
                await children.retire(group)
        if groups or step.start:
            spare = model.spec.rollout.allow_downtime
            await children.ensure_support(rollout.min_available(staying, status.desired_replicas, spare))
        for group in staying:
            if group.ready:
                await children.mark_serving(group)
                if not group.served:
                    self.metrics.start_seconds.labels(str(model.key)).observe((now - group.since).total_seconds())
        for revision in step.start:
            try:
                await children.start(revision)
            except SpecError as error:
                revisions.record_failure(status, revision, Cause(reason=error.reason, message=str(error)), "", now)
                await self._write(body, status)
                return 0

        if inspection or refused_names:
            return _UNSETTLED_SECONDS if groups else _WAITING_SECONDS
        settled = all(group.ready for group in groups) and not (status.wanted and status.wanted.last_failure)
        return _RESYNC_SECONDS * random.uniform(0.8, 1.2) if settled else _UNSETTLED_SECONDS

    async def _inspect(self, model: Model, status: Status, now: datetime) -> Finding | None:
        """Adds the spec's revision to `status`, or says why it cannot yet."""
        if status.current is None:
            outcome = await self.inspections.inspect(model, now)
            if not isinstance(outcome, Revision):
                return outcome
            status.revisions.append(outcome)
        return None

    async def _collect_reports(self, status: Status, groups: list[Group]) -> None:
        for group in groups:
            revision = status.revision(group.revision)
            if group.ready and revision and revision.verification is None:
                try:
                    url = pod_url(group.pods[0]["status"]["podIP"], HTTP_PORT, "/internal/status")
                    # A model's author chooses its image, and must not be able to send the operator elsewhere.
                    async with self.http.get(url, allow_redirects=False) as response:
                        revisions.record_report(revision, await response.json())
                except (aiohttp.ClientError, TimeoutError) as error:
                    log.warning("The leader of group %s gave no report: %r", group.name, error)

    async def _write(self, body: Object, status: Status) -> Object:
        """Fails if the model has changed since it was read; the next pass then starts from the new one."""
        self.metrics.writes.inc()
        return await self.kube.call("PUT", MODELS.path(*Key.of(body)) + "/status", body | {"status": status.to_json()})


def _summarize(status: Status, model: Model, groups: list[Group]) -> None:
    status.observed_generation = model.generation
    status.selector = f"{MODEL}={model.key.name},{ROLE}=leader"
    status.replicas = len(groups)
    status.ready_replicas = sum(group.ready for group in groups)
    shown = status.last_good or status.current
    status.format, status.layout = (shown.format, shown.layout) if shown else (None, None)


def _news(before: Status, after: Status, failures: list[Failure]) -> list[tuple[Cause, bool]]:
    """What is worth an Event, and whether it is a warning. A reason that several conditions share is told once."""

    def is_new(condition: Condition) -> bool:
        old = before.condition(condition.type)
        return condition.status != "Unknown" and (old is None or old.reason != condition.reason)

    news: dict[str, tuple[Cause, bool]] = {}
    for condition in filter(is_new, after.conditions):
        alarming = condition.status == "False" and condition.reason not in _CALM_REASONS
        news[condition.reason] = condition, alarming or condition.reason in ("NameTaken", "Degraded")
    return list((news | {failure.reason: (failure, True) for failure in failures}).values())
