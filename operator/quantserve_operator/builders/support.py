"""What a model's pods need around them: DNS names, keys, a NetworkPolicy and a disruption budget."""

from __future__ import annotations

import hmac

from quantserve.kube import Object
from quantserve_operator.model import GRPC_PORT, HTTP_PORT, MODEL, SERVING, Model, digest
from quantserve_operator.settings import Settings

_API_PORTS = {"http": HTTP_PORT, "grpc": GRPC_PORT}
_AMBIENT_TUNNEL_PORT = 15008


def service(model: Model) -> Object:
    """Members find their leader by name, long before it is ready. A mesh learns from it which pod ports to secure."""
    ports = [{"name": name, "port": port, "appProtocol": "tcp"} for name, port in _API_PORTS.items()]
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {MODEL: model.key.name}, "ports": ports}
    return _child(model, "v1", "Service", spec)


def network_policy(model: Model, settings: Settings) -> Object:
    """Ray and torch.distributed are open to the model's own pods only. The two API ports demand a key."""
    own_pods = {"matchLabels": {MODEL: model.key.name}}
    ingress = [
        {"from": [{"podSelector": own_pods}]},
        {"ports": [{"protocol": "TCP", "port": port} for port in _API_PORTS.values()]},
        # Istio's ambient tunnel leads to every port, so it is open only to the gateway's and the operator's namespace.
        {
            "from": [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": settings.namespace}}}],
            "ports": [{"protocol": "TCP", "port": _AMBIENT_TUNNEL_PORT}],
        },
    ]
    spec = {"podSelector": own_pods, "policyTypes": ["Ingress"], "ingress": ingress}
    return _child(model, "networking.k8s.io/v1", "NetworkPolicy", spec)


def disruption_budget(model: Model, min_available: int) -> Object:
    selector = {"matchLabels": {MODEL: model.key.name, SERVING: "true"}}
    spec = {"selector": selector, "minAvailable": min_available, "unhealthyPodEvictionPolicy": "AlwaysAllow"}
    return _child(model, "policy/v1", "PodDisruptionBudget", spec)


def keys_secret(model: Model, settings: Settings) -> Object:
    """Both keys derive from the release's, so neither the operator nor the gateway reads a model's Secret."""
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": model.child_metadata(keys_secret_name(model, settings)),
        "immutable": True,
        "stringData": {
            "api-key": api_key(model, settings),
            "ray-token": _derive(settings, f"ray:{model.uid}"),
        },
    }


def api_key(model: Model, settings: Settings) -> str:
    return _derive(settings, f"{model.key.namespace}/{model.key.name}")


def keys_secret_name(model: Model, settings: Settings) -> str:
    """It changes with the release's key, so that pods made after a rotation get the new one."""
    return f"{model.prefix}-keys-{digest(_derive(settings, 'name'), 5)}"


def _derive(settings: Settings, purpose: str) -> str:
    return hmac.new(settings.worker_key.get_secret_value().encode(), purpose.encode(), "sha256").hexdigest()


def _child(model: Model, api_version: str, kind: str, spec: Object) -> Object:
    return {"apiVersion": api_version, "kind": kind, "metadata": model.child_metadata(model.prefix), "spec": spec}
