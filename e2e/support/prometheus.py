"""A configuration for a real Prometheus, which scrapes what the chart's PodMonitors select."""

import json
import re

import yaml

from e2e.support.cluster import CHART, SYSTEM, run
from quantserve.kube import PODS

ALERTS = CHART / "monitoring/alerts.yaml"
DASHBOARD = CHART / "monitoring/dashboard.json"


def write_config(api, path):
    values = "--set=image.registry=example.com,monitoring.podMonitors.enabled=true"
    objects = yaml.safe_load_all(run("helm", "template", "quantserve", CHART, "-n", SYSTEM, values).stdout)
    config = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [scrape_config(api, item) for item in objects if item and item["kind"] == "PodMonitor"],
    }
    path.write_text(json.dumps(config))


def dashboard_queries(model):
    """Each panel's title, with one of its queries."""
    return [
        (panel["title"], target["expr"].replace("$model", model).replace("$__rate_interval", "5m"))
        for panel in json.loads(DASHBOARD.read_text())["panels"]
        for target in panel.get("targets", ())
    ]


def scrape_config(api, monitor):
    """What the Prometheus operator would make of a PodMonitor. Debian's Prometheus cannot find pods by itself."""
    spec = monitor["spec"]
    [endpoint] = spec["podMetricsEndpoints"]
    namespace = None if spec.get("namespaceSelector", {}).get("any") else monitor["metadata"]["namespace"]
    pods = api.select(PODS, ",".join(map("=".join, spec["selector"]["matchLabels"].items())), namespace)
    return {
        "job_name": monitor["metadata"]["name"],
        "static_configs": [target(pod, endpoint["port"]) for pod in pods if pod["status"].get("podIP")],
        "relabel_configs": [
            {re.sub("[A-Z]", r"_\g<0>", key).lower(): value for key, value in rule.items()}
            for rule in endpoint.get("relabelings", ())
        ],
    }


def target(pod, port_name):
    [port] = [port for port in pod["spec"]["containers"][0]["ports"] if port["name"] == port_name]
    found = {f"pod_label_{key}": value for key, value in pod["metadata"]["labels"].items()}
    found["namespace"] = pod["metadata"]["namespace"]
    return {
        "targets": [f"{pod['status']['podIP']}:{port['containerPort']}"],
        "labels": {"__meta_kubernetes_" + re.sub(r"\W", "_", key): value for key, value in found.items()},
    }
