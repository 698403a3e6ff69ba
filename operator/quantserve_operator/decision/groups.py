"""Turns pods into groups. A group is one replica, and lives and dies as one."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import IntEnum

from quantserve.kube import Object
from quantserve_operator.builders.overlay import CONTAINER
from quantserve_operator.builders.support import keys_secret_name
from quantserve_operator.decision import nodes, pod_state
from quantserve_operator.decision.observed import Observed
from quantserve_operator.model import GROUP, MODEL, REVISION, ROLE, SERVING
from quantserve_operator.status import Cause

WAITING_FOR_NODE = "WaitingForNode"
KEYS_MISSING = "KeysMissing"
ROOM_IS_COMING = (WAITING_FOR_NODE, pod_state.QUEUED)

# A member that loses its leader exits at once, a moment before the leader has said why.
_LEADER_EXIT = timedelta(seconds=10)
_SILENCE = timedelta(seconds=30)
_NODE_ARRIVAL = timedelta(minutes=15)  # after which both autoscalers give a node up
# The other pods of a group die of losing the pod that had one of these.
_ROOT_CAUSES = ("OutOfMemory", *pod_state.OUTAGES, pod_state.POD_LOST)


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
    since: datetime  # when the last of its pods was created or got a node
    trouble: Cause | None = None  # why it failed, or why it does not start
    served: bool = False  # it has been ready, and its pods are labelled so
    cordoned: bool = False  # one of its nodes is cordoned, or tainted for removal
    has_old_key: bool = False  # the worker key has been rotated since it started
    half_placed: bool = False
    pods: list[Object] = field(default_factory=list, compare=False)  # the leader first

    @property
    def live(self) -> bool:
        return self.phase >= Phase.PENDING

    @property
    def ready(self) -> bool:
        return self.phase == Phase.READY

    @property
    def awaits_room(self) -> bool:
        """That an autoscaler or a queue has promised."""
        return self.trouble is not None and self.trouble.reason in ROOM_IS_COMING

    def can_stay_as(self, revision: str) -> bool:
        return self.revision == revision and not self.cordoned and not self.has_old_key


def find_groups(observed: Observed) -> list[Group]:
    """Oldest first."""
    by_name = defaultdict(list)
    # A pod whose labels were taken off, as when somebody sets it aside to debug it, is no longer a member.
    pods = [pod for pod in observed.pods if {GROUP, MODEL, REVISION, ROLE} <= pod["metadata"].get("labels", {}).keys()]
    for pod in sorted(pods, key=lambda pod: pod["metadata"]["labels"][ROLE] != "leader"):
        # A pod on a lost node stays past its deadline for ever, and must not hold up a rollout.
        deadline = pod["metadata"].get("deletionTimestamp")
        if not deadline or observed.now < datetime.fromisoformat(deadline) + _SILENCE:
            by_name[pod["metadata"]["labels"][GROUP]].append(pod)
    groups = [_group(name, members, observed) for name, members in by_name.items()]
    return sorted(groups, key=lambda group: (group.since, group.name))


def _group(name: str, pods: list[Object], observed: Observed) -> Group:
    served = any(SERVING in pod["metadata"]["labels"] for pod in pods)
    since = max(map(pod_state.placed, pods))
    phase, trouble = _phase(pods, served, observed.now)
    keys = _variable(pods[0], "QUANTSERVE_API_KEY")["valueFrom"]["secretKeyRef"]["name"]
    if phase == Phase.PENDING and observed.now - since < _NODE_ARRIVAL:
        trouble = _node_on_its_way(pods, observed) or trouble
    elif phase == Phase.STARTING and trouble and f'secret "{keys}" not found' in trouble.message:
        message = f"The Secret {keys} could not be made. See whether a ResourceQuota has room for one more Secret."
        trouble = Cause(reason=KEYS_MISSING, message=message)
    taints = observed.removal_taints
    return Group(
        name=name,
        revision=pods[0]["metadata"]["labels"][REVISION],
        phase=phase,
        since=since,
        trouble=trouble,
        served=served,
        cordoned=any(nodes.must_leave(pod, taints.get(pod["spec"].get("nodeName"), ())) for pod in pods),
        has_old_key=keys != keys_secret_name(observed.model, observed.settings),
        half_placed=phase == Phase.PENDING and any("nodeName" in pod["spec"] for pod in pods),
        pods=pods,
    )


def _phase(pods: list[Object], served: bool, now: datetime) -> tuple[Phase, Cause | None]:
    if any("deletionTimestamp" in pod["metadata"] for pod in pods):
        return Phase.DRAINING, None
    if ended := [pod for pod in pods if pod_state.ending(pod) is not None]:
        if served or ended[0] is pods[0] or all(_finished(pod) < now - _LEADER_EXIT for pod in ended):
            causes = [pod_state.cause_of_death(pod) for pod in ended]
            return Phase.FAILED, next((cause for cause in causes if cause.reason in _ROOT_CAUSES), causes[0])
        return Phase.STARTING, None
    if len(pods) < (size := int(_variable(pods[0], "QUANTSERVE_GROUP_SIZE")["value"])):
        message = f"Only {len(pods)} of a replica's {size} pods exist."
        return Phase.FAILED, Cause(reason=pod_state.POD_LOST, message=message)
    unready = [pod for pod in pods if not pod_state.is_ready(pod)]
    if not unready:
        return Phase.READY, None
    if served and pod_state.ready_changed_at(unready[0]) < now - _SILENCE:
        message = f"Pod {unready[0]['metadata']['name']} on {unready[0]['spec']['nodeName']} stopped answering."
        return Phase.FAILED, Cause(reason="Unresponsive", message=message)
    unplaced = [pod for pod in pods if "nodeName" not in pod["spec"]]
    trouble = next(filter(None, (pod_state.obstacle(pod, now) for pod in unplaced or pods)), None)
    return Phase.PENDING if unplaced else Phase.STARTING, trouble


def _node_on_its_way(pods: list[Object], observed: Observed) -> Cause | None:
    for pod in pods:
        if "nodeName" not in pod["spec"] and pod["metadata"]["uid"] in observed.pods_awaiting_nodes:
            message = f"An autoscaler is adding a node for pod {pod['metadata']['name']}."
            return Cause(reason=WAITING_FOR_NODE, message=message)
    return None


def _variable(pod: Object, name: str) -> Object:
    """Of the worker's container, wherever a mesh has put it."""
    worker = next(container for container in pod["spec"]["containers"] if container["name"] == CONTAINER)
    return next(variable for variable in worker["env"] if variable["name"] == name)


def _finished(pod: Object) -> datetime:
    finished = (pod_state.ending(pod) or {}).get("finishedAt")
    return datetime.fromisoformat(finished) if finished else pod_state.created(pod)
