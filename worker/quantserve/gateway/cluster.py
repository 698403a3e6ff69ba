"""Discovery on Kubernetes: models are QuantModels, and their replicas are the Ready leader pods that they own."""

from __future__ import annotations

import asyncio
import hmac
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from quantserve.gateway.discovery import Endpoint, Listing
from quantserve.gateway.watch import Mirror
from quantserve.kube import MODELS, PODS, Kube, Object

LEADERS = {"labelSelector": "quantserve.dev/role=leader"}


@dataclass(frozen=True)
class _Leader:
    owner: str  # its model's uid
    namespace: str
    address: str


class ClusterDiscovery:
    def __init__(self, api: Kube, namespaces: Sequence[str], worker_key: str, watch_seconds: int = 30) -> None:
        scopes = namespaces or [""]
        self._models = [Mirror(api, MODELS.path(scope), {}, _listing, watch_seconds) for scope in scopes]
        self._leaders = [Mirror(api, PODS.path(scope), LEADERS, _leader, watch_seconds) for scope in scopes]
        self._mirrors: list[Mirror] = [*self._models, *self._leaders]
        self._worker_key = worker_key.encode()

    async def run(self, publish: Callable[[Sequence[Listing]], None]) -> None:
        def on_change() -> None:
            if all(mirror.synced for mirror in self._mirrors):
                publish(self._listings())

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
                    owned[leader.namespace, leader.owner].append((uid, leader.address))
        return [
            replace(listing, endpoints=self._endpoints(listing, owned[listing.namespace, uid]))
            for mirror in self._models
            for uid, listing in mirror.items.items()
        ]

    def _endpoints(self, listing: Listing, leaders: list[tuple[str, str]]) -> tuple[Endpoint, ...]:
        # Each model has its own key, so the author of one cannot call another's pods.
        key = hmac.new(self._worker_key, f"{listing.namespace}/{listing.name}".encode(), "sha256").hexdigest()
        return tuple(Endpoint(uid, address, key) for uid, address in sorted(leaders))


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
    return Listing(
        metadata["name"],
        metadata["namespace"],
        created=int(datetime.fromisoformat(metadata["creationTimestamp"]).timestamp()),
        names=tuple(status.get("servedNames") or ()),
        local_names=tuple(spec.get("servedNames") or ()),
        state=state,
        hopeless=stopped or unusable,
    )


def _leader(pod: Object) -> _Leader | None:
    metadata, ip = pod["metadata"], pod.get("status", {}).get("podIP")
    ready = _conditions(pod).get("Ready", {}).get("status") == "True"
    ports = [port for container in pod["spec"]["containers"] for port in container.get("ports", ())]
    port = next((port["containerPort"] for port in ports if port.get("name") == "grpc"), None)
    if not (ready and ip and port and metadata.get("ownerReferences")) or metadata.get("deletionTimestamp"):
        return None
    host = f"[{ip}]" if ":" in ip else ip
    return _Leader(metadata["ownerReferences"][0]["uid"], metadata["namespace"], f"{host}:{port}")


def _conditions(item: Object) -> dict[str, Object]:
    return {condition["type"]: condition for condition in (item.get("status") or {}).get("conditions") or ()}
