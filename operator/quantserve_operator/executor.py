"""Carries out a decision's actions."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from datetime import datetime

from quantserve.kube import API_FAILURES, PODS, ApiError, Kube, Object
from quantserve_operator.cluster import parse_holder, record_entry
from quantserve_operator.decision.actions import (
    Action,
    Announce,
    Apply,
    CountFailure,
    CreateKeys,
    MarkServing,
    RecordName,
    RetireGroup,
    SetAdapters,
    StartGroup,
    StartInspection,
)
from quantserve_operator.decision.observed import Refusal
from quantserve_operator.decision.revisions import QUOTA_EXCEEDED
from quantserve_operator.kinds import CONFIG_MAPS, EVENTS, JOBS, SECRETS, SUPPORT
from quantserve_operator.metrics import Metrics
from quantserve_operator.model import ADAPTERS, SERVING, Key, Model
from quantserve_operator.slots import InspectionSlots
from quantserve_operator.status import Cause

log = logging.getLogger(__name__)

_NAME = "quantserve-operator"
_REFUSALS = ("BadRequest", "Forbidden", "Invalid")  # asking again will not help


class Executor:
    def __init__(self, kube: Kube, names_record: Key, slots: InspectionSlots, metrics: Metrics) -> None:
        self._kube = kube
        self._names_record = names_record
        self._slots = slots
        self._metrics = metrics
        self._recording = asyncio.Lock()

    async def run(self, model: Model, actions: list[Action], now: datetime) -> Refusal | None:
        """Stops at the first failure. One that keeps a group or a Job from starting is returned, for the status."""
        for index, action in enumerate(actions):
            try:
                await self._perform(model, action, now)
            except ApiError as error:
                if error.reason in _REFUSALS and (refusal := _refusal(actions[index:], error)):
                    return refusal
                raise
        return None

    async def _perform(self, model: Model, action: Action, now: datetime) -> None:
        match action:
            case Announce():
                await self._announce(model, action, now)
            case CountFailure():
                self._metrics.restarts.labels(str(model.key)).inc()
            case RetireGroup():
                for pod in action.pods:
                    await self._kube.delete(PODS, *pod, grace_seconds=action.grace_seconds)
                    log.info("%s: deleted %s", model.key, pod.name)
            case Apply():
                await self._kube.apply(SUPPORT[action.body["kind"]], action.body, manager=_NAME)
            case MarkServing():
                for pod in action.pods:
                    await self._kube.patch(PODS, *pod, {"metadata": {"labels": {SERVING: "true"}}})
                self._metrics.start_seconds.labels(str(model.key)).observe(action.start_seconds)
            case SetAdapters():
                await self._kube.patch(PODS, *action.pod, {"metadata": {"annotations": {ADAPTERS: action.text}}})
            case CreateKeys():
                await self._create_keys(action.secret)
            case StartGroup():
                await self._start_group(action.pods)
                log.info("%s: started %s", model.key, action.pods[0]["metadata"]["name"])
            case StartInspection():
                await self._start_inspection(model, action.job, now)
            case RecordName():
                await self._record_name(model, action)

    async def _create_keys(self, secret: Object) -> None:
        try:
            await self._kube.create(SECRETS, secret)
        except ApiError as error:
            # A full quota is reported ahead of "it exists", and the operator may not look. The pod will tell.
            if not _is_over_quota(error):
                raise

    async def _start_group(self, pods: list[Object]) -> None:
        for index, pod in enumerate(pods):
            try:
                await self._kube.create(PODS, pod)
            except API_FAILURES:
                # After a timeout the last one may exist too. What is left here, the next pass finds and retires.
                with contextlib.suppress(*API_FAILURES):
                    for made in pods[: index + 1]:
                        await self._kube.delete(PODS, *Key.of(made), grace_seconds=1)
                raise

    async def _start_inspection(self, model: Model, job: Object, now: datetime) -> None:
        if self._slots.take(Key.of(job), model.key, now):
            try:
                await self._kube.create(JOBS, job)
            except API_FAILURES:
                self._slots.give_back(Key.of(job))
                raise

    async def _record_name(self, model: Model, action: RecordName) -> None:
        """If the entry has changed meanwhile, the watch will show that and wake the model."""
        entry = record_entry(action.name)
        async with self._recording:
            record = await self._kube.call("GET", CONFIG_MAPS.path(*self._names_record))
            if parse_holder(record.get("data", {}).get(entry)) == action.previous:
                await self._kube.patch(CONFIG_MAPS, *self._names_record, {"data": {entry: "/".join(model.key)}})

    async def _announce(self, model: Model, action: Announce, now: datetime) -> None:
        cause, namespace = action.cause, model.key.namespace
        log.info("%s: %s: %s", model.key, cause.reason, cause.message)
        event = {
            "metadata": {"generateName": f"{model.prefix}.", "namespace": namespace},
            "involvedObject": model.reference | {"namespace": namespace},
            "type": "Warning" if action.warning else "Normal",
            "reason": cause.reason,
            "message": cause.message,
            "source": {"component": _NAME},
            "firstTimestamp": now.isoformat(),
            "lastTimestamp": now.isoformat(),
            "count": 1,
        }
        with contextlib.suppress(*API_FAILURES):  # the status says the same
            await self._kube.create(EVENTS, event)


def _is_over_quota(error: ApiError) -> bool:
    return error.reason == "Forbidden" and "exceeded quota" in str(error)


def _refusal(remaining: list[Action], error: ApiError) -> Refusal | None:
    """The first of the `remaining` actions was refused."""
    refused = remaining[0]
    if isinstance(refused, StartInspection):
        cause = Cause(reason="PodRejected", message=f"The API server refused the inspect Job: {error}")
        return Refusal(cause=cause, revision=None)
    if isinstance(refused, StartGroup):
        reason = QUOTA_EXCEEDED if _is_over_quota(error) else "PodRejected"
        cause = Cause(reason=reason, message=f"The API server refused a pod: {error}")
        return Refusal(cause=cause, revision=refused.revision)
    start = next((action for action in remaining if isinstance(action, StartGroup)), None)
    if start and isinstance(refused, Apply | CreateKeys):
        # Never QuotaExceeded, for which a replica would be taken down in vain.
        cause = Cause(reason="SupportRejected", message=f"The API server refused what the pods need: {error}")
        return Refusal(cause=cause, revision=start.revision)
    return None
