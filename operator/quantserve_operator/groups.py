"""Turns pods into groups. A group is one replica, and lives and dies as one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import IntEnum

from quantserve.kube import Object
from quantserve_operator import pod_state
from quantserve_operator.builders.overlay import main_container
from quantserve_operator.model import GROUP, REVISION, ROLE, SERVING
from quantserve_operator.status import Cause

# A member that loses its leader exits at once, a moment before the leader has said why.
_LAST_WORDS = timedelta(seconds=10)
_SILENCE = timedelta(seconds=30)
_CORDON = "node.kubernetes.io/unschedulable"


class Phase(IntEnum):
    FAILED = 0
    DRAINING = 1
    PENDING = 2  # some pod has no node
    STARTING = 3
    READY = 4


@dataclass(frozen=True)
class Group:
    name: str
    revision: str
    phase: Phase
    since: datetime  # when it was created or, once every pod has a node, when the last got one
    trouble: Cause | None = None  # why it failed, or why it does not start
    served: bool = False  # it has been ready, and its pods are labelled so
    cordoned: bool = False
    half_placed: bool = False
    pods: list[Object] = field(default_factory=list, compare=False)  # the leader first

    @property
    def live(self) -> bool:
        return self.phase >= Phase.PENDING

    @property
    def ready(self) -> bool:
        return self.phase == Phase.READY


def observe(pods: Iterable[Object], cordoned_nodes: Collection[str], now: datetime) -> list[Group]:
    """The groups, oldest first."""
    by_name = defaultdict(list)
    for pod in sorted(pods, key=lambda pod: pod["metadata"]["labels"][ROLE] != "leader"):
        # A pod on a lost node stays past its deadline for ever, and must not hold up a rollout.
        deadline = pod["metadata"].get("deletionTimestamp")
        if not deadline or now < datetime.fromisoformat(deadline) + _SILENCE:
            by_name[pod["metadata"]["labels"][GROUP]].append(pod)
    groups = [_group(name, members, cordoned_nodes, now) for name, members in by_name.items()]
    return sorted(groups, key=lambda group: (group.since, group.name))


def _group(name: str, pods: list[Object], cordoned_nodes: Collection[str], now: datetime) -> Group:
    served = any(SERVING in pod["metadata"]["labels"] for pod in pods)
    phase, trouble = _phase(pods, served, now)
    return Group(
        name=name,
        revision=pods[0]["metadata"]["labels"][REVISION],
        phase=phase,
        since=pod_state.created(pods[0]) if phase == Phase.PENDING else max(map(pod_state.placed, pods)),
        trouble=trouble,
        served=served,
        cordoned=any(pod["spec"].get("nodeName") in cordoned_nodes and _heeds_cordons(pod) for pod in pods),
        half_placed=phase == Phase.PENDING and any("nodeName" in pod["spec"] for pod in pods),
        pods=pods,
    )


def _phase(pods: list[Object], served: bool, now: datetime) -> tuple[Phase, Cause | None]:
    if any("deletionTimestamp" in pod["metadata"] for pod in pods):
        return Phase.DRAINING, None
    if ended := [pod for pod in pods if pod_state.ending(pod) is not None]:
        if served or ended[0] is pods[0] or all(_finished(pod) < now - _LAST_WORDS for pod in ended):
            causes = [pod_state.cause_of_death(pod) for pod in ended]
            return Phase.FAILED, next((cause for cause in causes if cause.reason == "OutOfMemory"), causes[0])
        return Phase.STARTING, None
    if len(pods) < (size := _size(pods[0])):
        return Phase.FAILED, Cause(reason="PodLost", message=f"Only {len(pods)} of a replica's {size} pods exist.")
    unready = [pod for pod in pods if not pod_state.is_ready(pod)]
    if not unready:
        return Phase.READY, None
    if served and _unready_since(unready[0]) < now - _SILENCE:
        message = f"Pod {unready[0]['metadata']['name']} on {unready[0]['spec']['nodeName']} stopped answering."
        return Phase.FAILED, Cause(reason="Unresponsive", message=message)
    unplaced = [pod for pod in pods if "nodeName" not in pod["spec"]]
    trouble = next(filter(None, (pod_state.obstacle(pod, now) for pod in unplaced or pods)), None)
    return Phase.PENDING if unplaced else Phase.STARTING, trouble


def _size(pod: Object) -> int:
    return next(int(each["value"]) for each in main_container(pod)["env"] if each["name"] == "QUANTSERVE_GROUP_SIZE")


def _finished(pod: Object) -> datetime:
    finished = (pod_state.ending(pod) or {}).get("finishedAt")
    return datetime.fromisoformat(finished) if finished else pod_state.created(pod)


def _unready_since(pod: Object) -> datetime:
    return datetime.fromisoformat(pod_state.condition(pod, "Ready")["lastTransitionTime"])


def _heeds_cordons(pod: Object) -> bool:
    """The replacement of a pod that does not could land on the same node, for ever."""
    return not any(
        each.get("key", _CORDON) == _CORDON and each.get("effect", "NoSchedule") == "NoSchedule"
        for each in pod["spec"].get("tolerations", [])
    )
