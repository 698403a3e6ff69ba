import json
from datetime import timedelta

import pytest

from quantserve_operator.builders.support import keys_secret
from quantserve_operator.decision.actions import CreateKeys
from quantserve_operator.decision.decide import decide
from quantserve_operator.decision.groups import Phase, find_groups
from quantserve_operator.decision.nodes import removal_taints
from quantserve_operator.decision.revisions import lacks_room
from quantserve_operator.model import SERVING
from quantserve_operator.status import Status
from tests.support.operator import NOW, model, observed, pods, revision, settings


@pytest.fixture
def pair():
    """A leader and a member, both ready on node1, with a mesh's proxy first."""
    pair = pods(model(parallelism={"tensor": 2, "pods": 2}))
    for pod in pair:
        pod["metadata"]["creationTimestamp"] = NOW.isoformat()
        pod["metadata"]["uid"] = pod["metadata"]["name"]
        pod["spec"]["nodeName"] = "node1"
        pod["spec"]["containers"].insert(0, {"name": "proxy"})
        set_ready(pod, True)
    return pair


def set_ready(pod, ready):
    pod["status"] = {"conditions": [{"type": "Ready", "status": str(ready), "lastTransitionTime": NOW.isoformat()}]}


def end(pod, **terminated):
    set_ready(pod, False)
    state = {"terminated": {"exitCode": 1, "finishedAt": NOW.isoformat()} | terminated}
    pod["status"]["containerStatuses"] = [{"name": "worker", "state": state}]


def groups(pods, seconds=0, node=None):
    taints = {"node1": removal_taints({"spec": node or {}})}
    return find_groups(observed(model(), pods=pods[::-1], removal_taints=taints, now=NOW + timedelta(seconds=seconds)))


def group(pods, **circumstances):
    (only,) = groups(pods, **circumstances)
    return only


def test_a_group_is_ready_only_when_every_pod_is(pair):
    assert group(pair).ready
    set_ready(pair[0], False)
    assert group(pair, seconds=9999).phase == Phase.STARTING  # a slow load is no failure


def test_a_pod_that_gets_no_sandbox_is_explained_in_time(pair):
    pair[1]["status"] = {"conditions": [{"type": "PodReadyToStartContainers", "status": "False"}]}
    assert group(pair, seconds=20).trouble is None
    assert "cannot mount a volume" in group(pair, seconds=200).trouble.message


def test_one_that_served_and_falls_silent_has_failed(pair):
    pair[0]["metadata"]["labels"][SERVING] = "true"
    set_ready(pair[1], False)
    assert group(pair, seconds=5).live
    assert group(pair, seconds=60).trouble.reason == "Unresponsive"


def test_the_leader_gets_time_to_say_why_it_failed(pair):
    end(pair[1], message="the leader is gone")
    assert (group(pair).phase, group(pair, seconds=20).phase) == (Phase.STARTING, Phase.FAILED)
    end(pair[0], message=json.dumps({"reason": "VerificationFailed", "message": "Garbage."}))
    assert (group(pair).trouble.reason, group(pair).trouble.message[-8:]) == ("VerificationFailed", "Garbage.")


def test_running_out_of_memory_outranks_what_followed_from_it(pair):
    end(pair[0], message=json.dumps({"reason": "RankFailed", "message": "Rank 1 died."}))
    end(pair[1], reason="OOMKilled", exitCode=137)
    assert group(pair).trouble.reason == "OutOfMemory"
    assert pair[1]["metadata"]["name"] in group(pair).trouble.message


def test_a_kubelets_eviction_is_reported(pair):
    pair[0]["status"] = {"phase": "Failed", "reason": "Evicted", "message": "The node was low on disk."}
    assert "(Evicted). The node was low on disk." in group(pair).trouble.message


def test_a_lost_pod_fails_its_group_and_a_deleted_one_drains_it(pair):
    assert group(pair[:1]).trouble.reason == "PodLost"
    pair[1]["metadata"]["deletionTimestamp"] = NOW.isoformat()
    assert group(pair).phase == Phase.DRAINING
    assert groups(pair[1:], seconds=300) == []  # its node is gone


def test_half_placed(pair):
    del pair[1]["spec"]["nodeName"]
    why = "0/2 nodes are available: 2 Insufficient nvidia.com/gpu. preemption: no victims"
    pair[1]["status"] = {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable", "message": why}]}
    assert group(pair).half_placed
    assert lacks_room(group(pair).trouble)
    assert group(pair).trouble.message.endswith("gpu. On a cluster without GPUs, set accelerator.type: CPU.")


def tainted(key, **more):
    return {"taints": [{"key": key, "effect": "NoSchedule", **more}]}


@pytest.mark.parametrize(
    ("node", "tolerations", "leaves"),
    [
        ({"unschedulable": True}, [], True),
        ({"unschedulable": True}, [{"operator": "Exists"}], False),
        (tainted("karpenter.sh/disrupted"), [{"key": "node.kubernetes.io/unschedulable", "operator": "Exists"}], True),
        (tainted("karpenter.sh/disrupted"), [{"key": "karpenter.sh/disrupted"}], False),
        (tainted("ToBeDeletedByClusterAutoscaler", value="17"), [{"operator": "Exists", "effect": "NoExecute"}], True),
        (tainted("DeletionCandidateOfClusterAutoscaler"), [], False),
    ],
)
def test_a_cordon_or_a_taint_for_removal_counts_unless_the_pods_tolerate_it(pair, node, tolerations, leaves):
    for pod in pair:
        pod["spec"]["tolerations"] = tolerations
    assert group(pair, node=node).cordoned == leaves


def test_a_sidecar_that_crashes_fails_its_group(pair):
    end(pair[0])
    pair[0]["status"]["containerStatuses"][0]["name"] = "proxy"
    assert "container proxy exited with code 1" in group(pair).trouble.message


def test_a_members_outage_outranks_the_leaders_loss_of_it(pair):
    end(pair[0], message=json.dumps({"reason": "RankFailed", "message": "A pod went away."}))
    end(pair[1], message=json.dumps({"reason": "HubUnreachable", "message": "No answer."}))
    assert group(pair).trouble.reason == "HubUnreachable"


def test_keys_that_could_not_be_made_are_explained_and_tried_again(pair):
    secret = keys_secret(model(), settings())
    waiting = {"reason": "CreateContainerConfigError", "message": f'secret "{secret["metadata"]["name"]}" not found'}
    set_ready(pair[0], False)
    pair[0]["status"]["containerStatuses"] = [{"name": "worker", "state": {"waiting": waiting}}]
    pinned = revision(model(parallelism={"tensor": 2, "pods": 2}))
    known = Status(current_revision=pinned.name, revisions=[pinned])
    status, actions = decide(observed(model(parallelism={"tensor": 2, "pods": 2}, status=known), pods=pair))
    assert "ResourceQuota" in status.condition("Ready").message
    assert CreateKeys(secret=secret) in actions


def test_a_pod_whose_labels_were_taken_off_has_left_its_group(pair):
    del pair[1]["metadata"]["labels"]
    assert group(pair).trouble.reason == "PodLost"
