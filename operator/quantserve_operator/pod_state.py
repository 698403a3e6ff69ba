"""Reads a pod's status, and says plainly what is wrong with it."""

from __future__ import annotations

import json
from datetime import datetime, timedelta

from quantserve.kube import Object
from quantserve_operator.builders.overlay import CONTAINER
from quantserve_operator.status import Cause

SLOW_START = "PodSlowToStart"

_USUAL_START = timedelta(seconds=90)
_MESSAGE_LENGTH = 1500
_PULL_FAILURES = {"ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"}
_NORMAL_WAITS = {"ContainerCreating", "PodInitializing"}


def condition(pod: Object, kind: str) -> Object:
    return next((each for each in pod.get("status", {}).get("conditions", []) if each["type"] == kind), {})


def is_ready(pod: Object) -> bool:
    return condition(pod, "Ready").get("status") == "True"


def created(body: Object) -> datetime:
    return datetime.fromisoformat(body["metadata"]["creationTimestamp"])


def placed(pod: Object) -> datetime:
    moment = condition(pod, "PodScheduled").get("lastTransitionTime")
    return datetime.fromisoformat(moment) if moment else created(pod)


def ending(pod: Object) -> Object | None:
    """How the pod ended, as a container's `terminated` state; None while it may still run."""
    status = pod.get("status", {})
    failed = status.get("phase") == "Failed"
    if failed and status.get("reason"):  # the kubelet evicted or refused it
        return {"reason": status["reason"], "message": status.get("message", "")}
    for container in _containers(pod):
        terminated = container.get("state", {}).get("terminated")
        if terminated and (container["name"] == CONTAINER or (failed and terminated["exitCode"])):
            return terminated
    return {} if failed else None


def last_words(pod: Object) -> Object:
    """The JSON object that `serve` or `inspect` left in the termination log, or an empty one."""
    try:
        words = json.loads((ending(pod) or {}).get("message", ""))
    except ValueError:
        return {}
    return words if isinstance(words, dict) else {}


def cause_of_death(pod: Object) -> Cause:
    name, ended, words = pod["metadata"]["name"], ending(pod) or {}, last_words(pod)
    if ended.get("reason") == "OOMKilled":
        advice = "Raise its memory limit in podTemplate, or use more pods."
        return Cause(reason="OutOfMemory", message=f"Pod {name} ran out of memory and was killed. {advice}")
    if "reason" in words and "message" in words:
        return Cause(reason=str(words["reason"]), message=f"Pod {name}: {words['message']}"[:_MESSAGE_LENGTH])
    how = f"exited with code {ended['exitCode']}" if "exitCode" in ended else f"failed ({ended.get('reason')})"
    return Cause(reason="PodFailed", message=f"Pod {name} {how}. {ended.get('message', '')[-_MESSAGE_LENGTH:]}".strip())


def obstacle(pod: Object, now: datetime) -> Cause | None:
    """What keeps a pod from starting, if it is more than time."""
    name = pod["metadata"]["name"]
    if (scheduled := condition(pod, "PodScheduled")).get("reason") == "Unschedulable":
        why = scheduled.get("message", "").partition(" preemption:")[0]
        return Cause(reason="Unschedulable", message=f"No node can take pod {name}: {why}")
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
