"""Lays one pod template over another."""

from __future__ import annotations

import copy
from functools import reduce
from typing import Any

from quantserve.kube import Object

CONTAINER = "worker"

# Entries of these lists replace an earlier one of the same key. Other lists grow.
_KEYS = {
    "env": "name",
    "volumes": "name",
    "volumeMounts": "mountPath",
    "imagePullSecrets": "name",
    "initContainers": "name",
    "resourceClaims": "name",
}


def overlay(*templates: Object) -> Object:
    """Later templates win. Each has at most one container, and those are merged whatever their names."""
    merged = copy.deepcopy(reduce(_merge, templates))
    main_container(merged)["name"] = CONTAINER
    return merged


def main_container(template: Object) -> Object:
    """Of a template. A running pod may have a mesh's container first."""
    return next(iter(template.get("spec", {}).get("containers", [])), {})


def pod_template(container: Object, **spec: Any) -> Object:
    return {"spec": {"containers": [container], **spec}}


def _merge(below: Any, above: Any, field: str = "") -> Any:
    if isinstance(below, dict) and isinstance(above, dict):
        return below | {name: _merge(below.get(name), value, name) for name, value in above.items()}
    if not (isinstance(below, list) and isinstance(above, list)):
        return above
    if field == "containers" and below and above:
        return [_merge(below[0], above[0])]
    if key := _KEYS.get(field):
        return list({entry.get(key): entry for entry in below + above}.values())
    return below + [entry for entry in above if entry not in below]
