"""One pass over one model: observe, decide, write the status, act.

A pass first decides from the watches' copies, and ends there if the model is settled. Otherwise it reads the model
and its pods afresh and decides again, so a late or lost event can delay a pod's start or end but never cause it.
"""

from __future__ import annotations

import asyncio
import contextlib
import random
import secrets
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import aiohttp

from quantserve.kube import MODELS, PODS, ApiError, Kube, Object
from quantserve_operator.builders import adapter_list, command
from quantserve_operator.cluster import Cluster
from quantserve_operator.decision import inspection
from quantserve_operator.decision.actions import Recheck, ScoreTexts, StartGroup
from quantserve_operator.decision.decide import decide
from quantserve_operator.decision.groups import find_groups
from quantserve_operator.decision.observed import AdapterReport, Inspection, Observed, Refusal, Report
from quantserve_operator.executor import Executor
from quantserve_operator.kinds import CLAIMS, CONFIG_MAPS, JOBS
from quantserve_operator.leaders import fetch_report
from quantserve_operator.metrics import Metrics
from quantserve_operator.model import HTTP_PORT, MODEL, Key, Model
from quantserve_operator.scaling import Autoscaler
from quantserve_operator.scoring import Scorer
from quantserve_operator.settings import Settings
from quantserve_operator.spec import SpecError
from quantserve_operator.status import Cause
from quantserve_operator.texts import Texts, built_in_texts, read_config_map

_RESYNC_SECONDS = 120
_MOST_PODS_BY_NAME = 16


