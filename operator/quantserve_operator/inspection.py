"""Checks a checkpoint in a Job, before any worker pod exists, and pins what it found as a revision."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from datetime import datetime, timedelta

from quantserve.errors import CheckpointError, Problem
from quantserve.kube import PODS, ApiError, Kube, Object
from quantserve_operator import pod_state
from quantserve_operator.builders import command
from quantserve_operator.builders.pods import inspect_job, worker_image
from quantserve_operator.builders.policy import check_pod_template
from quantserve_operator.conditions import Finding
from quantserve_operator.kinds import CLAIMS, JOBS, NODES
from quantserve_operator.model import ROLE, Key, Model
from quantserve_operator.settings import Settings
from quantserve_operator.spec import SpecError
from quantserve_operator.status import Revision

# A Job keeps others waiting only so long: it may be stuck, or on a long download.
_START_TIME = timedelta(seconds=60)
_TURN = timedelta(minutes=10)
_RUNNING = Finding("Unknown", "Inspecting", "A Job is checking the checkpoint.")
_QUEUED = Finding("Unknown", "Inspecting", "Waiting for other inspections to finish.")


class Inspections:
    def __init__(self, kube: Kube, settings: Settings) -> None:
        self._kube = kube
        self._settings = settings
        self._admission = asyncio.Lock()
        self._waiting: defaultdict[Key | None, set[Key]] = defaultdict(set)  # a Job, or None for a free slot -> models

    def release(self, job: Key) -> set[Key]:
        """The models to look at again, now that `job` has ended."""
        return self._waiting.pop(job, set()) | self._waiting.pop(None, set())

    async def inspect(self, model: Model, now: datetime) -> Revision | Finding:
        """The model's new revision, or why there is none yet."""
        try:
            check_pod_template(model.template, self._settings.allow)
            command.check_extra_args(model.template)
            one_node = await self._check_claims(model)
            summary = await self._summary(model, one_node, now)
            if not isinstance(summary, Finding):
                return pin(model, summary, self._settings, one_node)
        except SpecError as error:
            return Finding("False", error.reason, str(error))
        before = model.status.condition("CheckpointValid")
        second_try = model.status.current_revision == model.revision_name and summary in (_RUNNING, _QUEUED)
        # The cause stands until it is disproved.
        return Finding.against(before) if second_try and before and before.status == "False" else summary

    async def _check_claims(self, model: Model) -> bool:
        """Whether a claim ties all of the model's pods to one node."""
        one_node = False
        for name in command.claims(model.template):
            claim = await self._kube.get(CLAIMS, model.key.namespace, name)
            if claim is None:
                raise SpecError("ClaimNotFound", f"There is no PersistentVolumeClaim {name} in this namespace.")
            modes = claim["spec"]["accessModes"]
            if {"ReadWriteMany", "ReadOnlyMany"} & set(modes):
                continue
            one_node = True
            layout = model.template.parallelism
            pods = model.template.pods_for((layout.tensor or 1) * (layout.pipeline or 1))
            pods *= model.spec.autoscaling.max_replicas if model.spec.autoscaling else model.spec.replicas
            if pods > 1 and ("ReadWriteOnce" not in modes or len(await self._kube.select(NODES)) > 1):
                problem = f"The claim {name} is {modes[0]}, so {pods} pods on several nodes cannot mount it."
                raise SpecError("ClaimNotShared", f"{problem} Use a ReadWriteMany claim.")
        return one_node

    async def _summary(self, model: Model, one_node: bool, now: datetime) -> Object | Finding:
        wanted = inspect_job(model, self._settings, one_node)
        key = Key.of(wanted)
        self._waiting[key].add(model.key)
        job = await self._kube.get(JOBS, *key)
        if job is None:
            return await self._admit(model, wanted, now)
        if "deletionTimestamp" in job["metadata"]:  # it has expired, and its pod goes first
            return _RUNNING

        selector = f"batch.kubernetes.io/controller-uid={job['metadata']['uid']}"
        pod = next(iter(await self._kube.select(PODS, key.namespace, selector)), None)
        if pod is None:
            if has_ended(job) or now - pod_state.created(job) > _START_TIME:
                raise SpecError("InspectionFailed", f"The Job has no pod. See `kubectl describe job {key.name}`.")
        elif "ok" in (summary := pod_state.last_words(pod)):
            return summary
        elif pod_state.ending(pod) is not None:
            raise SpecError("InspectionFailed", pod_state.cause_of_death(pod).message)
        elif obstacle := pod_state.obstacle(pod, now):
            return Finding("Unknown", obstacle.reason, obstacle.message)
        return _RUNNING

    async def _admit(self, model: Model, job: Object, now: datetime) -> Finding:
        async with self._admission:
            busy = [
                Key.of(other)
                for namespace in self._settings.scopes
                for other in await self._kube.select(JOBS, namespace, f"{ROLE}=inspect")
                if _holds_a_slot(other, now)
            ]
            if Key.of(job) in busy:
                return _RUNNING
            if len(busy) >= self._settings.max_inspections:
                self._waiting[None].add(model.key)
                return _QUEUED
            try:
                await self._kube.create(JOBS, job)
            except ApiError as error:
                if error.status not in (400, 403, 422):
                    raise
                raise SpecError("PodRejected", f"The API server refused the inspect Job: {error}") from None
            return _RUNNING


def _holds_a_slot(job: Object, now: datetime) -> bool:
    limit = _TURN if job["status"].get("ready") else _START_TIME
    return not has_ended(job) and now - pod_state.created(job) < limit


def has_ended(job: Object) -> bool:
    status = job.get("status", {})
    return bool(status.get("succeeded") or status.get("failed"))


def pin(model: Model, summary: Object, settings: Settings, one_node: bool) -> Revision:
    """Makes a revision of what `quantserve inspect` reported, or raises its problems."""
    template, problems, layout = model.template, summary["problems"], summary
    codes = [problem["code"] for problem in problems]
    free_layout = template.parallelism.tensor is None and template.parallelism.pipeline is None
    if free_layout and summary.get("smallest_layout") and set(codes) <= {"does_not_fit"}:
        layout = summary["smallest_layout"]
    elif not summary["ok"]:
        error = CheckpointError(Problem(**problem) for problem in problems)
        raise SpecError(error.reason, str(error).replace("\n", " "))

    ranks = layout["tensor"] * layout["pipeline"]
    formats = summary["formats"]
    return Revision(
        name=model.revision_name,
        image=worker_image(template, settings),
        commits={part: commit for part, commit in summary["commits"].items() if commit},
        tensor=layout["tensor"],
        pipeline=layout["pipeline"],
        pods=template.pods_for(ranks),
        format=max(formats, key=formats.get),
        weight_bytes=summary["weight_bytes"] * summary["tensor"] * summary["pipeline"] // ranks,
        warnings=" ".join(warning["message"] for warning in summary["warnings"]) or None,
        one_node=one_node,
        template=template.canonical(),
    )
