"""Tells which nodes are on their way out, and which pods have a node on its way in."""

from __future__ import annotations

from collections.abc import Iterable

from quantserve.kube import Object

# Cluster Autoscaler and Karpenter tell a pod of its coming node by an Event with one of these reasons.
NODE_ANNOUNCEMENTS = ("TriggeredScaleUp", "Nominated")

_CORDON = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}
_REMOVAL_TAINTS = {
    _CORDON["key"],
    "ToBeDeletedByClusterAutoscaler",
    "karpenter.sh/disrupted",
    "karpenter.sh/disruption",  # before Karpenter 1.0
    "cloud.google.com/impending-node-termination",
}


def removal_taints(node: Object) -> list[Object]:
    spec = node.get("spec", {})
    taints = [taint for taint in spec.get("taints", []) if taint["key"] in _REMOVAL_TAINTS]
    return [*taints, _CORDON] if spec.get("unschedulable") else taints


def must_leave(pod: Object, taints: Iterable[Object]) -> bool:
    """A pod that tolerates the taints stays: its replacement could land on the same node, for ever."""
    tolerations = pod["spec"].get("tolerations", [])
    return any(not any(_tolerates(toleration, taint) for toleration in tolerations) for taint in taints)


def _tolerates(toleration: Object, taint: Object) -> bool:
    if any(toleration.get(part) not in (None, "", taint[part]) for part in ("key", "effect")):
        return False
    return toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", "")
