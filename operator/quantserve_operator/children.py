"""Writes what a model owns: its pods, what surrounds them, and its Events."""

from __future__ import annotations

import contextlib
import logging
import secrets
from datetime import datetime
from typing import Any

from quantserve.kube import API_FAILURES, PODS, ApiError, Kind, Kube, Object
from quantserve_operator.builders import support
from quantserve_operator.builders.pods import group_pods
from quantserve_operator.groups import Group, Phase
from quantserve_operator.kinds import BUDGETS, EVENTS, NETWORK_POLICIES, SECRETS, SERVICES
from quantserve_operator.model import SERVING, Key, Model
from quantserve_operator.revisions import QUOTA_EXCEEDED
from quantserve_operator.settings import Settings
from quantserve_operator.spec import SpecError
from quantserve_operator.status import Cause, Revision

log = logging.getLogger(__name__)

_BRIEF_GRACE_SECONDS = 5


class Children:
    def __init__(self, kube: Kube, settings: Settings, model: Model, now: datetime) -> None:
        self._kube = kube
        self._settings = settings
        self._model = model
        self._now = now

    async def start(self, revision: Revision) -> None:
        """Creates a whole group, or none of it. Raises SpecError if its pods are refused."""
        pods = group_pods(self._model, revision, secrets.token_hex(3), self._settings)
        made = []
        try:
            await self._kube.create(SECRETS, support.keys_secret(self._model, self._settings))
            for pod in pods:
                await self._kube.call(
                    "POST", PODS.path(self._model.key.namespace), pod, params={"fieldValidation": "Strict"}
                )
                made.append(pod)
        except ApiError as error:
            for pod in made:
                await self._kube.delete(PODS, *Key.of(pod), grace_seconds=1)
            if error.status not in (400, 403, 422):
                raise
            reason = QUOTA_EXCEEDED if "exceeded quota" in str(error) else "PodRejected"
            raise SpecError(reason, f"The API server refused a pod: {error}") from None
        log.info("%s: started %s", self._model.key, pods[0]["metadata"]["name"])

    async def retire(self, group: Group) -> None:
        """Deleting the pods is all it takes: the gateway stops routing to them, and they drain."""
        broken = group.phase == Phase.FAILED and group.trouble and group.trouble.reason != "Unresponsive"
        has_requests = (group.ready or group.served) and not broken
        for pod in group.pods:
            if "deletionTimestamp" not in pod["metadata"]:
                await self._kube.delete(
                    PODS, *Key.of(pod), grace_seconds=None if has_requests else _BRIEF_GRACE_SECONDS
                )
                log.info("%s: deleted %s", self._model.key, pod["metadata"]["name"])

    async def mark_serving(self, group: Group) -> None:
        """Brings the group under the disruption budget. Sooner, its members would count as spare capacity."""
        for pod in group.pods:
            if SERVING not in pod["metadata"]["labels"]:
                await self._kube.patch(PODS, *Key.of(pod), {"metadata": {"labels": {SERVING: "true"}}})

    async def ensure_support(self, min_available: int) -> None:
        await self._ensure(BUDGETS, support.disruption_budget(self._model, min_available))
        await self._ensure(SERVICES, support.service(self._model))
        if self._settings.network_policies:
            await self._ensure(NETWORK_POLICIES, support.network_policy(self._model))

    async def announce(self, cause: Cause, warning: bool) -> None:
        namespace = self._model.key.namespace
        log.info("%s: %s: %s", self._model.key, cause.reason, cause.message)
        event = {
            "metadata": {"generateName": f"{self._model.prefix}.", "namespace": namespace},
            "involvedObject": self._model.reference | {"namespace": namespace},
            "type": "Warning" if warning else "Normal",
            "reason": cause.reason,
            "message": cause.message,
            "source": {"component": "quantserve-operator"},
            "firstTimestamp": self._now.isoformat(),
            "lastTimestamp": self._now.isoformat(),
            "count": 1,
        }
        with contextlib.suppress(*API_FAILURES):  # the status says the same
            await self._kube.create(EVENTS, event)

    async def _ensure(self, kind: Kind, wanted: Object) -> None:
        found = await self._kube.get(kind, *Key.of(wanted))
        if found is None:
            await self._kube.create(kind, wanted)
        elif not _holds(found["spec"], wanted["spec"]):
            await self._kube.patch(kind, *Key.of(wanted), {"spec": wanted["spec"]})


def _holds(found: Any, wanted: Any) -> bool:
    """Equal, but for fields that the API server added."""
    if isinstance(found, dict) and isinstance(wanted, dict):
        return all(_holds(found.get(name), value) for name, value in wanted.items())
    return found == wanted
