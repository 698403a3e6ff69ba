"""Worker pods and the inspect Job, in layers: defaults, the chart's template, the model's, then what must hold."""

from __future__ import annotations

import json

from quantserve.kube import Object
from quantserve_operator.builders import command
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
_HOSTNAME = "kubernetes.io/hostname"
_CONTAINER_SECURITY = {
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
}


def worker_image(template: Template, settings: Settings) -> str:
    default = settings.cuda_image if template.accelerator.type == "GPU" else settings.cpu_image
    return main_container(template.pod_template).get("image") or default


def group_pods(model: Model, revision: Revision, group: str, settings: Settings) -> list[Object]:
    """The pods of one replica, leader first. `group` is new each time, so no old member can find a new leader."""
    template = revision.spec
    check_pod_template(template, settings.allow)
    names = [f"{model.prefix}-{revision.name[:5]}-{group}-{index}" for index in range(revision.pods)]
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
            {"image": revision.image, "command": command.serve_command(model.key, revision), "env": env},
            hostname=name,
            subdomain=model.prefix,
            terminationGracePeriodSeconds=template.drain_seconds + _EXIT_SECONDS,
        )
        pod = overlay(
            _defaults(template, settings),
            _placement(template, revision.one_node),
            {} if index else _leader(model),
            settings.pod_template,
            template.pod_template,
            _accelerators(revision),
            identity | {"metadata": metadata},
        )
        rank_bytes = _RANK_OVERHEAD_BYTES + (revision.weight_bytes if template.accelerator.type == "CPU" else 0)
        ranks = revision.ranks_per_pod
        _complete(pod, cpu=f"{500 * ranks}m", memory=f"{rank_bytes * ranks >> 20}Mi")
        pods.append({"apiVersion": "v1", "kind": "Pod", **pod})
    return pods


def inspect_job(model: Model, settings: Settings, one_node: bool = False) -> Object:
    """Named after what it does and nothing else, so that equal inspections in a namespace are one Job."""
    template = model.template
    labels = {"app.kubernetes.io/name": "quantserve", "app.kubernetes.io/component": "inspect", ROLE: "inspect"}
    pod = overlay(
        _defaults(template, settings),
        _placement(template, one_node) if one_node else {},
        pod_template({"image": settings.control_image, "resources": settings.inspect_resources}),
        _for_inspection(settings.pod_template, one_node),
        _for_inspection(template.pod_template, one_node),
        pod_template({"command": command.inspect_command(template)}) | {"metadata": {"labels": labels}},
    )
    _complete(pod, cpu="100m", memory="512Mi")
    name = "quantserve-inspect-" + digest(json.dumps([pod, template.restarted_at], sort_keys=True), 12)
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": model.child_metadata(name) | {"labels": labels},
        "spec": {"template": pod, "backoffLimit": 0, "ttlSecondsAfterFinished": INSPECTION_SECONDS},
    }


def _for_inspection(template: Object, one_node: bool) -> Object:
    """What a pod needs to see the same files as a worker, without being drawn needlessly to a GPU node."""
    spec = template.get("spec", {})
    fields = ["volumes", "imagePullSecrets", "securityContext", "serviceAccountName", "initContainers"]
    fields += ["dnsPolicy", "dnsConfig", "hostAliases", "tolerations"]
    if one_node or any("hostPath" in volume for volume in spec.get("volumes", [])):
        fields += ["nodeSelector", "affinity"]
    container = {name: value for name, value in main_container(template).items() if name != "resources"}
    layer = pod_template(container, **{name: spec[name] for name in fields if name in spec})
    annotations = template.get("metadata", {}).get("annotations", {})  # some storage drivers and meshes read them
    kept = {name: value for name, value in annotations.items() if not name.startswith(NETWORK_ANNOTATIONS)}
    return layer | {"metadata": {"annotations": kept}} if kept else layer


def _defaults(template: Template, settings: Settings) -> Object:
    volumes: list[Object] = [{"name": "tmp", "emptyDir": {}}, {"name": "shm", "emptyDir": {"medium": "Memory"}}]
    mounts: list[Object] = [{"name": "tmp", "mountPath": "/tmp"}, {"name": "shm", "mountPath": "/dev/shm"}]
    env = _env(HOME="/tmp", USER="quantserve", QUANTSERVE_TERMINATION_LOG="/dev/termination-log")
    cache = template.cache and template.cache.claim_name
    for index, claim in enumerate(command.claims(template)):
        name, read_only = f"claim-{index}", claim != cache
        volumes.append({"name": name, "persistentVolumeClaim": {"claimName": claim, "readOnly": read_only}})
        mounts.append({"name": name, "mountPath": command.claim_path(claim), "readOnly": read_only})
    if cache:
        folder = command.claim_path(cache)
        env += _env(HF_HUB_CACHE=f"{folder}/hub", QUANTSERVE_REFERENCE_CACHE=f"{folder}/references")
    if template.token_secret_ref:
        env += _env(HF_TOKEN={"secretKeyRef": template.token_secret_ref.to_json()})
    return pod_template(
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
            "runAsUser": _USER,
            "runAsGroup": _USER,
            "fsGroup": _USER,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    )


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


def _accelerators(revision: Revision) -> Object:
    if (accelerator := revision.spec.accelerator).type == "CPU":
        return {}
    gpus = {accelerator.resource_name: str(revision.ranks_per_pod)}
    return pod_template({"resources": {"requests": gpus, "limits": gpus}})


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


def _complete(pod: Object, **requests: str) -> None:
    """Secures init containers, and requests what the templates left unsaid (a limit alone implies its request)."""
    for container in pod["spec"].get("initContainers", []):
        context = container["securityContext"] = _CONTAINER_SECURITY | container.get("securityContext", {})
        context["capabilities"] = context["capabilities"] | {"drop": ["ALL"]}
    resources = main_container(pod).setdefault("resources", {})
    unsaid = {name: amount for name, amount in requests.items() if name not in resources.get("limits", {})}
    resources["requests"] = unsaid | resources.get("requests", {})


def _env(**variables: str | Object) -> list[Object]:
    return [{"name": name, "value" if isinstance(v, str) else "valueFrom": v} for name, v in variables.items()]
