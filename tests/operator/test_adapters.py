"""spec.adapters, through the real `decide`."""

import json
from dataclasses import replace

import pytest

from quantserve_operator.builders import adapter_list
from quantserve_operator.builders.pods import group_pods
from quantserve_operator.decision.served_names import Claimant, Name, settle
from quantserve_operator.model import ADAPTERS, Key, Model
from quantserve_operator.status import AdapterVersion
from tests.support.operator import NOW, model, revision, settings
from tests.support.simulated_cluster import MISMATCH, OUTAGE, SimulatedCluster

EDIT = {"engine": {"maxNumSeqs": 2}}


def listed(**sources):
    return [{"name": name, "source": f"hf://org/{source}"} for name, source in sources.items()]


def state(cluster, name="a"):
    return next(adapter for adapter in cluster.status.adapters if adapter.name == name)


def versions_during(cluster, ticks=12):
    seen = set()
    for _ in range(ticks):
        cluster.run(1)
        seen |= set(cluster.versions("a"))
    return seen


def test_adding_replacing_and_removing_restarts_nothing_and_leaves_no_gap():
    cluster = SimulatedCluster(2, replicas=2)
    pods = [pod["metadata"]["name"] for pod in cluster.pods]
    cluster.apply(adapters=listed(a="one"))
    cluster.run(1)
    assert (state(cluster).state, cluster.status.condition("Reconciling").status) == ("Loading", "True")
    cluster.run(8)
    assert (state(cluster).state, state(cluster).message) == ("Ready", "Ready on 2 of 2 replicas.")

    cluster.apply(adapters=listed(a="two"))
    assert versions_during(cluster) == {"org/one", "org/two"}
    assert cluster.versions("a") == ["org/two"] * 2 and state(cluster).previous is None
    cluster.restart_operator()
    assert cluster.reconcile().actions == []

    cluster.apply()
    cluster.run(2)
    assert (cluster.versions("a"), cluster.status.adapters) == ([None] * 2, None)
    assert cluster.status.condition("AdaptersReady") is None
    assert [pod["metadata"]["name"] for pod in cluster.pods] == pods


def test_all_replicas_get_one_version_although_its_branch_moves():
    cluster = SimulatedCluster(4, replicas=3)
    cluster.apply(adapters=listed(a="one"))
    seen = set()
    for tick in range(20):
        cluster.branches["org/one"] = f"commit{tick}"
        if tick == 10:
            cluster.delete(cluster.pods[0])
        seen |= versions_during(cluster, 1)
    assert seen == {None, "commit0"} and cluster.versions("a") == ["commit0"] * 3


def test_a_refused_replacement_harms_nothing_and_a_new_replica_gets_the_previous_version():
    cluster = SimulatedCluster(3, replicas=2, adapters=listed(a="one", b="other"))
    cluster.adapter_fates["org/bad"] = MISMATCH
    cluster.apply(adapters=listed(a="bad", b="other"))
    assert versions_during(cluster) == {"org/one"}
    cluster.delete(cluster.pods[0])
    cluster.run(10)
    assert cluster.versions("a") == ["org/one"] * 2
    assert (state(cluster).state, state(cluster, "b").state) == ("Refused", "Ready")
    assert state(cluster).message == "It matches no module. The previous version, from hf://org/one, is served."
    assert [cluster.reason(kind) for kind in ("Ready", "Stalled")] == ["Serving", "AdapterRefused"]
    assert [event.reason for event in cluster.events].count(MISMATCH["reason"]) == 1

    cluster.branches["org/one"] = "moved"
    cluster.apply()
    assert versions_during(cluster) == {"org/one"} and state(cluster).state == "Ready"


def test_a_replica_that_refuses_what_its_peer_holds_keeps_no_older_version():
    cluster = SimulatedCluster(2, replicas=2, adapters=listed(a="one"))
    cluster.adapter_fates["org/two", cluster.pods[1]["metadata"]["name"]] = MISMATCH
    cluster.apply(adapters=listed(a="two"))
    cluster.run(12)
    assert set(cluster.versions("a")) == {"org/two", None}
    assert state(cluster).message == "Ready on 1 of 2 replicas. It matches no module."


@pytest.mark.parametrize(
    ("fate", "meanwhile", "later"),
    [
        (OUTAGE, "Loading", "Ready"),
        ({"reason": "ModelNotFound", "message": "There is none."}, "Refused", "Ready"),
        (MISMATCH, "Refused", "Refused"),
    ],
)
def test_what_can_be_mended_elsewhere_is_tried_again(fate, meanwhile, later):
    cluster = SimulatedCluster(1)
    cluster.adapter_fates["org/one"] = fate
    cluster.apply(adapters=listed(a="one"))
    cluster.run(8)
    assert state(cluster).state == meanwhile and fate["message"] in state(cluster).message
    cluster.adapter_fates.clear()
    cluster.run(25)
    assert state(cluster).state == later


