"""A real Prometheus scrapes what the chart's PodMonitors select, and answers the dashboard's queries."""

import math
import re
import subprocess

import httpx
import pytest

from e2e.support.checkpoints import TINY_EXPERTS
from e2e.support.cluster import NAMESPACE, wait_for
from e2e.support.prometheus import ALERTS, dashboard_queries, write_config
from quantserve.bench.serving import free_ports

MODEL = f"watched@{NAMESPACE}"


@pytest.fixture(scope="module")
def model(deploy_for_module):
    spec = {"model": TINY_EXPERTS, "speculative": {"method": "NGram"}, "verification": {"mode": "Warn"}}
    return deploy_for_module("watched", **spec).await_settled()


@pytest.fixture(scope="module")
def query(tmp_path_factory, api, model):
    """`query(promql)` gives the values that are numbers."""
    folder, [port] = tmp_path_factory.mktemp("prometheus"), free_ports(1)
    write_config(api, folder / "prometheus.yml")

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
    by_key = f'quantserve_gateway_key_model_tokens_total{{model="{MODEL}", key="default", type="completion"}}'
    wait_for("the key's usage", lambda: sum(query(by_key)) == 4 * 32, 60)
    wait_for("the experts' counts", lambda: query(f'quantserve_expert_imbalance{{model="{MODEL}"}}'), 60)


def test_every_component_is_scraped(query):
    for job, pods in {"gateway": 2, "operator": 1}.items():
        assert query(f'up{{job="quantserve-{job}"}}') == [1] * pods
    assert query(f'up{{job="quantserve-workers", model="{MODEL}"}}') == [1]


def test_every_dashboard_query_returns_data(query):
    expressions = [expression for _, expression in dashboard_queries(MODEL)]
    assert len(expressions) > 20
    assert [expression for expression in expressions if not query(expression)] == []


def test_alerts_read_metrics_that_exist_and_notice_the_random_weights(query):
    names = set(re.findall(r"(?:quantserve_|vllm:)\w+", ALERTS.read_text()))
    assert [name for name in names if not query(name)] == []
    wait_for("the alert", lambda: query(f'ALERTS{{model="{MODEL}", alertname="QuantModelRejected"}}'), 30)
    wait_for("no other", lambda: not query(f'ALERTS{{model=~"|{MODEL}", alertname=~".*Blind|.*NotReady"}}'), 30)
