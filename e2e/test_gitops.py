"""The chart as a GitOps tool applies it, and keys that change while requests go on."""

import re

import httpx
import pytest
import yaml

from e2e.support.cluster import CHART, NAMESPACE, ROOT, SYSTEM, kubectl, run, values, wait_for
from e2e.support.load import Load, gateway_total

KEYS = [{"name": "default"}, {"name": "second"}]


@pytest.fixture(scope="module")
def model(deploy_for_module):
    return deploy_for_module("steady", verification={"mode": "Skip"}).await_settled()


def key_secrets(release):
    return [release.secret(name) for name in ("worker-key", "gateway-keys")]


def test_the_chart_applied_twice_from_helm_template_changes_no_key(model, release, client):
    before = key_secrets(release)
    with Load(client, "steady", streams=2):
        for _ in range(2):
            rendered = run("helm", "template", "quantserve", CHART, "-n", SYSTEM, "-f", "-", input=values()).stdout
            [job] = [each["metadata"]["name"] for each in yaml.safe_load_all(rendered) if each["kind"] == "Job"]
            kubectl("apply", "-f", "-", input=rendered, namespace=SYSTEM)
            kubectl("wait", f"job/{job}", "--for=condition=Complete", "--timeout=120s", namespace=SYSTEM)
            kubectl("delete", "job", job, namespace=SYSTEM)  # as Argo CD does, so that it runs at each sync
        release.restart("gateway")
    assert key_secrets(release) == before


def test_the_worker_key_rotates_by_the_commands_in_the_docs(model, release, client):
    section = (ROOT / "docs/security.md").read_text().split("### Rotating the worker key")[1]
    begin, end = (
        each.replace("-n quantserve ", f"-n {SYSTEM} ") for each in re.findall(r"```sh\n(.*?)```", section, re.S)[:2]
    )
    old_key, old_pods = release.secret("worker-key")["key"], model.pods()
    with Load(client, "steady", streams=2) as load:
        run("bash", "-ec", begin)
        assert release.secret("worker-key")["previous"] == old_key != release.secret("worker-key")["key"]
        release.refresh_volumes("operator")
        model.await_replaced(old_pods)
        load.check()
        run("bash", "-ec", end)
    assert release.secret("worker-key").keys() == {"key"}
    assert gateway_total(release, "steady", "worker_key_refusals_total") == 0


def test_a_client_key_comes_with_its_limits_and_goes_with_no_restart(model, release, client):
    pods = release.pods("gateway")
    urls = [f"http://{pod['status']['podIP']}:8000/v1/completions" for pod in pods]

    def ask(url, key, max_tokens=0):
        body = {"model": "steady", "prompt": [1], "max_tokens": max_tokens, "ignore_eos": True}
        return httpx.post(url, json=body, headers={"authorization": f"Bearer {key}"}, timeout=120)

    with Load(client, "steady", streams=2):
        release.upgrade(keys=[*KEYS, {"name": "team", "namespaces": [NAMESPACE], "tokensPerMinute": 200}])
        key = release.key(f"team.{NAMESPACE}")
        release.refresh_volumes("gateway")
        wait_for("the limit", lambda: all("x-ratelimit-limit-tokens" in ask(url, key).headers for url in urls), 120)
        assert ask(urls[0], key, max_tokens=200).status_code == 200
        wait_for("the other pod to count the first one's tokens", lambda: is_limited(ask(urls[1], key)), 30)

        release.upgrade()
        release.refresh_volumes("gateway")
        wait_for("the key to be revoked", lambda: all(ask(url, key).status_code == 401 for url in urls), 120)
    assert [pod["metadata"]["uid"] for pod in release.pods("gateway")] == [pod["metadata"]["uid"] for pod in pods]


def is_limited(reply):
    """By more tokens than the few that asking has used."""
    used = re.search(r"has used (\d+) tokens", reply.text)
    return reply.status_code == 429 and int(used[1]) > 200


def test_the_network_policies_allow_what_was_seen_and_keep_strangers_from_the_ranks(model, release, traffic):
    expected = {("gateway", "leader", 8001), ("gateway", "gateway", 9090)}
    wait_for("the connections to be judged", lambda: expected <= traffic.allowed | traffic.denied, 30)
    assert not traffic.denied
    [leader], gateway = model.pods(), release.pods("gateway")[0]
    neighbour = {"metadata": {"namespace": NAMESPACE}, "status": {"podIP": "10.244.9.9"}}
    for source in (neighbour, gateway):
        assert [traffic.allows(source, leader, port) for port in (8002, 6379)] == [False, False]
    assert traffic.allows(leader, leader, 8002)
    assert not traffic.allows(neighbour, gateway, 22)
