"""kopf's part: it watches, and its events only wake the models concerned.

Event handlers leave no finalizer or annotation on what they watch, so nothing is stranded when the operator is gone.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from typing import Any, cast

import kopf

from quantserve.kube import API_FAILURES, MODELS, PODS, Kind, Object
from quantserve_operator.inspection import has_ended
from quantserve_operator.kinds import JOBS, NODES
from quantserve_operator.model import MODEL, RESTARTED_AT, ROLE, Key
from quantserve_operator.reconcile import Reconciler
from quantserve_operator.served_names import Claimant

log = logging.getLogger(__name__)

_AUDIT_SECONDS = 20
_RETRY_SECONDS = 3


class Watcher:
    def __init__(self, reconciler: Reconciler, wake: Callable[[Key], None]) -> None:
        self._reconciler = reconciler
        self._wake = wake
        self.listening = False  # kopf runs, and has delivered an event
        self._seen: dict[Key, tuple[str, int, str | None]] = {}

    async def watch(self) -> None:
        """Returns on SIGTERM. Should kopf end in an error, it is started again."""
        namespaces = self._reconciler.settings.watch_namespaces
        while True:
            try:
                # kopf looks for the CRD only once, and a new one takes a moment to be served.
                await self._learn_cluster()
                await kopf.operator(
                    registry=self._registry(),
                    settings=_kopf_settings(),
                    standalone=True,
                    identity=cast(Any, "quantserve"),  # the default needs an entry in /etc/passwd
                    clusterwide=not namespaces,
                    namespaces=namespaces,
                )
                return
            except Exception as error:
                self.listening = False
                log.warning("Watching failed, and will start again: %r", error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def audit(self) -> None:
        """Proves that events arrive by comparing them with a listing, and makes up for those that did not."""
        while True:
            await asyncio.sleep(_AUDIT_SECONDS)
            try:
                models = await self._list_models()
            except API_FAILURES as error:
                log.warning("Cannot list models: %r", error)
                continue
            missed = [Key.of(model) for model in models if self._seen.get(Key.of(model)) != _version(model)]
            for key in missed:
                self._wake(key)
            if self.listening and not missed:
                self._reconciler.metrics.watch_confirmed = time.monotonic()

    async def _list_models(self) -> list[Object]:
        kube, scopes = self._reconciler.kube, self._reconciler.settings.scopes
        return [model for namespace in scopes for model in await kube.select(MODELS, namespace)]

    async def _learn_cluster(self) -> None:
        """What a pass must know of other objects: every claimant of a name, and every cordon."""
        for node in await self._reconciler.kube.select(NODES):
            self._on_node(node, gone=False)
        self._reconciler.names.claimants = {Key.of(model): Claimant.of(model) for model in await self._list_models()}

    def _on_model(self, model: Object, gone: bool) -> None:
        key = Key.of(model)
        if gone:
            self._seen.pop(key, None)
        elif self._seen.get(key) == _version(model):
            return  # only its status changed
        else:
            self._seen[key] = _version(model)
            self._reconciler.names.claimants[key] = Claimant.of(model)
        self._wake(key)

    def _on_pod(self, pod: Object, gone: bool) -> None:
        self._wake(Key(pod["metadata"]["namespace"], pod["metadata"]["labels"][MODEL]))

    def _on_job(self, job: Object, gone: bool) -> None:
        if gone or has_ended(job):
            for key in self._reconciler.inspections.release(Key.of(job)):
                self._wake(key)

    def _on_node(self, node: Object, gone: bool) -> None:
        name, cordoned = node["metadata"]["name"], self._reconciler.cordoned_nodes
        if (not gone and node["spec"].get("unschedulable", False)) != (name in cordoned):
            cordoned ^= {name}
            for key, status in self._reconciler.metrics.statuses.items():
                if status.replicas:
                    self._wake(key)

    def _registry(self) -> kopf.OperatorRegistry:
        registry = kopf.OperatorRegistry()
        kopf.on.login(registry=registry)(kopf.login_via_client)

        def on(kind: Kind, handle: Callable[[Object, bool], None]) -> None:
            async def handler(event: Any, **_: Any) -> None:
                self.listening = True
                handle(event["object"], event["type"] == "DELETED")

            kopf.on.event(kind.api_version, kind.plural, id=kind.plural, registry=registry)(handler)

        on(MODELS, self._on_model)
        on(PODS, self._on_pod)
        on(JOBS, self._on_job)
        on(NODES, self._on_node)
        return registry


def _version(model: Object) -> tuple[str, int, str | None]:
    metadata = model["metadata"]
    return metadata["uid"], metadata["generation"], metadata.get("annotations", {}).get(RESTARTED_AT)


def _kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.scanning.disabled = True  # needs no right to list CRDs or namespaces
    settings.posting.enabled = False
    settings.watching.label_selectors[PODS.api_version, PODS.plural] = MODEL
    settings.watching.label_selectors[JOBS.api_version, JOBS.plural] = f"{ROLE}=inspect"
    settings.watching.connect_timeout = 10
    settings.watching.server_timeout = 240
    settings.watching.client_timeout = 270
    # For ever: once kopf gives up on a request, it can hang while it shuts down.
    settings.networking.error_backoffs = itertools.repeat(_RETRY_SECONDS)
    return settings
