"""Reads a pod's status, and says plainly what is wrong with it."""

from __future__ import annotations

import json
from datetime import datetime, timedelta

from quantserve.kube import Object
from quantserve_operator.builders.overlay import CONTAINER
from quantserve_operator.decision.wording import in_fields
from quantserve_operator.status import Cause

SLOW_START = "PodSlowToStart"
QUEUED = "Queued"
POD_LOST = "PodLost"
OUTAGES = ("HubUnreachable", "StoreUnreachable")

_USUAL_START = timedelta(seconds=90)
_MESSAGE_LENGTH = 1500
_PULL_FAILURES = {"ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"}
_NODE_SHUTDOWNS = {"Terminated", "NodeShutdown", "Preempting"}  # the kubelet's reasons, for no fault of the pod
_NORMAL_WAITS = {"ContainerCreating", "PodInitializing"}


def condition(pod: Object, kind: str) -> Object:
    return next((each for each in pod.get("status", {}).get("conditions", []) if each["type"] == kind), {})


def is_ready(pod: Object) -> bool:
    return condition(pod, "Ready").get("status") == "True"


def ready_changed_at(pod: Object) -> datetime:
    return datetime.fromisoformat(condition(pod, "Ready")["lastTransitionTime"])


def created(body: Object) -> datetime:
    return datetime.fromisoformat(body["metadata"]["creationTimestamp"])


def placed(pod: Object) -> datetime:
    """When it got its node; until then, when it was created."""
    moment = condition(pod, "PodScheduled").get("lastTransitionTime")
    return datetime.fromisoformat(moment) if moment and "nodeName" in pod["spec"] else created(pod)


def ending(pod: Object) -> Object | None:
    """How the pod ended, as a container's `terminated` state; None while it may still run."""
    status = pod.get("status", {})
    failed = status.get("phase") == "Failed"
    # The kubelet evicted or refused it. A deadline is how the operator stops an inspection's sidecar.
    if failed and status.get("reason", "DeadlineExceeded") != "DeadlineExceeded":
        return {"reason": status["reason"], "message": status.get("message", "")}
    # Nothing restarts a crashed sidecar, unless it is a native one: an init container.
    containers = _containers(pod) if failed else status.get("containerStatuses", [])
    for container in sorted(containers, key=lambda container: container["name"] != CONTAINER):
        terminated = container.get("state", {}).get("terminated")
        if terminated and (container["name"] == CONTAINER or terminated["exitCode"]):
            return terminated | {"container": container["name"]}
    return {} if failed else None


def termination_message(pod: Object) -> Object:
    """The JSON object that `serve` or `inspect` left in the termination log, or an empty one."""
    try:
        words = json.loads((ending(pod) or {}).get("message", ""))
    except ValueError:
        return {}
    return words if isinstance(words, dict) else {}


def cause_of_death(pod: Object) -> Cause:
    name, ended, words = pod["metadata"]["name"], ending(pod) or {}, termination_message(pod)
    if ended.get("reason") == "OOMKilled":
        advice = "Raise its memory limit in podTemplate, or use more pods."
        return Cause(reason="OutOfMemory", message=f"Pod {name} ran out of memory and was killed. {advice}")
    if ended.get("reason") in _NODE_SHUTDOWNS:
        return Cause(reason=POD_LOST, message=f"Pod {name} was ended by its node. {ended.get('message', '')}".strip())
    if "reason" in words and "message" in words:
        message = in_fields(str(words["message"])[:_MESSAGE_LENGTH])
        return Cause(reason=str(words["reason"]), message=f"Pod {name}: {message}")
    if ended.get("container", CONTAINER) != CONTAINER:
        name = f"{name}'s container {ended['container']}"
    how = f"exited with code {ended['exitCode']}" if "exitCode" in ended else f"failed ({ended.get('reason')})"
    return Cause(reason="PodFailed", message=f"Pod {name} {how}. {ended.get('message', '')[-_MESSAGE_LENGTH:]}".strip())


def obstacle(pod: Object, now: datetime) -> Cause | None:
    """What keeps a pod from starting, if it is more than time."""
    name = pod["metadata"]["name"]
    if (scheduled := condition(pod, "PodScheduled")).get("reason") == "Unschedulable":
        why = scheduled.get("message", "").partition(" preemption:")[0]
        if "Insufficient nvidia.com/gpu" in why:  # the default, which the author may never have chosen
            why += " On a cluster without GPUs, set accelerator.type: CPU."
        return Cause(reason="Unschedulable", message=f"No node can take pod {name}: {why}")
    if scheduled.get("reason") == "SchedulingGated":
        gates = ", ".join(gate["name"] for gate in pod["spec"].get("schedulingGates", []))
        return Cause(reason=QUEUED, message=f"Pod {name} waits to be admitted by {gates or 'its queue'}.")
    for container in _containers(pod):
        waiting = container.get("state", {}).get("waiting", {})
        if waiting.get("reason") in _PULL_FAILURES:
            advice = "Check the image's name and the pull secrets."
            return Cause(reason="ImagePullFailed", message=f"Pod {name} cannot pull {container['image']}. {advice}")
        if waiting.get("reason", "PodInitializing") not in _NORMAL_WAITS:
            return Cause(reason="PodCannotStart", message=f"Pod {name} cannot start: {waiting.get('message')}")
    if condition(pod, "PodReadyToStartContainers").get("status") == "False" and now - placed(pod) > _USUAL_START:
        message = f"Pod {name} cannot mount a volume, or is still pulling its image. See `kubectl describe pod {name}`."
        return Cause(reason=SLOW_START, message=message)
    return None


def _containers(pod: Object) -> list[Object]:
    status = pod.get("status", {})
    return status.get("containerStatuses", []) + status.get("initContainerStatuses", [])
