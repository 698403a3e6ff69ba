"""Worker pods and the inspect Job, in layers: defaults, the chart's template, the model's, then what must hold."""

from __future__ import annotations

import json
import math
from collections.abc import Collection

from quantserve.kube import Object
from quantserve_operator.builders import adapter_list, command, platforms
from quantserve_operator.builders.overlay import main_container, overlay, pod_template
from quantserve_operator.builders.policy import NETWORK_ANNOTATIONS, check_pod_template
from quantserve_operator.builders.support import keys_secret_name
from quantserve_operator.model import CLAIMS, GROUP, GRPC_PORT, HTTP_PORT, MODEL, REVISION, ROLE, Model, digest
from quantserve_operator.settings import Settings
from quantserve_operator.spec import Template
from quantserve_operator.status import Revision

# A finished Job answers for every model that asks the same. Once it has expired, a failed inspection is tried again.
INSPECTION_SECONDS = 180

_USER = 65532
_EXIT_SECONDS = 30
_RANK_OVERHEAD_BYTES = 1 << 30
_SCRATCH_BYTES = 1 << 30
_TMP_VOLUME = {"name": "tmp", "emptyDir": {}}
_TMP_MOUNT = {"name": "tmp", "mountPath": "/tmp"}
_HOSTNAME = "kubernetes.io/hostname"
_INSPECTION_FIELDS = {
    *("volumes", "imagePullSecrets", "securityContext", "serviceAccountName", "initContainers"),
    *("dnsPolicy", "dnsConfig", "hostAliases", "tolerations", "nodeSelector", "affinity", "priorityClassName"),
}
_CONTAINER_SECURITY = {
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
}


def worker_image(template: Template, settings: Settings) -> str:
    default = settings.cuda_image if template.accelerator.type == "GPU" else settings.cpu_image
    return main_container(template.pod_template).get("image") or default


def group_pods(
    model: Model,
    revision: Revision,
    group: str,
    settings: Settings,
    *,
    adapters: str = adapter_list.text({}),
    adapter_claims: Collection[str] = (),
) -> list[Object]:
    """The pods of one replica, leader first. `group` is new each time, so no old member can find a new leader."""
    template = revision.spec
    check_pod_template(template, settings.allow)
    group_name = f"{model.prefix}-{revision.name[:5]}-{group}"
    names = [f"{group_name}-{index}" for index in range(revision.pods)]
    serve = revision.command or command.serve_command(model.key, revision)
    pods = []
    for index, name in enumerate(names):
        metadata = model.child_metadata(name)
        metadata["labels"] |= {
            "app.kubernetes.io/component": "worker",
            REVISION: revision.name,
            GROUP: group,
            ROLE: "member" if index else "leader",
        }
        env = _env(
            QUANTSERVE_GROUP_SIZE=str(revision.pods),
            QUANTSERVE_GROUP_INDEX=str(index),
            QUANTSERVE_LEADER_ADDRESS=f"{names[0]}.{model.prefix}.{model.key.namespace}.svc",
            QUANTSERVE_POD_IP={"fieldRef": {"fieldPath": "status.podIP"}},
            QUANTSERVE_API_KEY={"secretKeyRef": {"name": keys_secret_name(model, settings), "key": "api-key"}},
            RAY_AUTH_TOKEN={"secretKeyRef": {"name": keys_secret_name(model, settings), "key": "ray-token"}},
        )
        identity = pod_template(
            {"image": revision.image, "command": serve, "env": env},
            hostname=name,
            subdomain=model.prefix,
            terminationGracePeriodSeconds=template.drain_seconds + _EXIT_SECONDS,
        )
        pod = overlay(
            _defaults(template, settings),
            _placement(template, revision.one_node),
            adapter_list.claims_layer(set(adapter_claims) - set(command.claims(template))),
            {} if index else _leader(model),
            platforms.ranks_outside_the_mesh() if revision.pods > 1 else {},
            settings.pod_template,
            template.pod_template,
            {} if index else adapter_list.leader_layer(adapters),
            identity | {"metadata": metadata},
        )
        pod = overlay(pod, _accelerators(revision, pod), platforms.gang(pod, group_name, revision.pods))
        _complete(pod, _requests(revision, pod))
        pods.append({"apiVersion": "v1", "kind": "Pod", **pod})
    return pods


