"""What meshes, Kueue and dynamic resource allocation (DRA) need of a pod."""

from __future__ import annotations

from quantserve.kube import Object
from quantserve_operator.builders.overlay import CONTAINER, main_container
from quantserve_operator.model import GRPC_PORT, HTTP_PORT

# A native sidecar is up before the download begins, outlasts a drain, and lets a Job end.
SIDECAR_ANNOTATIONS = {
    "sidecar.istio.io/nativeSidecar": "true",
    "config.alpha.linkerd.io/proxy-enable-native-sidecar": "true",
    "kubectl.kubernetes.io/default-container": CONTAINER,
}
# The prefixes of labels and annotations that make a pod a member of a gang.
GANG_MARKS = ("kueue.x-k8s.io/pod-group-", "scheduling.x-k8s.io/pod-group", "scheduling.k8s.io/group-name")

_QUEUE = "kueue.x-k8s.io/queue-name"


def ranks_outside_the_mesh() -> Object:
    """Ray and the collectives choose their ports as they start, and a proxy that demands mutual TLS refuses those."""
    return {"metadata": {"annotations": {"traffic.sidecar.istio.io/includeInboundPorts": f"{HTTP_PORT},{GRPC_PORT}"}}}


def gang(pod: Object, name: str, size: int) -> Object:
    """Makes each replica in one of Kueue's queues a pod group of its own."""
    if _QUEUE not in pod["metadata"]["labels"]:
        return {}
    annotations = {
        "kueue.x-k8s.io/pod-group-total-count": str(size),
        "kueue.x-k8s.io/retriable-in-group": "false",  # or its quota would be kept for a replacement that never comes
    }
    return {"metadata": {"labels": {"kueue.x-k8s.io/pod-group-name": name}, "annotations": annotations}}


def is_gpu_claim(claim: Object) -> bool:
    return str(claim.get("name")).startswith("gpu")


def gpu_claims(pod: Object) -> list[Object]:
    """They take the place of accelerator.resourceName."""
    names = [claim["name"] for claim in pod["spec"].get("resourceClaims", []) if is_gpu_claim(claim)]
    used = {claim.get("name"): claim for claim in main_container(pod).get("resources", {}).get("claims", [])}
    return [used.get(name, {"name": name}) for name in names]


def without_claims(container: Object) -> Object:
    resources = container.get("resources", {})
    return container | {"resources": {name: value for name, value in resources.items() if name != "claims"}}
