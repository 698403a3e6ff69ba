"""What the operator knows of the cluster. Each look-up is by an index, and each change wakes only those concerned."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial

from quantserve.kube import MODELS, PODS, Kube, Object
from quantserve_operator.decision import inspection, nodes
from quantserve_operator.decision.served_names import Claimant, Name
from quantserve_operator.kinds import CONFIG_MAPS, EVENTS, JOBS, NETWORK_POLICIES, NODES, SUPPORT
from quantserve_operator.model import MODEL, RESTARTED_AT, ROLE, Key, Model
from quantserve_operator.settings import Settings
from quantserve_operator.slots import InspectionSlots
from quantserve_operator.store import Store


class Cluster:
    def __init__(
        self, kube: Kube, settings: Settings, wake: Callable[[Key], None], stop_sidecars: Callable[[Key], None]
    ) -> None:
        """`wake` takes a model, and `stop_sidecars` an inspect Job's pod."""
        self._wake = wake
        self._stop_sidecars = stop_sidecars
        self._holders: dict[str, str] = {}  # the record of served names
        self._is_listed = False
        self.model_keys: set[Key] = set()

        scoped = partial(Store, kube, scopes=settings.scopes)
        self._models = scoped(MODELS, tags=_model_tags, on_change=self._on_model)
        self._pods = scoped(PODS, query={"labelSelector": ROLE}, tags=_pod_tags, on_change=self._on_pod)
        self._jobs = scoped(JOBS, query={"labelSelector": f"{ROLE}=inspect"}, tags=_job_tags, on_change=self._on_job)
        self._support = {
            name: scoped(kind, query={"labelSelector": MODEL}, tags=_owners, on_change=self._on_support)
            for name, kind in SUPPORT.items()
            if settings.network_policies or kind != NETWORK_POLICIES
        }
        self._announcements = [
            scoped(EVENTS, query={"fieldSelector": f"reason={reason}"}, keep=_subject, tags=dict.values)
            for reason in nodes.NODE_ANNOUNCEMENTS
        ]
        self._nodes = Store(kube, NODES, [None], keep=_node, tags=lambda node: [node["name"]], on_change=self._on_node)
        record = Store(
            kube,
            CONFIG_MAPS,
            [settings.namespace],
            query={"fieldSelector": f"metadata.name={settings.names_config_map}"},
            keep=lambda body: {"data": body.get("data", {})},
            on_change=self._on_record,
        )
        self._stores = [self._models, self._pods, self._jobs, self._nodes, record]
        self._stores += [*self._support.values(), *self._announcements]
        self.slots = InspectionSlots(settings.max_inspections, lambda: self._jobs.find("unfinished"), wake)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for store in self._stores:
                tasks.create_task(store.run())

    async def listed(self) -> None:
        for store in self._stores:
            await store.listed()
        self._is_listed = True

    @property
    def age(self) -> float:
        return max(store.age for store in self._stores)

    @property
    def has_several_nodes(self) -> bool:
        return len(self._nodes) > 1

    def model(self, key: Key) -> Object | None:
        return next(iter(self._models.find(str(key))), None)

    def pods(self, owner_uid: str) -> list[Object]:
        return self._pods.find(("owner", owner_uid))

    def support(self, model: Model) -> list[Object]:
        return [body | {"kind": kind} for kind, store in self._support.items() for body in store.find(model.uid)]

    def removal_taints(self, pods: Iterable[Object]) -> dict[str, list[Object]]:
        names = {pod["spec"].get("nodeName") for pod in pods}
        return {node["name"]: node["taints"] for name in names for node in self._nodes.find(name)}

    def pods_awaiting_nodes(self, pods: Iterable[Object]) -> set[str]:
        uids = [pod["metadata"]["uid"] for pod in pods]
        return {uid for uid in uids if any(uid in store for store in self._announcements)}

    def names(self, model: Object) -> list[Name]:
        own, names = Claimant.of(model), []
        for name in own.names:
            entry = record_entry(name)
            recorded = parse_holder(self._holders.get(entry))
            rivals = self._claimants(entry, recorded.namespace if recorded else None)
            claimants = [own, *(rival for rival in rivals if rival.key != own.key)]
            names.append(Name(name=name, recorded=recorded, claimants=claimants))
        return names

    def _claimants(self, entry: str, namespace: str | None) -> list[Claimant]:
        return [Claimant.of(model) for model in self._models.find((entry, namespace))]

    def _on_model(self, before: Object | None, after: Object | None) -> None:
        versions = [body for body in (before, after) if body]
        key = Key.of(versions[0])
        if str(key) in self._models:
            self.model_keys.add(key)
        else:
            self.model_keys.discard(key)
        if not (before and after) or _inputs(before) != _inputs(after):
            self._wake(key)
        claims = set(map(Claimant.of, versions))
        if len(versions) == 1 or len(claims) > 1:
            for entry in {record_entry(name) for claim in claims for name in claim.names}:
                # While nobody holds a name, claimants of every namespace compete for it.
                self._wake_claimants(entry, key.namespace if entry in self._holders else None)

    def _on_record(self, before: Object | None, after: Object | None) -> None:
        old, self._holders = self._holders, after["data"] if after else {}
        for entry in {entry for entry, _ in old.items() ^ self._holders.items()}:
            self._wake_claimants(entry, None)

    def _wake_claimants(self, entry: str, namespace: str | None) -> None:
        if not self._is_listed:  # every model is due anyway
            return
        for model in self._models.find((entry, namespace)):
            self._wake(Key.of(model))

    def _on_pod(self, before: Object | None, after: Object | None) -> None:
        if after and after["metadata"]["labels"][ROLE] == "inspect":
            if inspection.is_held_by_a_sidecar(after):
                self._stop_sidecars(Key.of(after))
        else:
            self._wake_owner(after or before)

    def _on_job(self, before: Object | None, after: Object | None) -> None:
        if after:
            self.slots.saw(Key.of(after), ended=inspection.has_ended(after))
        elif before:
            self.slots.saw(Key.of(before), ended=True)

    def _on_support(self, before: Object | None, after: Object | None) -> None:
        if not (before and after) or before["spec"] != after["spec"]:
            self._wake_owner(after or before)

    def _on_node(self, before: Object | None, after: Object | None) -> None:
        for node in filter(None, (before, after)):
            for pod in self._pods.find(("node", node["name"])):
                self._wake_owner(pod)

    def _wake_owner(self, child: Object | None) -> None:
        if child and (name := child["metadata"]["labels"].get(MODEL)):
            self._wake(Key(child["metadata"]["namespace"], name))