def test_a_rollout_waits_for_the_adapters_but_not_for_ever():
    cluster = SimulatedCluster(3, replicas=2, adapters=listed(a="one"))
    new = cluster.apply(**EDIT)
    for _ in range(25):
        cluster.run(1)
        assert cluster.versions("a").count("org/one") >= 2
    assert cluster.serving == [new] * 2

    stuck = cluster.apply(engine={"maxNumSeqs": 3})
    cluster.adapter_fates["org/one", stuck] = OUTAGE
    cluster.run(150)
    assert cluster.serving == [stuck] * 2


def test_an_adapter_that_only_the_new_base_takes_arrives_with_it():
    cluster = SimulatedCluster(2, adapters=listed(a="one"))
    cluster.adapter_fates["org/two", cluster.first] = MISMATCH
    cluster.apply(**EDIT, adapters=listed(a="two"))
    for _ in range(20):
        cluster.run(1)
        assert any(cluster.versions("a"))
    assert (cluster.versions("a"), state(cluster).refusal, state(cluster).previous) == (["org/two"], None, None)


@pytest.mark.parametrize("older", ["image", "operator"])
def test_a_replica_of_an_older_release_is_named_with_the_remedy(older):
    cluster = SimulatedCluster(2)
    if older == "image":
        cluster.too_old.add(cluster.first)
    else:
        cluster.pods[0]["metadata"]["annotations"].clear()
    cluster.apply(adapters=listed(a="one"))
    cluster.run(5)
    assert (state(cluster).state, cluster.reason("Ready"), cluster.started) == ("Unsupported", "Serving", [])
    assert "restartedAt" in state(cluster).message
    cluster.body["metadata"]["annotations"] = {"quantserve.dev/restartedAt": "now"}
    cluster.run(15)
    assert state(cluster).state == "Ready"


def test_a_claim_that_the_pods_lack_is_explained_and_new_pods_mount_it():
    on_claim = [{"name": "a", "source": "pvc://loras/a"}]
    cluster = SimulatedCluster(1, adapters=on_claim)
    assert (state(cluster).state, state(cluster).reason) == ("Refused", "ClaimNotMounted")

    pair = model(adapters=on_claim, cache={"claimName": "cache"}, parallelism={"tensor": 2, "pods": 2})
    leader, member = group_pods(pair, revision(pair), "g", settings(), adapter_claims=["cache", "loras"])
    for pod in (leader, member):
        paths = [mount["mountPath"] for mount in pod["spec"]["containers"][0]["volumeMounts"]]
        assert sorted(path for path in paths if "claims" in path) == ["/claims/cache", "/claims/loras"]
    assert (adapter_list.ids(leader), adapter_list.ids(member)) == ({}, None)


def test_the_longest_list_fits_in_a_pods_annotations():
    longest = AdapterVersion(id="i" * 8, source="s3://" + "s" * 507, revision="r" * 128, version="v" * 128)
    text = adapter_list.text({f"{index:0128}": longest for index in range(256)})
    assert len(json.loads(text)["adapters"]) == 256 and len(ADAPTERS + text) < 250 << 10


def settled_names(spec, status, recorded, rival=None):
    metadata = {"name": "chat", "namespace": "team", "uid": "u", "generation": 1, "creationTimestamp": "2"}
    body = {"metadata": metadata, "spec": {"model": "hf://org/model"} | spec, "status": status}
    own = Claimant.of(body)
    rivals = [replace(own, key=rival, claimed=("a",), listed=("a",))] if rival else []
    return settle(Model.parse(body), [Name(name="a", recorded=recorded, claimants=[own, *rivals])], NOW)


@pytest.mark.parametrize(
    ("spec", "status", "base", "adapter"),
    [
        ({"adapters": listed(a="one")}, {}, [], ["a"]),
        ({"adapters": listed(a="one")}, {"servedNames": ["a"]}, [], ["a"]),
        ({}, {"adapterNames": ["a"]}, [], []),
        ({"servedNames": ["a"]}, {"adapterNames": ["a"]}, ["a"], []),
    ],
)
def test_an_adapters_name_never_leads_to_the_base(spec, status, base, adapter):
    result = settled_names(spec, status, Key("team", "chat"))
    assert (result.held, result.held_by_adapters) == (base, adapter)


@pytest.mark.parametrize(("namespace", "remedy"), [("other", "ask for a@team"), ("team", "give the adapter another")])
def test_an_adapter_takes_no_name_from_another_model(namespace, remedy):
    holder = Key(namespace, "holder")
    result = settled_names({"adapters": listed(a="one")}, {}, holder, rival=holder)
    assert (result.held_by_adapters, result.won, result.refused) == ([], [], [])
    assert remedy in result.refused_to_adapters[0]