def inspect_job(model: Model, settings: Settings, one_node: bool = False) -> Object:
    """Named after what it does and nothing else, so that equal inspections in a namespace are one Job."""
    template = model.template
    labels = {"app.kubernetes.io/name": "quantserve", "app.kubernetes.io/component": "inspect", ROLE: "inspect"}
    pod = overlay(
        _defaults(template, settings),
        _placement(template, one_node),
        pod_template({"image": settings.control_image, "resources": settings.inspect_resources}),
        _for_inspection(settings.pod_template),
        _for_inspection(template.pod_template),
        pod_template({"command": command.inspect_command(template)}) | {"metadata": {"labels": labels}},
    )
    _complete(pod, {"cpu": "100m", "memory": "512Mi"})
    name = "quantserve-inspect-" + digest(json.dumps([pod, template.restarted_at], sort_keys=True), 12)
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": model.child_metadata(name) | {"labels": pod["metadata"]["labels"]},
        "spec": {"template": pod, "backoffLimit": 0, "ttlSecondsAfterFinished": INSPECTION_SECONDS},
    }


def _for_inspection(template: Object) -> Object:
    """It runs where a worker may, and sees what a worker sees. But it takes no device, and is no part of a replica."""
    spec = {name: value for name, value in template.get("spec", {}).items() if name in _INSPECTION_FIELDS}
    # A rule that keeps workers apart would keep it off every node that has one.
    spec["affinity"] = dict(spec.get("affinity", {}))
    repelled = _selected_labels(spec["affinity"].pop("podAntiAffinity", {}))
    if "initContainers" in spec:
        spec["initContainers"] = [platforms.without_claims(container) for container in spec["initContainers"]]
    container = {name: value for name, value in main_container(template).items() if name != "resources"}

    unwanted = ("quantserve.dev/", *platforms.GANG_MARKS, *NETWORK_ANNOTATIONS)
    metadata = {}
    for part in ("labels", "annotations"):
        marks = template.get("metadata", {}).get(part, {})
        metadata[part] = {
            name: value for name, value in marks.items() if name not in repelled and not name.startswith(unwanted)
        }
    return pod_template(container, **{name: value for name, value in spec.items() if value}) | {"metadata": metadata}


def _selected_labels(affinity: Object) -> set[str]:
    names = set()
    for term in affinity.get("requiredDuringSchedulingIgnoredDuringExecution", []):
        selector = term.get("labelSelector", {})
        names |= {*selector.get("matchLabels", {}), *(each.get("key") for each in selector.get("matchExpressions", []))}
    return names


def _defaults(template: Template, settings: Settings) -> Object:
    volumes: list[Object] = [_TMP_VOLUME, {"name": "shm", "emptyDir": {"medium": "Memory"}}]
    mounts: list[Object] = [_TMP_MOUNT, {"name": "shm", "mountPath": "/dev/shm"}]
    env = _env(HOME="/tmp", USER="quantserve", QUANTSERVE_TERMINATION_LOG="/dev/termination-log")
    cache = template.cache and template.cache.claim_name
    for index, claim in enumerate(command.claims(template)):
        name, read_only = f"claim-{index}", claim != cache
        volumes.append({"name": name, "persistentVolumeClaim": {"claimName": claim, "readOnly": read_only}})
        mounts.append({"name": name, "mountPath": command.claim_path(claim), "readOnly": read_only})
    if cache:
        folder = command.claim_path(cache)
        env += _env(HF_HUB_CACHE=f"{folder}/hub", QUANTSERVE_REFERENCE_CACHE=f"{folder}/references")
        if template.accelerator.type == "GPU":  # for compiled kernels, and the choices among them
            env += _env(TRITON_CACHE_DIR=f"{folder}/triton", XDG_CACHE_HOME=f"{folder}/cache")
    if template.token_secret_ref:
        env += _env(HF_TOKEN={"secretKeyRef": template.token_secret_ref.to_json()})
    user = {} if settings.openshift else {"runAsUser": _USER, "runAsGroup": _USER, "fsGroup": _USER}
    layer = pod_template(
        {
            "imagePullPolicy": settings.pull_policy,
            "env": env,
            "volumeMounts": mounts,
            "securityContext": _CONTAINER_SECURITY,
            "terminationMessagePolicy": "FallbackToLogsOnError",
        },
        volumes=volumes,
        restartPolicy="Never",  # a group lives and dies as one
        shareProcessNamespace=True,  # as PID 1 it would miss an early SIGTERM, and leave orphans unreaped
        automountServiceAccountToken=False,
        enableServiceLinks=False,
        imagePullSecrets=[{"name": name} for name in settings.pull_secrets],
        securityContext={
            "runAsNonRoot": True,
            **user,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    )
    return layer | {"metadata": {"annotations": platforms.SIDECAR_ANNOTATIONS}}


def _placement(template: Template, one_node: bool) -> Object:
    accelerator = template.accelerator
    layer = pod_template({})
    if accelerator.type == "GPU":
        layer = pod_template(
            # A collective whose peer has died must end the process rather than hang it.
            {"env": _env(TORCH_NCCL_ASYNC_ERROR_HANDLING="1", NCCL_DEBUG="WARN")},
            tolerations=[{"key": accelerator.resource_name, "operator": "Exists", "effect": "NoSchedule"}],
        )
    if one_node:
        labels = {CLAIMS: digest(" ".join(command.claims(template)), 12)}
        beside = {"labelSelector": {"matchLabels": labels}, "topologyKey": _HOSTNAME}
        layer["metadata"] = {"labels": labels}
        layer["spec"]["affinity"] = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [beside]}}
    return layer


