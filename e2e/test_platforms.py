"""Meshes, node autoscalers, blue-green names and a second operator: none loses a request of one steady load."""

import os
import signal

import pytest

from e2e.support import mesh
from e2e.support.cluster import SYSTEM, kubectl, wait_for
from e2e.support.load import Load, gateway_total
from e2e.support.models import host_pids, name_of
from quantserve.kube import PODS, Kind
from quantserve_operator.kinds import JOBS, LEASES


@pytest.fixture(scope="module")
def models(deploy_for_module):
    blue = deploy_for_module("blue", servedNames=["front"])
    green = deploy_for_module("green")
    return blue.await_settled(), green.await_settled()


@pytest.fixture
def load(client, models):
    with Load(client, "front", streams=2) as load:
        load.check()
        yield load


def test_a_name_passes_to_another_model_and_back(release, models, load):
    blue, green = models

    def await_holder(holder, other):
        def passed():
            return "front" in holder.status.get("servedNames", []) and "front" not in other.status["servedNames"]

        wait_for(f"the name to pass to {holder.name}", lambda: other.status and passed())
        before = gateway_total(release, holder.name, "requests_total")
        load.check()
        assert gateway_total(release, holder.name, "requests_total") > before

    blue.patch(servedNames=["blue"])  # the worse order: for a while no spec claims it
    wait_for("the operator to see that", lambda: blue.status)
    load.check()
    green.patch(servedNames=["front"])
    await_holder(green, blue)
    blue.patch(servedNames=["front"])
    await_holder(blue, green)
    green.await_reason("Ready", "NameTaken")
    green.delete()


def test_a_sidecar_comes_first_in_the_pod_and_in_the_job(api, models, load, tmp_path):
    blue, _ = models
    old = blue.pods()
    with mesh.injecting(tmp_path):
        blue.patch(podTemplate={"metadata": {"labels": mesh.LABELS}})
        kubectl("wait", "qm/blue", "--for=condition=Reconciling=false", "--timeout=300s")
        kubectl("wait", "qm/blue", "--for=condition=Stalled=false", "--timeout=0")
        assert kubectl("get", "qm", "blue", "--no-headers").stdout.split()[-3:-1] == ["Serving", "Complete"]
        assert blue.status["currentRevision"] == blue.status["lastGoodRevision"]
        blue.await_replaced(old)
    pods = api.select(PODS, "mesh=on")
    assert [[container["name"] for container in pod["spec"]["containers"]] for pod in pods] == [["proxy", "worker"]] * 2

    def has_ended():
        (job,) = api.select(JOBS, "mesh=on")
        return {"Complete", "Failed"} & {condition["type"] for condition in job["status"].get("conditions", [])}

    wait_for("the Job to end, so that it can expire", has_ended)


def test_a_node_is_tainted_for_removal_while_the_quota_of_secrets_is_full(api, models, load):
    blue, _ = models
    (pod,) = blue.pods()
    node = pod["spec"]["nodeName"]
    kubectl("create", "quota", "no-secrets", "--hard=secrets=0")
    try:
        wait_for("the quota", lambda: api.get(Kind("v1", "resourcequotas"), "no-secrets")["status"].get("used"))
        kubectl("taint", "node", node, "karpenter.sh/disrupted:NoSchedule")
        blue.await_replaced([pod])
        assert [each["spec"]["nodeName"] != node for each in blue.pods()] == [True]
    finally:
        kubectl("taint", "node", node, "karpenter.sh/disrupted-", check=False)
        kubectl("delete", "quota", "no-secrets")


def test_the_leading_operator_is_killed_during_a_rollout(api, release, models, load):
    def holder():
        return api.get(LEASES, "quantserve-operator", SYSTEM)["spec"]["holderIdentity"]

    blue, _ = models
    old = blue.pods()
    release.upgrade("operator.replicas=2")
    try:
        (leader,) = (pod for pod in release.pods("operator") if name_of(pod) == holder())
        kubectl("annotate", "qm", "blue", "quantserve.dev/restartedAt=now")
        kubectl("wait", "qm/blue", "--for=jsonpath={.status.restartedAt}=now")
        wait_for("the new replica to start", lambda: len(blue.pods()) == 2)
        os.kill(host_pids(leader)[0], signal.SIGKILL)  # so that it cannot release the Lease
        kubectl("delete", "pod", name_of(leader), "--force", namespace=SYSTEM)
        blue.await_replaced(old)
        assert holder() != name_of(leader)
        assert len(blue.pods()) == 1
    finally:
        release.upgrade()
        wait_for("one operator to be left", lambda: len(release.pods("operator")) == 1)
