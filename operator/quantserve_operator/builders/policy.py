"""What a QuantModel's author may put in `podTemplate`.

The operator creates pods with its own rights, so this is a list of what is allowed: a field that a later Kubernetes
adds is refused until somebody has looked at it.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Iterator

from kubernetes import client

from quantserve.kube import Object
from quantserve_operator.builders.platforms import is_gpu_claim
from quantserve_operator.settings import Allowances
from quantserve_operator.spec import SpecError, Template

_POD_FIELDS = {
    *("containers", "initContainers", "volumes", "securityContext", "imagePullSecrets", "serviceAccountName"),
    *("nodeSelector", "affinity", "tolerations", "topologySpreadConstraints", "runtimeClassName"),
    *("schedulerName", "schedulingGates", "priorityClassName", "dnsPolicy", "dnsConfig", "hostAliases"),
    "resourceClaims",
}
_WORKER_FIELDS = {"name", "image", "imagePullPolicy", "env", "envFrom", "resources", "volumeMounts", "securityContext"}
_INIT_FIELDS = _WORKER_FIELDS | {"command", "args", "workingDir", "restartPolicy"}
_VOLUME_FIELDS = {
    *("name", "configMap", "secret", "emptyDir", "persistentVolumeClaim", "downwardAPI", "ephemeral", "projected"),
    *("csi", "image"),
}
_HARMLESS_SECURITY = {"runAsGroup", "fsGroup", "fsGroupChangePolicy", "supplementalGroups", "readOnlyRootFilesystem"}
_RESTRICTED_SECURITY = {
    "runAsNonRoot": True,
    "privileged": False,
    "allowPrivilegeEscalation": False,
    "seccompProfile": {"type": "RuntimeDefault"},
}
NETWORK_ANNOTATIONS = ("k8s.v1.cni.cncf.io/", "v1.multus-cni.io/", "networking.gke.io/")
_NETWORK_DEVICE = re.compile("rdma|roce\\b|infiniband|sriov|mlnx|mellanox|hostdev|/efa$", re.IGNORECASE)

Demand = tuple[str, str]  # what the template asks for, and the switch under workers.allow that permits it


def check_pod_template(template: Template, allow: Allowances) -> None:
    try:
        _check_spelling(template.pod_template.get("spec", {}), allow)
        demands = list(_demands(template, allow))
    except (AttributeError, TypeError) as error:  # the CRD does not spell out a pod's whole schema
        raise SpecError("InvalidSpec", f"podTemplate is not shaped like a pod template: {error}.") from None
    granted = {"hostPath": allow.host_path, "rdma": allow.rdma}
    refused = [f"{what} (workers.allow.{switch})" for what, switch in demands if not granted.get(switch)]
    if refused and not allow.privileged:
        raise SpecError(
            "PodTemplateForbidden",
            f"podTemplate asks for {', '.join(refused)}. Remove that, or have the chart's admin set the value named.",
        )


def _check_spelling(pod: Object, allow: Allowances) -> None:
    """A field that Kubernetes does not have is a slip, and no switch would help."""
    parts = [
        ("", pod, client.V1PodSpec),
        (".securityContext", pod.get("securityContext", {}), client.V1PodSecurityContext),
    ]
    parts += [(".volumes", volume, client.V1Volume) for volume in pod.get("volumes", [])]
    for field in ("containers", "initContainers"):
        for container in pod.get(field, []):
            parts.append((f".{field}", container, client.V1Container))
            parts.append((f".{field}.resources", container.get("resources", {}), client.V1ResourceRequirements))
            parts.append((f".{field}.securityContext", container.get("securityContext", {}), client.V1SecurityContext))

    for path, fields, kind in parts:
        known = kind.attribute_map.values()
        for name in sorted(fields.keys() - known):
            problem = f"podTemplate.spec{path} has no field {name}."
            if fields is pod and name in _WORKER_FIELDS:
                raise SpecError("InvalidSpec", f"{problem} It belongs in the entry under containers.")
            if close := difflib.get_close_matches(name, known, n=1, cutoff=0.75):
                raise SpecError("InvalidSpec", f"{problem} Did you mean {close[0]}?")
            if not allow.privileged:  # with that, a field of a newer Kubernetes is left to the API server
                raise SpecError("InvalidSpec", f"{problem} See `kubectl explain pod.spec{path}`.")


def _demands(template: Template, allow: Allowances) -> Iterator[Demand]:
    for name in template.pod_template.get("metadata", {}).get("annotations", {}):
        if name.startswith(NETWORK_ANNOTATIONS):
            yield f"the annotation {name}", "rdma"
        elif "security." in name.partition("/")[0] and "kubernetes.io/" in name:
            yield f"the annotation {name}", "privileged"

    if _NETWORK_DEVICE.search(template.accelerator.resource_name):
        yield f"the resource {template.accelerator.resource_name}", "rdma"

    pod = template.pod_template.get("spec", {})
    yield from _unlisted("spec", pod, _POD_FIELDS)
    yield from _security_demands(pod.get("securityContext", {}))
    if pod.get("serviceAccountName", "default") not in ["default", *allow.service_accounts]:
        yield f"the ServiceAccount {pod['serviceAccountName']}", "serviceAccounts"
    if pod.get("priorityClassName", "").startswith("system-"):
        yield f"the priority {pod['priorityClassName']}", "privileged"
    for claim in pod.get("resourceClaims", []):
        if not is_gpu_claim(claim):
            yield f"the resource claim {claim.get('name')}", "rdma"
    for volume in pod.get("volumes", []):
        if "hostPath" in volume:
            yield f"the hostPath volume {volume.get('name')}", "hostPath"
        yield from _unlisted("volumes", volume, _VOLUME_FIELDS | {"hostPath"})
        if any("serviceAccountToken" in source for source in volume.get("projected", {}).get("sources", [])):
            yield "a service-account token", "privileged"
    for field, allowed in (("containers", _WORKER_FIELDS), ("initContainers", _INIT_FIELDS)):
        for container in pod.get(field, []):
            yield from _unlisted(field, container, allowed)
            yield from _container_demands(container, template.accelerator.resource_name)


def _container_demands(container: Object, accelerator: str) -> Iterator[Demand]:
    yield from _security_demands(container.get("securityContext", {}))
    # NVIDIA's runtime may hand out whichever GPUs this names. It catches a slip only: an image or envFrom can set it.
    if any(variable.get("name") == "NVIDIA_VISIBLE_DEVICES" for variable in container.get("env", [])):
        yield "NVIDIA_VISIBLE_DEVICES", "privileged"
    if any(mount.get("mountPropagation", "None") != "None" for mount in container.get("volumeMounts", [])):
        yield "mountPropagation", "privileged"
    resources = container.get("resources", {})
    for name in {**resources.get("requests", {}), **resources.get("limits", {})}:
        if "/" in name and name != accelerator:
            yield f"the resource {name}", "rdma"


def _security_demands(context: Object) -> Iterator[Demand]:
    for name, value in context.items():
        if name == "capabilities":
            for capability in value.get("add", []):
                yield f"the capability {capability}", "rdma" if capability == "IPC_LOCK" else "privileged"
        elif name == "runAsUser" and value:
            continue
        elif name not in _HARMLESS_SECURITY and (name, value) not in _RESTRICTED_SECURITY.items():
            yield f"securityContext.{name}: {value}", "privileged"


def _unlisted(where: str, fields: Iterable[str], allowed: set[str]) -> Iterator[Demand]:
    return ((f"{where}.{name}", "privileged") for name in fields if name not in allowed)
