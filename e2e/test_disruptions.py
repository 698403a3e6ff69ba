"""Under steady streaming load, nothing that an admin does on purpose loses a request."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from e2e.support.cluster import NAMESPACE, ROOT, SYSTEM, kubectl, run, wait_for
from e2e.support.load import Load, gateway_total
from e2e.support.models import name_of
from quantserve.kube import Kind


@pytest.fixture(scope="module")
def steady(deploy_for_module):
    return deploy_for_module("steady").await_settled()


@pytest.fixture
def load(client, steady):
    with Load(client, "steady") as load:
        load.check()
        yield load


def names(pods):
    return sorted(map(name_of, pods))


def scale(model, replicas):
    kubectl("scale", "qm", model.name, f"--replicas={replicas}")
    model.await_settled()
    assert len(model.pods("leader")) == replicas


def test_scaling_up_a_rollout_and_scaling_down(release, steady, load):
    first = steady.pods()
    scale(steady, 2)
    assert set(names(first)) < set(names(steady.pods()))
    reported = json.loads(kubectl("get", "qm", "steady", "--subresource=scale", "-o", "json").stdout)["status"]
    assert reported["replicas"] == len(kubectl("get", "pods", "-l", reported["selector"], "-o", "name").stdout.split())

    old = steady.pods()
    steady.patch(engine={"maxNumSeqs": 8})
    steady.await_replaced(old)
    load.check()
    scale(steady, 1)
    assert gateway_total(release, "steady", "resumes_total") == 0, "a replica was cut off, and did not drain"


def test_draining_the_node_of_a_sole_replica(steady, load):
    (pod,) = steady.pods()
    node = pod["spec"]["nodeName"]
    try:
        kubectl("drain", node, "--delete-emptydir-data", "--timeout=300s")
        (replacement,) = steady.await_settled().pods()
        assert replacement["spec"]["nodeName"] != node
    finally:
        kubectl("uncordon", node)


def test_restarting_the_gateway_and_the_operator(release, steady, load):
    before = names(steady.pods())
    release.restart("gateway")
    load.check()
    release.restart("operator")
    assert names(steady.await_settled().pods()) == before


def test_a_new_default_image_restarts_no_model(release, steady, load):
    before = names(steady.pods())
    try:
        release.upgrade("image.cpu=localhost/another:image")
        steady.patch(servedNames=["steady", "upgraded"])  # shows that the new operator has looked at it
        wait_for("the new name", lambda: "upgraded" in steady.status.get("servedNames", []))
        assert names(steady.await_settled().pods()) == before
    finally:
        release.upgrade()


def test_the_operator_outlives_an_api_server_restart(steady, load):
    before = names(steady.pods())
    run(ROOT / "e2e/cluster.sh", "restart-api")
    steady.patch(servedNames=["steady", "restarted"])
    wait_for("the new name", lambda: "restarted" in steady.status.get("servedNames", []))
    assert names(steady.await_settled().pods()) == before


def test_the_operator_recovers_from_losing_its_rights(release, steady, load):
    def log():
        return kubectl("logs", "deployment/quantserve-operator", namespace=SYSTEM).stdout

    binding = json.loads(kubectl("get", "clusterrolebinding", "quantserve-operator", "-o", "json").stdout)
    refusal = "quantmodels.quantserve.dev is forbidden"
    refusals = log().count(refusal)
    kubectl("patch", "clusterrolebinding", "quantserve-operator", "--type=merge", "-p", '{"subjects": []}')
    try:
        run(ROOT / "e2e/cluster.sh", "restart-api")  # rights are checked only when a watch begins
        steady.patch(servedNames=["steady", "forbidden"])
        wait_for("the models' watch to be refused four times", lambda: log().count(refusal) >= refusals + 4)
        assert not steady.status
    finally:
        restored = json.dumps({"subjects": binding["subjects"]})
        kubectl(
            "patch", "clusterrolebinding", "quantserve-operator", "--type=merge", "-p", restored, "--field-manager=helm"
        )
    wait_for("the new name", lambda: "forbidden" in steady.status.get("servedNames", []))
    assert release.pods("operator")[0]["status"]["containerStatuses"][0]["restartCount"] == 0


def test_evicting_a_member_of_two_replicas_at_once(api, client, deploy):
    model = deploy("pairs", replicas=2, parallelism={"pipeline": 2, "pods": 2}).await_settled()
    members = model.pods("member")

    def evict(pod):
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name_of(pod)}}
        path = f"/api/v1/namespaces/{NAMESPACE}/pods/{name_of(pod)}/eviction"
        return kubectl("create", "--raw", path, "-f", "-", input=body, check=False)

    def budget():
        return api.select(Kind("policy/v1", "poddisruptionbudgets"), "quantserve.dev/model=pairs")[0]["status"]

    wait_for("the budget to cover both", lambda: (budget()["currentHealthy"], budget()["disruptionsAllowed"]) == (4, 1))
    with Load(client, "pairs") as load, ThreadPoolExecutor() as pool:
        load.check()
        results = list(pool.map(evict, members))
        assert sorted(result.returncode for result in results) == [0, 1]
        (evicted,) = (pod for pod, result in zip(members, results, strict=True) if result.returncode == 0)
        (spared,) = (pod for pod in members if pod is not evicted)
        assert "disruption budget" in evict(spared).stderr
        model.await_replaced([evicted])