def record_entry(name: str) -> str:
    """A ConfigMap's keys allow few characters, and no two names may share one."""
    return re.sub(r"[_/:]|(?<=\.)\.", lambda match: f"_{ord(match[0]):x}", name)


def parse_holder(entry: str | None) -> Key | None:
    return None if entry is None else Key(*entry.partition("/")[::2])


def _inputs(model: Object) -> tuple[object, ...]:
    """What a pass depends on. The rest of the status is the operator's own writing."""
    metadata = model["metadata"]
    observed = model.get("status", {}).get("observedGeneration")
    return metadata["generation"], metadata.get("annotations", {}).get(RESTARTED_AT), observed


def _model_tags(model: Object) -> Iterator[Hashable]:
    key = Key.of(model)
    yield str(key)
    for entry in map(record_entry, Claimant.of(model).names):
        yield from ((entry, None), (entry, key.namespace))


def _pod_tags(pod: Object) -> Iterator[Hashable]:
    yield from (("owner", uid) for uid in _owners(pod))
    yield "node", pod["spec"].get("nodeName")


def _job_tags(job: Object) -> list[str]:
    return [] if inspection.has_ended(job) else ["unfinished"]


def _owners(child: Object) -> list[str]:
    return [owner["uid"] for owner in child["metadata"].get("ownerReferences", [])]


def _subject(event: Object) -> Object:
    return {"uid": event["involvedObject"].get("uid")}


def _node(node: Object) -> Object:
    return {"name": node["metadata"]["name"], "taints": nodes.removal_taints(node)}
