"""Discovery on Kubernetes: models are QuantModels, and their replicas are the Ready leader pods that they own."""

from __future__ import annotations

import asyncio
import base64
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from quantserve.gateway.discovery import Adapter, Canary, Endpoint, Listing
from quantserve.gateway.key_secrets import SECRETS
from quantserve.gateway.watch import Mirror
from quantserve.gateway.worker_keys import CURRENT, WorkerKeys, key_id_of
from quantserve.kube import MODELS, PODS, Kube, Object

log = logging.getLogger(__name__)

LEADERS = {"labelSelector": "quantserve.dev/role=leader"}
REVISION_LABEL = "quantserve.dev/revision"


@dataclass(frozen=True)
class _Leader:
    owner: str  # its model's uid
    namespace: str
    address: str
    key_id: str
    revision: str


@dataclass(frozen=True)
class _Model:
    listing: Listing  # without its endpoints
    routed_revisions: list[str] | None  # None, from an older operator, means all


class ClusterDiscovery:
    def __init__(self, api: Kube, namespaces: Sequence[str], key_secret: str, watch_seconds: int = 30) -> None:
        """`key_secret` is NAMESPACE/NAME. It is watched, not mounted, so a new key is known before any pod has it."""
        secret_namespace, _, name = key_secret.partition("/")
        only = {"fieldSelector": f"metadata.name={name}"}
        self._secret = Mirror(api, SECRETS.path(secret_namespace), only, _entries, watch_seconds)
        self._secret_name = key_secret
        self._keys = WorkerKeys()
        scopes = namespaces or [""]
        self._models = [Mirror(api, MODELS.path(scope), {}, _model, watch_seconds) for scope in scopes]
        self._leaders = [Mirror(api, PODS.path(scope), LEADERS, _leader, watch_seconds) for scope in scopes]
        self._mirrors: list[Mirror] = [*self._models, *self._leaders, self._secret]

    async def run(self, publish: Callable[[Sequence[Listing]], None]) -> None:
        def on_change() -> None:
            for entries in self._secret.items.values():
                self._keys.update(entries)
            if not all(mirror.synced for mirror in self._mirrors):
                return
            if self._keys.current:
                publish(self._listings())
            else:
                log.error("Waiting for a worker key in the entry `%s` of the Secret %s.", CURRENT, self._secret_name)

        async with asyncio.TaskGroup() as tasks:
            for mirror in self._mirrors:
                tasks.create_task(mirror.run(on_change))

    def age(self) -> float:
        return time.monotonic() - min(mirror.heard_at for mirror in self._mirrors)

    def _listings(self) -> list[Listing]:
        # By namespace too, because a pod can claim any owner.
        owned = defaultdict(list)
        for mirror in self._leaders:
            for uid, leader in mirror.items.items():
                if leader:
                    owned[leader.namespace, leader.owner].append((uid, leader))
        salt_key = self._keys.salt_key
        listings = []
        for models in self._models:
            for uid, model in models.items.items():
                endpoints = self._endpoints(model, owned[model.listing.namespace, uid])
                listings.append(replace(model.listing, endpoints=endpoints, salt_key=salt_key))
        return listings

    def _endpoints(self, model: _Model, leaders: list[tuple[str, _Leader]]) -> tuple[Endpoint, ...]:
        namespace, name = model.listing.namespace, model.listing.name
        return tuple(
            Endpoint(uid, leader.address, self._keys.api_key(leader.key_id, namespace, name), leader.revision)
            for uid, leader in sorted(leaders)
            if model.routed_revisions is None or leader.revision in model.routed_revisions
        )


def _entries(secret: Object) -> dict[str, bytes]:
    return {entry: base64.b64decode(value or "") for entry, value in secret.get("data", {}).items()}


def _model(model: Object) -> _Model:
    return _Model(_listing(model), (model.get("status") or {}).get("routedRevisions"))


def _listing(model: Object) -> Listing:
    metadata, spec, status = model["metadata"], model.get("spec", {}), model.get("status") or {}
    conditions = _conditions(model)
    ready, progress = conditions.get("Ready", {}), conditions.get("Progressing", {})
    stopped = spec.get("replicas") == 0 and "autoscaling" not in spec
    unusable = (
        progress.get("reason") == "RolloutFailed"  # its checkpoint is invalid, or its output wrong
        and progress.get("observedGeneration") == metadata.get("generation")
        and not status.get("lastGoodRevision")
    )
    if stopped:
        state = "it is stopped (replicas: 0)"
    elif ready.get("status") == "False":
        state = f"it is not Ready ({ready.get('reason')})"
    else:
        state = ""
    adapters = {entry["name"]: _adapter(entry) for entry in status.get("adapters") or ()}
    # A name that is held for an adapter which is gone must not lead to the base.
    adapter_names = [name for name in status.get("adapterNames") or () if name in adapters]
    return Listing(
        metadata["name"],
        metadata["namespace"],
        created=int(datetime.fromisoformat(metadata["creationTimestamp"]).timestamp()),
        names=(*(status.get("servedNames") or ()), *adapter_names),
        local_names=(*(spec.get("servedNames") or [metadata["name"]]), *adapters),
        state=state,
        hopeless=stopped or unusable,
        ready=ready.get("status") == "True",
        adapters=adapters,
        canary=_canary(status["canary"]) if status.get("canary") else None,
    )


def _adapter(entry: Object) -> Adapter:
    """After a refused replacement, the previous version is still loaded."""
    if entry.get("state") in ("Refused", "Unsupported") and not entry.get("previous"):
        return Adapter(refusal=entry.get("message") or "See the model's status.")
    return Adapter()


def _canary(entry: Object) -> Canary:
    return Canary(revision=entry["revision"], percent=entry["percent"], started_at=entry["startedAt"])


def _leader(pod: Object) -> _Leader | None:
    metadata, ip = pod["metadata"], pod.get("status", {}).get("podIP")
    ready = _conditions(pod).get("Ready", {}).get("status") == "True"
    ports = [port for container in pod["spec"]["containers"] for port in container.get("ports", ())]
    port = next((port["containerPort"] for port in ports if port.get("name") == "grpc"), None)
    if not (ready and ip and port and metadata.get("ownerReferences")) or metadata.get("deletionTimestamp"):
        return None
    host = f"[{ip}]" if ":" in ip else ip
    return _Leader(
        owner=metadata["ownerReferences"][0]["uid"],
        namespace=metadata["namespace"],
        address=f"{host}:{port}",
        key_id=key_id_of(pod),
        revision=metadata.get("labels", {}).get(REVISION_LABEL, ""),
    )


def _conditions(item: Object) -> dict[str, Object]:
    return {condition["type"]: condition for condition in (item.get("status") or {}).get("conditions") or ()}
