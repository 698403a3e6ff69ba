"""The gateway's and the monitoring parts of the chart."""

import base64
import json
import re
import shutil
import subprocess
from dataclasses import fields
from pathlib import Path

import pytest
import yaml

from quantserve.api.options import ServerOptions
from quantserve.gateway.keys import KeyFolder
from quantserve.gateway.options import GatewayOptions

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/quantserve"
ALERTS = yaml.safe_load((CHART / "monitoring/alerts.yaml").read_text())


def run(*command, **options):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]} on PATH")
    return subprocess.run(command, capture_output=True, text=True, **options)


def helm(**values):
    values["image"] = {"registry": "example.com"}
    return run("helm", "template", "quantserve", CHART, "--values", "-", input=json.dumps(values))


def render(**values):
    rendered = helm(**values)
    assert rendered.returncode == 0, rendered.stderr
    objects = filter(None, yaml.safe_load_all(rendered.stdout))
    return {(item["kind"], item["metadata"]["name"].removeprefix("quantserve-")): item for item in objects}


def test_by_default_it_wants_a_key_hides_metrics_and_needs_no_other_crd():
    objects = render()
    pod = objects["Deployment", "gateway"]["spec"]["template"]["spec"]
    assert "--api-keys-dir=/etc/quantserve/keys" in pod["containers"][0]["args"]
    assert list(objects["Secret", "gateway-keys"]["data"]) == ["default"]
    assert [port["port"] for port in objects["Service", "gateway"]["spec"]["ports"]] == [8000, 8001]
    assert {verb for rule in objects["ClusterRole", "gateway"]["rules"] for verb in rule["verbs"]} == {"list", "watch"}
    assert not {"PodMonitor", "PrometheusRule", "Ingress"} & {kind for kind, _ in objects}


def test_with_everything_on(tmp_path):
    objects = render(
        watchNamespaces=["a", "b"],
        gateway={
            "auth": {"keys": [{"name": "admin"}, {"name": "team", "namespaces": ["a", "b"]}]},
            "tlsSecret": "tls",
            "drainSeconds": 1_000_000,
            "ingress": {"http": {"host": "example.com", "tlsSecret": "tls"}, "grpc": {"host": "grpc.example.com"}},
        },
        monitoring={"podMonitors": {"enabled": True}, "alerts": {"enabled": True}},
    )
    pod = objects["Deployment", "gateway"]["spec"]["template"]["spec"]
    flags = {argument.split("=")[0][2:].replace("-", "_") for argument in pod["containers"][0]["args"]}
    assert flags <= {field.name for options in (GatewayOptions, ServerOptions) for field in fields(options)}
    assert pod["terminationGracePeriodSeconds"] > 1_000_010
    for port in ("http", "grpc"):
        [rule] = objects["Ingress", f"gateway-{port}"]["spec"]["rules"]
        assert rule["http"]["paths"][0]["backend"]["service"]["port"] == {"name": port}
    assert objects["PrometheusRule", "quantserve"]["spec"] == ALERTS
    assert objects["PodMonitor", "workers"]["spec"]["namespaceSelector"] == {"matchNames": ["a", "b"]}
    assert json.loads(objects["ConfigMap", "dashboard"]["data"]["quantserve.json"])["panels"]

    keys = {entry: base64.b64decode(key).decode() for entry, key in objects["Secret", "gateway-keys"]["data"].items()}
    for entry, key in keys.items():
        (tmp_path / entry).write_text(key)
    assert [KeyFolder(tmp_path)(key).namespaces for key in keys.values()] == [None, {"a", "b"}]


@pytest.mark.parametrize("key", [{"name": "team", "namespaces": []}, {"name": "team", "namespace": "a"}])
def test_a_mistyped_scope_does_not_make_a_key_for_everything(key):
    assert "schema" in helm(gateway={"auth": {"keys": [key]}}).stderr


def test_alerts_fire_when_they_should():
    tested = run("promtool", "test", "rules", Path(__file__).with_name("alerts.test.yaml"))
    assert tested.returncode == 0, tested.stderr


def test_each_alert_is_tested_and_explained():
    alerts = {rule["alert"] for group in ALERTS["groups"] for rule in group["rules"]}
    for file in (Path(__file__).with_name("alerts.test.yaml"), ROOT / "docs/observability.md"):
        assert alerts <= set(re.findall(r"\w+", file.read_text()))
