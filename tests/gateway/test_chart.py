"""The gateway's and the monitoring parts of the chart."""

import json
import re
import shutil
import subprocess
from dataclasses import fields
from pathlib import Path

import pytest
import yaml

from quantserve.api.grpc_service import INFERENCE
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


def keys_job(objects):
    [job] = [item for (kind, _), item in objects.items() if kind == "Job"]
    return job["spec"]["template"]["spec"]


def test_every_render_is_the_same_and_holds_no_secret():
    assert helm().stdout == helm().stdout
    assert "Secret" not in {kind for kind, _ in render()}


def test_other_keys_change_only_the_job_and_the_limits():
    before, after = render(), render(gateway={"auth": {"keys": [{"name": "team", "maxConcurrent": 2}]}})
    assert sorted(kind for kind, name in after if after[kind, name] != before.get((kind, name))) == ["ConfigMap", "Job"]
    assert [kind for kind, _ in after.keys() - before.keys()] == ["Job"]  # a Job cannot be changed


def test_with_secrets_of_your_own_nothing_may_write_one():
    objects = render(workers={"existingKeySecret": "mine"}, gateway={"auth": {"existingSecret": "ours"}})
    assert not [name for _, name in objects if name.startswith("keys")]
    assert objects["Role", "gateway-worker-key"]["rules"][0]["resourceNames"] == ["mine"]


def test_pod_settings_reach_the_gateway_and_openshift_chooses_the_user():
    affinity = {"nodeAffinity": {"a": 1}, "podAntiAffinity": {"b": 2}}
    labels = {"team": "ml", "app.kubernetes.io/component": "other"}
    settings = {"priorityClassName": "high", "affinity": affinity, "env": [{"name": "A", "value": "1"}]}
    objects = render(openshift=True, gateway=settings | {"podLabels": labels, "podAnnotations": {"note": "x"}})
    deployment = objects["Deployment", "gateway"]["spec"]
    metadata, pod = deployment["template"]["metadata"], deployment["template"]["spec"]
    assert (deployment["selector"]["matchLabels"] | {"team": "ml"}).items() <= metadata["labels"].items()
    assert metadata["annotations"] == {"note": "x"}
    assert settings.items() <= (pod | pod["containers"][0]).items()
    assert keys_job(objects)["affinity"] == {"nodeAffinity": {"a": 1}}
    for each in (pod, keys_job(objects), objects["Deployment", "operator"]["spec"]["template"]["spec"]):
        assert each["securityContext"].keys() == {"runAsNonRoot", "seccompProfile"}


def test_the_ambient_tunnel_is_open_only_to_those_who_may_call():
    callers = [{"namespaceSelector": {"matchLabels": {"team": "ml"}}}]
    rules = render(gateway={"allowFrom": callers})["NetworkPolicy", "gateway"]["spec"]["ingress"]
    peers = [peer for rule in rules if {"port": 15008} in rule["ports"] for peer in rule["from"]]
    own = [peer["podSelector"]["matchLabels"]["app.kubernetes.io/component"] for peer in peers[1:]]
    assert (peers[:1], own) == (callers, ["operator", "gateway"])


def test_by_default_it_wants_a_key_hides_metrics_and_needs_no_other_crd():
    objects = render()
    pod = objects["Deployment", "gateway"]["spec"]["template"]["spec"]
    assert "--api-keys-dir=/etc/quantserve/keys" in pod["containers"][0]["args"]
    assert "--entry=default" in keys_job(objects)["containers"][0]["args"]
    assert [port["port"] for port in objects["Service", "gateway"]["spec"]["ports"]] == [8000, 8001]
    assert {verb for rule in objects["ClusterRole", "gateway"]["rules"] for verb in rule["verbs"]} == {"list", "watch"}
    assert not {"PodMonitor", "PrometheusRule", "Ingress", "HTTPRoute"} & {kind for kind, _ in objects}


def test_with_everything_on(tmp_path):
    limits = {"maxConcurrent": 8, "tokensPerMinute": 30_000_000, "priority": -1}
    objects = render(
        watchNamespaces=["a", "b"],
        gateway={
            "auth": {"keys": [{"name": "admin"}, {"name": "team", "namespaces": ["a", "b"], **limits}]},
            "httpRoute": {"parentRefs": [{"name": "public"}]},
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

    rules = objects["HTTPRoute", "gateway"]["spec"]["rules"]
    ports = {rule["matches"][0]["path"]["value"]: rule["backendRefs"][0]["port"] for rule in rules}
    assert ports == {"/": 8000, f"/{INFERENCE}": 8001}

    entries = re.findall(r"--entry=(\S+)", " ".join(keys_job(objects)["containers"][0]["args"]))
    for entry in entries:
        (tmp_path / entry).write_text(entry)
    (tmp_path / ".limits").write_text(objects["ConfigMap", "gateway-limits"]["data"]["limits.json"])
    keys = KeyFolder(tmp_path, limits_file=tmp_path / ".limits")
    assert [keys(entry).namespaces for entry in entries] == [None, {"a", "b"}]
    assert {name: each.model_dump(by_alias=True) for name, each in keys.limits.items()} == {"team": limits}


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
