"""What Flux and Argo CD make of the status that `decide` writes. Argo CD's check runs in Lua 5.1, as it does there."""

from pathlib import Path

import pytest
from lupa.lua51 import LuaRuntime

from quantserve_operator.decision.decide import decide
from quantserve_operator.decision.served_names import Claimant, Name
from quantserve_operator.model import RESTARTED_AT
from tests.support.operator import observed
from tests.support.simulated_cluster import CRASH, GARBAGE, SimulatedCluster

CHECK = (Path(__file__).parents[2] / "examples/argocd/health.lua").read_text()


def argo_cd(body):
    lua = LuaRuntime()
    lua.globals().obj = lua.table_from(body, recursive=True)
    lua.execute("string, table, math, os = nil")  # Argo CD opens these only on request
    health = lua.execute(CHECK)
    assert health.message
    return health.status


def kstatus(body):
    """The rules of sigs.k8s.io/cli-utils for a custom resource, in their order."""
    conditions = {each["type"]: each["status"] for each in body["status"]["conditions"]}
    if body["status"]["observedGeneration"] != body["metadata"]["generation"] or conditions["Reconciling"] == "True":
        return "InProgress"
    if conditions["Stalled"] == "True":
        return "Failed"
    return "Current" if conditions["Ready"] == "True" else "InProgress"


def verdicts(cluster):
    return argo_cd(cluster.body), kstatus(cluster.body)


HEALTHY, WORKING, FAILED = ("Healthy", "Current"), ("Progressing", "InProgress"), ("Degraded", "Failed")


@pytest.mark.parametrize(("room", "fate", "outcome"), [(2, None, HEALTHY), (2, GARBAGE, FAILED), (1, None, FAILED)])
def test_a_rollout_is_in_progress_until_it_has_succeeded_or_failed(room, fate, outcome):
    cluster = SimulatedCluster(room)
    assert verdicts(cluster) == HEALTHY
    cluster.fates[cluster.apply(quantization="int4")] = fate
    seen = [verdicts(cluster)]
    for _ in range(20):
        cluster.run(ticks=1)
        seen.append(verdicts(cluster))
        assert cluster.status.condition("Ready").status == "True"
    assert seen == [WORKING] * seen.index(outcome) + [outcome] * seen.count(outcome)
    assert seen.index(outcome) > 3


def test_a_spec_that_fails_its_inspection_has_failed():
    cluster = SimulatedCluster(room=2)
    cluster.apply(model="pvc://absent/model")
    cluster.run(ticks=1)
    assert verdicts(cluster) == FAILED
    assert "no PersistentVolumeClaim absent" in cluster.status.condition("Stalled").message


def test_a_model_that_keeps_crashing_has_failed_until_it_recovers():
    cluster = SimulatedCluster(room=2)
    cluster.fates[cluster.first] = CRASH
    cluster.pods.clear()
    cluster.run(ticks=20)
    assert verdicts(cluster) == FAILED
    cluster.fates.clear()
    cluster.run()
    assert verdicts(cluster) == HEALTHY


def test_a_name_is_work_in_progress_until_the_model_lists_it():
    stopped = SimulatedCluster(room=1, replicas=0).model
    claimants = [Claimant(key=stopped.key, created="2030", claimed=("chat",))]
    for recorded, listed, working in [(None, [], "True"), (stopped.key, ["chat"], "False")]:
        names = [Name(name="chat", recorded=recorded, claimants=claimants)]
        status, _ = decide(observed(stopped, names=names, needed_replicas=0))
        assert (status.served_names, status.condition("Reconciling").status) == (listed, working)


def test_argo_cd_sees_a_restart_before_the_operator_does():
    cluster = SimulatedCluster(room=2)
    cluster.body["metadata"]["annotations"] = {RESTARTED_AT: "now"}
    assert argo_cd(cluster.body) == "Progressing"
    cluster.run()
    assert (verdicts(cluster), len(cluster.started)) == (HEALTHY, 1)


def test_argo_cd_takes_a_new_model_for_progressing_and_a_stopped_one_for_healthy():
    assert argo_cd({"metadata": {"generation": 1}}) == "Progressing"
    assert argo_cd(SimulatedCluster(room=1, replicas=0).body) == "Healthy"