@dataclass(kw_only=True)
class Reconciler:
    kube: Kube
    http: aiohttp.ClientSession
    settings: Settings
    cluster: Cluster
    executor: Executor
    autoscaler: Autoscaler
    scorer: Scorer
    metrics: Metrics
    _refusals: dict[Key, Refusal] = field(default_factory=dict)
    _pod_names: dict[Key, set[str]] = field(default_factory=dict)  # read or made by the last pass; the watch may lag
    _adapter_reports: dict[Key, dict[str, list[AdapterReport] | None]] = field(default_factory=dict)  # by group

    async def __call__(self, key: Key) -> float | None:
        """Returns the seconds until the next pass, should no event come sooner."""
        result = "error"
        try:
            delay = _resync() if self._is_settled(key) else await self.pass_afresh(key)
            result = "ok"
            return delay
        finally:
            self.metrics.reconciles.labels(result).inc()

    async def pass_afresh(self, key: Key) -> float | None:
        refusal = self._refusals.pop(key, None)
        body = await self.kube.get(MODELS, *key)
        if body is None or "deletionTimestamp" in body["metadata"]:  # owner references do the rest
            self.autoscaler.forget(key)
            self.metrics.forget(key)
            self.scorer.keep(key, [])
            self._pod_names.pop(key, None)
            self._adapter_reports.pop(key, None)
            return None

        model = Model.parse(body)
        observed = self._observe(body, model, await self._worker_pods(model))
        reports = await self._ask_leaders(observed)
        observed = replace(
            observed,
            inspection=await self._inspection(model, observed.now),
            reports=reports,
            refusal=refusal,
            adapter_reports=self._adapter_reports.get(key, {}),
            adapter_claims=await self._adapter_claims(model),
            texts=await self._texts(model),
            scores=self.scorer.results(key),
            canary_counts=await self.autoscaler.canary_counts(key) if model.status.canary else (),
        )
        status, actions = decide(observed)

        # The status goes first: no pod may exist whose revision is unrecorded, and no failed one go unexplained.
        # The write fails if the model has changed since it was read. The next pass then starts from the new one.
        if status != model.status:
            self.metrics.writes.inc()
            await self.kube.call("PUT", MODELS.path(*key) + "/status", body | {"status": status.to_json()})
        self.metrics.show(key, status)
        self.scorer.keep(key, [action for action in actions if isinstance(action, ScoreTexts)])
        started = [pod for action in actions if isinstance(action, StartGroup) for pod in action.pods]
        self._pod_names[key] = _names([*observed.pods, *started])
        if refusal := await self.executor.run(model, actions, observed.now):
            self._refusals[key] = refusal
            return 0
        return next((action.seconds for action in actions if isinstance(action, Recheck)), _resync())

    def _is_settled(self, key: Key) -> bool:
        body = self.cluster.model(key)
        if body is None or "deletionTimestamp" in body["metadata"] or key in self._refusals:
            return False
        model = Model.parse(body)
        if model.spec.verification.max_regression is not None:  # its texts are not watched
            return False
        if self.metrics.statuses.get(key, model.status) != model.status:  # the watch has yet to show our last write
            return False
        status, actions = decide(self._observe(body, model, self.cluster.pods(model.uid)))
        if actions or status != model.status:
            return False
        self.metrics.show(key, status)
        return True

    def _observe(self, body: Object, model: Model, pods: list[Object]) -> Observed:
        return Observed(
            now=datetime.now(UTC).replace(microsecond=0),
            nonce=secrets.token_hex(8),
            settings=self.settings,
            model=model,
            needed_replicas=self.autoscaler.replicas(model, proven=model.status.last_good is not None),
            pods=pods,
            support=self.cluster.support(model),
            removal_taints=self.cluster.removal_taints(pods),
            pods_awaiting_nodes=self.cluster.pods_awaiting_nodes(pods),
            names=self.cluster.names(body),
            adapter_reports=self._adapter_reports.get(model.key, {}),
        )

    async def _worker_pods(self, model: Model) -> list[Object]:
        """By name where they are few, since for a list the API server goes through every pod of the namespace."""
        namespace = model.key.namespace
        names = _names(self.cluster.pods(model.uid)) | self._pod_names.get(model.key, set())
        if len(names) > _MOST_PODS_BY_NAME:
            pods = await self.kube.select(PODS, namespace, f"{MODEL}={model.key.name}")
        else:
            found = await asyncio.gather(*(self.kube.get(PODS, namespace, name) for name in sorted(names)))
            pods = [pod for pod in found if pod]
        return [pod for pod in pods if model.owns(pod)]

    async def _inspect_pod(self, job: Object) -> Object | None:
        namespace, uid = job["metadata"]["namespace"], job["metadata"]["uid"]
        for pod in self.cluster.pods(uid):
            return await self.kube.get(PODS, *Key.of(pod))
        if not inspection.has_ended(job):
            return None
        pods = await self.kube.select(PODS, namespace, f"batch.kubernetes.io/controller-uid={uid}")
        return next(iter(pods), None)

    async def _inspection(self, model: Model, now: datetime) -> Inspection | None:
        if model.status.current and model.status.current_revision == model.revision_name:
            return None
        namespace, claims = model.key.namespace, {}
        for name in command.claims(model.template):
            if claim := await self.kube.get(CLAIMS, namespace, name):
                claims[name] = claim

        job = pod = None
        with contextlib.suppress(SpecError):  # the decision comes to the same, and reports it
            job_key = Key.of(inspection.job_for(model, self.settings, claims))
            self.cluster.slots.await_verdict(job_key, model.key)
            job = await self.kube.get(JOBS, *job_key)
        if job is not None:
            pod = await self._inspect_pod(job)
        return Inspection(
            claims=claims,
            several_nodes=self.cluster.has_several_nodes,
            job=job,
            pod=pod,
            slot_is_free=job is not None or self.cluster.slots.is_free(now),
        )

    async def _ask_leaders(self, observed: Observed) -> dict[str, Report]:
        """Returns a report of each revision that has made none. With adapters, notes every replica's too."""
        model = observed.model
        unreported = {revision.name for revision in model.status.revisions if revision.verification is None}
        ready = [group for group in find_groups(observed) if group.ready]
        first = {group.revision: group for group in ready if group.revision in unreported}
        asked = ready if model.spec.adapters else list(first.values())
        hosts = [group.pods[0]["status"]["podIP"] for group in asked]
        replies = await asyncio.gather(*(fetch_report(self.http, host, HTTP_PORT) for host in hosts))
        answered = [(group, report) for group, report in zip(asked, replies, strict=True) if report]

        known = self._adapter_reports.pop(model.key, {})  # a missed answer is no news
        if model.spec.adapters:
            known |= {group.name: report.adapters for group, report in answered}
            self._adapter_reports[model.key] = {group.name: known[group.name] for group in ready if group.name in known}
        return {group.revision: report for group, report in answered if group.revision in unreported}

    async def _adapter_claims(self, model: Model) -> list[str]:
        previous = [adapter.previous for adapter in model.status.adapters or [] if adapter.previous]
        names = adapter_list.claims([*model.spec.adapters, *previous])
        claims = [await self.kube.get(CLAIMS, model.key.namespace, name) for name in names]
        return [claim["metadata"]["name"] for claim in claims if claim and adapter_list.is_harmless(claim)]

    async def _texts(self, model: Model) -> Texts | Cause | None:
        verification = model.spec.verification
        if verification.max_regression is None:
            return None
        if verification.texts_from is None:
            return built_in_texts()
        name = verification.texts_from.config_map_name
        try:
            return read_config_map(name, await self.kube.get(CONFIG_MAPS, model.key.namespace, name))
        except ApiError as error:
            if error.reason != "Forbidden":
                raise
            message = f"The operator may not read the ConfigMap {name}. Grant it the chart's rights. {error}"
            return Cause(reason="TextsForbidden", message=message)


def _names(pods: list[Object]) -> set[str]:
    return {pod["metadata"]["name"] for pod in pods}


def _resync() -> float:
    return _RESYNC_SECONDS * random.uniform(0.8, 1.2)
