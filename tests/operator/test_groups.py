import json
from datetime import timedelta

import pytest

from quantserve_operator.groups import Phase, observe
from quantserve_operator.model import SERVING
from quantserve_operator.revisions import lacks_room
from tests.support.operator import NOW, model, pods


@pytest.fixture
def pair():
    """A leader and a member, both ready on node1."""
    pair = pods(model(parallelism={"tensor": 2, "pods": 2}))
    for pod in pair:
        pod["metadata"]["creationTimestamp"] = NOW.isoformat()
        pod["spec"]["nodeName"] = "node1"
        set_ready(pod, True)
    return pair


def set_ready(pod, ready):
    pod["status"] = {"conditions": [{"type": "Ready", "status": str(ready), "lastTransitionTime": NOW.isoformat()}]}


def end(pod, **terminated):
    set_ready(pod, False)
    state = {"terminated": {"exitCode": 1, "finishedAt": NOW.isoformat()} | terminated}
    pod["status"]["containerStatuses"] = [{"name": "worker", "state": state}]


def group(pods, seconds=0, cordoned=()):
    (only,) = observe(reversed(pods), cordoned, NOW + timedelta(seconds=seconds))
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
    assert observe(pair[1:], (), NOW + timedelta(minutes=5)) == []  # its node is gone


def test_half_placed(pair):
    del pair[1]["spec"]["nodeName"]
    why = "0/2 nodes are available: 2 Insufficient nvidia.com/gpu. preemption: no victims"
    pair[1]["status"] = {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable", "message": why}]}
    assert group(pair).half_placed
    assert lacks_room(group(pair).trouble)
    assert group(pair).trouble.message.endswith("nvidia.com/gpu.")


def test_a_cordon_counts_unless_the_pods_tolerate_it(pair):
    assert group(pair, cordoned={"node1"}).cordoned
    for pod in pair:
        pod["spec"]["tolerations"] = [{"operator": "Exists"}]
    assert not group(pair, cordoned={"node1"}).cordoned
