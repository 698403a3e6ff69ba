"""How a leader learns of its adapters: an annotation, which the kubelet keeps current in a file."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping

from quantserve.kube import Object
from quantserve_operator.builders.command import claim_path, locate
from quantserve_operator.builders.overlay import pod_template
from quantserve_operator.model import ADAPTERS
from quantserve_operator.spec import Adapter
from quantserve_operator.status import AdapterVersion

_FOLDER = "/etc/quantserve-adapters"
_FILE = "adapters.json"
_VOLUME = "quantserve-adapters"


def text(versions: Mapping[str, AdapterVersion | None]) -> str:
    entries = []
    for name, each in sorted(versions.items()):
        if each is not None:
            entry = {"name": name, "id": each.id, "source": locate(each.source)}
            optional = {"revision": each.revision, "version": each.version}
            entries.append(entry | {key: value for key, value in optional.items() if value})
    return json.dumps({"adapters": entries}, separators=(",", ":"), ensure_ascii=False)


def ids(leader: Object) -> dict[str, str] | None:
    """By name. None for a pod that an older operator made."""
    annotation = leader["metadata"].get("annotations", {}).get(ADAPTERS)
    if annotation is None:
        return None
    try:
        return {entry["name"]: entry["id"] for entry in json.loads(annotation)["adapters"]}
    except (ValueError, LookupError, TypeError):  # somebody edited it, and it will be written anew
        return {}


def leader_layer(listed: str) -> Object:
    """A variable and not a flag, since the image may be of a release that would refuse the flag."""
    item = {"path": _FILE, "fieldRef": {"fieldPath": f"metadata.annotations['{ADAPTERS}']"}}
    container = {
        "env": [{"name": "QUANTSERVE_ADAPTERS_FILE", "value": f"{_FOLDER}/{_FILE}"}],
        "volumeMounts": [{"name": _VOLUME, "mountPath": _FOLDER, "readOnly": True}],
    }
    layer = pod_template(container, volumes=[{"name": _VOLUME, "downwardAPI": {"items": [item]}}])
    return layer | {"metadata": {"annotations": {ADAPTERS: listed}}}


def claim_of(source: str) -> str | None:
    return source.split("/")[2] if source.startswith("pvc://") else None


def claims(adapters: Iterable[Adapter | AdapterVersion]) -> list[str]:
    return sorted({claim for adapter in adapters if (claim := claim_of(adapter.source))})


def is_harmless(claim: Object) -> bool:
    """Mounting any other claim could keep the base's pods from starting."""
    is_shared = not {"ReadWriteMany", "ReadOnlyMany"}.isdisjoint(claim["spec"]["accessModes"])
    is_bound = claim.get("status", {}).get("phase") == "Bound"
    return is_shared and is_bound and "deletionTimestamp" not in claim["metadata"]


def claims_layer(names: Collection[str]) -> Object:
    volumes, volume_mounts = [], []
    for index, claim in enumerate(sorted(names)):
        name = f"adapter-claim-{index}"
        volumes.append({"name": name, "persistentVolumeClaim": {"claimName": claim, "readOnly": True}})
        volume_mounts.append({"name": name, "mountPath": claim_path(claim), "readOnly": True})
    return pod_template({"volumeMounts": volume_mounts}, volumes=volumes)


def mounts(pod: Object, claim: str) -> bool:
    paths = (mount["mountPath"] for each in pod["spec"]["containers"] for mount in each.get("volumeMounts", []))
    return claim_path(claim) in paths