def _accelerators(revision: Revision, pod: Object) -> Object:
    if (accelerator := revision.spec.accelerator).type == "CPU":
        return {}
    if claims := platforms.gpu_claims(pod):
        return pod_template({"resources": {"claims": claims}})
    gpus = {accelerator.resource_name: str(revision.ranks_per_pod)}
    return pod_template({"resources": {"requests": gpus, "limits": gpus}})


def _requests(revision: Revision, pod: Object) -> dict[str, str]:
    ranks, rank_bytes = revision.ranks_per_pod, _RANK_OVERHEAD_BYTES
    if revision.spec.accelerator.type == "CPU":
        rank_bytes += revision.weight_bytes + (revision.cache_bytes or 0)
    requests = {"cpu": f"{500 * ranks}m", "memory": f"{rank_bytes * ranks >> 20}Mi"}
    if revision.download_bytes and _downloads_to_the_node(pod):
        # A pod fetches whole files for its own stages, so a stage's share is rounded up generously.
        stages = math.ceil(ranks / revision.tensor)
        share = min(1.0, (stages + 1) / revision.pipeline)
        requests["ephemeral-storage"] = f"{int(revision.download_bytes * share) + _SCRATCH_BYTES >> 20}Mi"
    return requests


def _downloads_to_the_node(pod: Object) -> bool:
    """Into the default /tmp, whose size the kubelet holds against the pod when the node's disk runs low."""
    worker = main_container(pod)
    is_redirected = any(variable.get("name") in ("HF_HUB_CACHE", "HF_HOME") for variable in worker["env"])
    return not is_redirected and _TMP_MOUNT in worker["volumeMounts"] and _TMP_VOLUME in pod["spec"]["volumes"]


def _leader(model: Model) -> Object:
    def probe(path: str, period: int, failures: int) -> Object:
        get = {"path": path, "port": "http"}
        return {"httpGet": get, "periodSeconds": period, "failureThreshold": failures, "timeoutSeconds": 10}

    leaders = {"labelSelector": {"matchLabels": {MODEL: model.key.name, ROLE: "leader"}}, "topologyKey": _HOSTNAME}
    spread = [{"weight": 100, "podAffinityTerm": leaders}]
    return pod_template(
        {
            "ports": [{"name": "http", "containerPort": HTTP_PORT}, {"name": "grpc", "containerPort": GRPC_PORT}],
            # /internal/live answers 200 however long the load takes, and 500 once the engine is stuck.
            "startupProbe": probe("/internal/live", period=1, failures=600),
            "livenessProbe": probe("/internal/live", period=5, failures=4) | {"terminationGracePeriodSeconds": 5},
            "readinessProbe": probe("/health", period=1, failures=3),
        },
        affinity={"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": spread}},
    )


def _complete(pod: Object, requests: dict[str, str]) -> None:
    """Secures init containers, and requests what the templates left unsaid (a limit alone implies its request)."""
    for container in pod["spec"].get("initContainers", []):
        context = container["securityContext"] = _CONTAINER_SECURITY | container.get("securityContext", {})
        context["capabilities"] = context["capabilities"] | {"drop": ["ALL"]}
    resources = main_container(pod).setdefault("resources", {})
    unsaid = {name: amount for name, amount in requests.items() if name not in resources.get("limits", {})}
    resources["requests"] = unsaid | resources.get("requests", {})


def _env(**variables: str | Object) -> list[Object]:
    return [{"name": name, "value" if isinstance(v, str) else "valueFrom": v} for name, v in variables.items()]
