"""A real Prometheus scrapes what the chart's PodMonitors select, and answers the dashboard's queries."""

import json
import math
import re
import subprocess

import httpx
import pytest
import yaml

from e2e.support.checkpoints import TINY_EXPERTS
from e2e.support.cluster import NAMESPACE, ROOT, SYSTEM, run, wait_for
from quantserve.bench.serving import free_ports
from quantserve.kube import PODS

CHART = ROOT / "charts/quantserve"
ALERTS = CHART / "monitoring/alerts.yaml"
MODEL = f"watched@{NAMESPACE}"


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


@pytest.fixture(scope="module")
def model(deploy_for_module):
    spec = {"model": TINY_EXPERTS, "speculative": {"method": "NGram"}, "verification": {"mode": "Warn"}}
    return deploy_for_module("watched", **spec).await_settled()


@pytest.fixture(scope="module")
def query(tmp_path_factory, api, model):
    """`query(promql)` gives the values that are numbers."""
    values = "--set=image.registry=example.com,monitoring.podMonitors.enabled=true"
    objects = yaml.safe_load_all(run("helm", "template", "quantserve", CHART, "-n", SYSTEM, values).stdout)
    config = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [scrape_config(api, item) for item in objects if item and item["kind"] == "PodMonitor"],
    }
    folder, [port] = tmp_path_factory.mktemp("prometheus"), free_ports(1)
    (folder / "prometheus.yml").write_text(json.dumps(config))

    def query(expression):
        try:
            reply = httpx.get(f"http://127.0.0.1:{port}/api/v1/query", params={"query": expression}, timeout=30)
        except httpx.ConnectError:
            assert prometheus.poll() is None
            return []
        results = [] if reply.status_code == 503 else reply.raise_for_status().json()["data"]["result"]
        return [value for result in results if math.isfinite(value := float(result["value"][1]))]

    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address=127.0.0.1:{port}"]
    with subprocess.Popen(["prometheus", *flags, "--log.level=warn"], cwd=folder) as prometheus:
        yield query
        prometheus.terminate()


@pytest.fixture(scope="module", autouse=True)
def load(query, client):
    tokens = f'vllm:generation_tokens_total{{model="{MODEL}"}}'
    finished = f'quantserve_gateway_requests_total{{model="{MODEL}", result="ok"}}'
    wait_for("a scrape before the load", lambda: query(tokens) and len(query(finished)) == 2, 60)
    for _ in range(4):  # one token over and over, which n-grams predict
        client.completions.create(model="watched", prompt=[40] * 64, max_tokens=32, logit_bias={"40": 100})
    wait_for("a scrape after the load", lambda: query(tokens) == [4 * 32] and sum(query(finished)) == 4, 60)
    wait_for("the experts' counts", lambda: query(f'quantserve_expert_imbalance{{model="{MODEL}"}}'), 60)


def test_every_component_is_scraped(query):
    for job, pods in {"gateway": 2, "operator": 1}.items():
        assert query(f'up{{job="quantserve-{job}"}}') == [1] * pods
    assert query(f'up{{job="quantserve-workers", model="{MODEL}"}}') == [1]


def test_every_dashboard_query_returns_data(query):
    dashboard = json.loads((CHART / "monitoring/dashboard.json").read_text())
    expressions = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    assert len(expressions) > 20
    filled = [each.replace("$model", MODEL).replace("$__rate_interval", "5m") for each in expressions]
    assert [expression for expression in filled if not query(expression)] == []


def test_alerts_read_metrics_that_exist_and_notice_the_random_weights(query):
    names = set(re.findall(r"(?:quantserve_|vllm:)\w+", ALERTS.read_text()))
    assert [name for name in names if not query(name)] == []
    wait_for("the alert", lambda: query(f'ALERTS{{model="{MODEL}", alertname="QuantModelRejected"}}'), 30)
    wait_for("no other", lambda: not query(f'ALERTS{{model=~"|{MODEL}", alertname=~".*Blind|.*NotReady"}}'), 30)
