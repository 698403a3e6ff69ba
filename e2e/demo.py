"""`make demo`: from an empty local cluster to an answer and its metrics. e2e/run.sh starts this on that cluster."""

import contextlib
import os
from pathlib import Path

import httpx
from openai import OpenAI

from e2e.support import prometheus
from e2e.support.checkpoints import SMOL
from e2e.support.cluster import NAMESPACE, ROOT, SYSTEM, Api, Release, create_namespace, run, wait_for
from e2e.support.models import Model

PROMETHEUS = "10.200.0.1:9090"  # on the first node
QUESTION = "What is the capital of France?"
PANELS = ("Time to first token", "Tokens a minute by key", "Bits per byte")


def main():
    with contextlib.closing(Api()) as api:
        print("Installing the chart...", flush=True)
        for name in (SYSTEM, NAMESPACE):
            create_namespace(name)
        release = Release(api)
        release.upgrade()

        print("Applying a QuantModel: SmolLM2-135M in int4. It is inspected, loaded and verified...", flush=True)
        model = Model(api, "chat").apply(model=SMOL, quantization="int4").await_settled()
        print(model.kubectl("get", "qm").stdout, flush=True)

        start_prometheus(api)
        gateway = f"{release.cluster_ip}:8000"
        ask(gateway, release.api_key)
        show_queries()
        print_next_steps(gateway, release.api_key)


def start_prometheus(api):
    """As one of the first node's daemons, so that it ends with the cluster."""
    data = Path(os.environ["CLUSTER_STATE"]) / "data"
    prometheus.write_config(api, data / "prometheus.yml")
    flags = [f"--config.file={data}/prometheus.yml", f"--storage.tsdb.path={data}/prometheus"]
    run(ROOT / "e2e/cluster.sh", "daemon", "prometheus", *flags, f"--web.listen-address={PROMETHEUS}")
    wait_for("Prometheus' first scrape", lambda: len(query("quantserve_gateway_replicas == 1")) == 2, 60)


def ask(gateway, key):
    with OpenAI(base_url=f"http://{gateway}/v1", api_key=key) as client:
        messages = [{"role": "user", "content": QUESTION}]
        reply = client.chat.completions.create(model="chat", messages=messages, max_tokens=40, temperature=0)
    print(f"> {QUESTION}\n{reply.choices[0].message.content}\n", flush=True)


def query(expression):
    try:
        reply = httpx.get(f"http://{PROMETHEUS}/api/v1/query", params={"query": expression}).raise_for_status()
    except httpx.HTTPError:  # it is starting
        return []
    return [float(result["value"][1]) for result in reply.json()["data"]["result"]]


def show_queries():
    queries = dict(reversed(prometheus.dashboard_queries(".*")))  # each panel's first
    wait_for("a scrape after the answer", lambda: all(any(query(queries[title])) for title in PANELS), 60)
    print("Some of the dashboard's queries, from a Prometheus that scrapes this cluster:")
    for title in PANELS:
        print(f"  {title}: {', '.join(f'{value:.3g}' for value in query(queries[title]))}\n    {queries[title]}")


def print_next_steps(gateway, key):
    print(f"""
The cluster stays up, on a network of its own. To reach it:

  e2e/run.sh demo run kubectl -n {NAMESPACE} describe qm chat
  e2e/run.sh demo forward 8000 {gateway} &
  curl -H 'Authorization: Bearer {key}' http://127.0.0.1:8000/v1/models
  e2e/run.sh demo forward 9090 {PROMETHEUS} &      # Prometheus, at http://127.0.0.1:9090

For the dashboard, add that address to a Grafana as a Prometheus data source, and import
{prometheus.DASHBOARD.relative_to(ROOT)}. `make demo-down` removes the cluster.""")


if __name__ == "__main__":
    main()
