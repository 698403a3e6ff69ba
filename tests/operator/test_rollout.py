"""Rollouts, one situation at a time, through the real `decide`."""

import pytest

from quantserve_operator.decision import revisions, rollout
from quantserve_operator.decision.groups import Group, Phase
from quantserve_operator.decision.observed import Report
from tests.support.operator import NOW, settings
from tests.support.simulated_cluster import CRASH, FULL, GARBAGE, SimulatedCluster

TWO_PODS = {"tensor": 2, "pods": 2}


@pytest.mark.parametrize("replicas", [1, 2, 5])
def test_with_room_a_rollout_keeps_full_strength_and_adds_one_group_at_most(replicas):
    cluster = SimulatedCluster(room=99, replicas=replicas)
    new = cluster.apply(quantization="int4")
    cluster.run()
    assert cluster.serving == cluster.started == [new] * replicas
    assert (min(cluster.ready_counts), max(cluster.live_counts)) == (replicas, replicas + 1)
    assert cluster.reason("Progressing") == "Complete"


@pytest.mark.parametrize(("room", "replicas"), [(2, 2), (5, 5), (3, 4), (2, 6)])
def test_on_a_full_cluster_one_replica_is_down_at_a_time(room, replicas):
    cluster = SimulatedCluster(room, replicas=replicas)
    new = cluster.apply(quantization="int4")
    cluster.run()
    assert cluster.serving == [new] * room
    assert min(cluster.ready_counts) == room - 1


def test_a_full_quota_is_not_waited_out():
    cluster = SimulatedCluster(room=9, replicas=2)
    cluster.quota = 2
    new = cluster.apply(quantization="int4")
    cluster.run(ticks=20)
    assert (cluster.serving, min(cluster.ready_counts)) == ([new] * 2, 1)


@pytest.mark.parametrize(("room", "fewest"), [(9, 3), (3, 2)])
@pytest.mark.parametrize(("fate", "tries"), [(GARBAGE, 1), (CRASH, 3)])
def test_a_bad_revision_is_given_up_and_the_last_good_one_restored(room, fewest, fate, tries):
    cluster = SimulatedCluster(room, replicas=3)
    bad = cluster.apply(quantization="int4")
    cluster.fates[bad] = fate
    cluster.run()
    assert cluster.serving == [cluster.first] * 3
    assert (cluster.started.count(bad), min(cluster.ready_counts)) == (tries, fewest)
    assert (cluster.reason("Progressing"), cluster.reason("Ready")) == ("RolloutFailed", "ServingPreviousRevision")

    cluster.apply()
    cluster.run()
    assert (cluster.started, cluster.reason("Ready")) == ([], "Serving")


def test_hub_outages_do_not_use_up_a_revisions_tries():
    cluster = SimulatedCluster(9)
    new = cluster.apply(quantization="int4")
    cluster.hub_is_down = True
    cluster.run(ticks=30)
    assert cluster.started.count(new) > 3 and cluster.reason("Progressing") == "RollingOut"
    cluster.hub_is_down = False
    while len(cluster.groups) < 2:
        cluster.run(ticks=1)
    cluster.pods[-1]["status"] |= {"phase": "Failed", "reason": "Evicted"}
    cluster.run()
    assert cluster.serving == [new]


def test_a_few_old_revisions_are_shown_but_one_applied_again_is_tried_anew():
    cluster = SimulatedCluster(room=9)
    for length in range(2, 9):
        cluster.apply(engine={"maxModelLen": length})
        cluster.run(ticks=9)
    assert len(cluster.status.revisions) == 3
    cluster.apply(engine={"maxModelLen": 7})
    cluster.run(ticks=1)
    assert cluster.status.current.state == "Unproven"


def test_a_lost_status_takes_no_replica_down():
    cluster = SimulatedCluster(room=9, replicas=2)
    cluster.body["status"] = {}
    cluster.jobs.clear()
    cluster.run()
    assert (cluster.started, min(cluster.ready_counts), cluster.reason("Progressing")) == ([], 2, "Complete")


def test_a_sole_replica_goes_only_with_allow_downtime():
    cluster = SimulatedCluster(room=1)
    cluster.apply(quantization="int4")
    cluster.run()
    assert (cluster.serving, cluster.reason("Progressing")) == ([cluster.first], "RolloutBlocked")
    new = cluster.apply(quantization="int4", rollout={"allowDowntime": True})
    cluster.run()
    assert cluster.serving == [new]


def test_a_blocked_rollout_waits_past_its_deadline():
    cluster = SimulatedCluster(room=1, rollout={"progressDeadlineSeconds": 60})
    new = cluster.apply(quantization="int4")
    cluster.run()
    assert cluster.reason("Progressing") == "RolloutBlocked"
    cluster.nodes["new"] = []
    cluster.run()
    assert cluster.serving == [new]


@pytest.mark.parametrize(("is_announced", "minutes"), [(False, 1), (True, 12)])
@pytest.mark.parametrize("layout", [{}, TWO_PODS])
def test_a_node_that_takes_minutes_to_arrive_costs_no_replica(is_announced, minutes, layout):
    cluster = SimulatedCluster(room=5 if layout else 2, replicas=2, parallelism=layout)
    cluster.autoscaler_is_adding = is_announced
    new = cluster.apply(quantization="int4")
    cluster.run(ticks=6 * minutes)
    assert min(cluster.ready_counts) == 2
    if is_announced:  # and a half-placed group keeps the node that it has
        assert (cluster.started, cluster.reason("Scheduled")) == ([new], "WaitingForNode")
    cluster.nodes["new"] = []
    cluster.run()
    assert (cluster.serving, min(cluster.ready_counts)) == ([new] * 2, 2)


def test_an_announced_node_that_never_comes_is_given_up():
    cluster = SimulatedCluster(room=2, replicas=2)
    cluster.autoscaler_is_adding = True
    new = cluster.apply(quantization="int4")
    cluster.run(ticks=240)
    assert cluster.serving == [new] * 2


def test_a_wait_in_a_queue_costs_no_replica_and_has_no_deadline():
    cluster = SimulatedCluster(room=9, replicas=2, rollout={"progressDeadlineSeconds": 60})
    cluster.is_queued = True
    cluster.apply(quantization="int4")
    cluster.run(ticks=30)
    assert min(cluster.ready_counts) == 2
    assert (cluster.reason("Scheduled"), cluster.reason("Progressing")) == ("Queued", "RollingOut")


def test_nothing_is_displaced_for_a_revision_that_no_node_suits():
    cluster = SimulatedCluster(room=9, replicas=2, rollout={"progressDeadlineSeconds": 600})
    cluster.unplaceable[cluster.apply(quantization="int4")] = "2 node(s) didn't match Pod's node selector."
    cluster.run()
    assert min(cluster.ready_counts) == 2
    assert cluster.status.current.last_failure.reason == "ProgressDeadlineExceeded"


def test_a_replica_displaced_in_vain_is_brought_back():
    cluster = SimulatedCluster(room=3, replicas=3)
    cluster.unplaceable[cluster.apply(quantization="int4")] = FULL
    cluster.run()
    assert (min(cluster.ready_counts), cluster.serving) == (2, [cluster.first] * 3)
    assert cluster.status.current.last_failure.reason == "NoRoom"


def test_a_sleeping_models_new_revision_starts_once():
    cluster = SimulatedCluster(room=9, autoscaling={"minReplicas": 0, "maxReplicas": 1})
    cluster.demand = 0
    cluster.run()
    new = cluster.apply(quantization="int4")
    cluster.run()
    assert (cluster.started, cluster.pods, cluster.status.last_good_revision) == ([new], [], new)
    assert cluster.reason("Ready") == "ScaledToZero"
    cluster.demand = 1
    cluster.run(ticks=2)
    assert cluster.reason("Ready") == "Waking"


def test_a_stopped_model_starts_nothing():
    cluster = SimulatedCluster(room=9, replicas=2)
    cluster.apply(quantization="int4", replicas=0)
    cluster.run()
    assert (cluster.started, cluster.pods, cluster.reason("Ready")) == ([], [], "Stopped")


def test_a_group_on_a_node_tainted_for_removal_is_replaced_before_it_goes():
    cluster = SimulatedCluster(room=9)
    cluster.nodes["node0"].append({"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"})
    cluster.run()
    assert (min(cluster.ready_counts), [pod["spec"]["nodeName"] for pod in cluster.pods]) == (1, ["node1"])


@pytest.mark.parametrize(("room", "fewest"), [(9, 2), (2, 1)])
def test_a_new_worker_key_replaces_each_replica_as_a_rollout_would(room, fewest):
    cluster = SimulatedCluster(room, replicas=2)
    cluster.settings = settings(worker_key="new")
    cluster.run(ticks=1)
    assert cluster.reason("Progressing") == "RollingOut"
    cluster.run()
    assert (min(cluster.ready_counts), cluster.reason("Progressing")) == (fewest, "Complete")
    assert len(cluster.started) == 1  # and one in the first tick


def test_a_rotation_with_no_room_says_so():
    cluster = SimulatedCluster(room=1)
    cluster.settings = settings(worker_key="new")
    cluster.run(ticks=20)
    assert "no room for a replica with the new worker key" in cluster.status.condition("Stalled").message


def test_a_crashing_model_is_retried_ever_more_slowly():
    cluster = SimulatedCluster(room=9)
    cluster.fates[cluster.first] = CRASH
    cluster.pods.clear()
    cluster.run(ticks=360)
    assert 10 < len(cluster.started) < 20
    assert cluster.reason("Ready") == "RankFailed"


def test_groups_of_several_pods_are_placed_one_at_a_time_and_let_go_by_the_time_since_the_last_placement():
    cluster = SimulatedCluster(room=0, replicas=3, parallelism=TWO_PODS)
    assert len(cluster.pods) == 2
    cluster.nodes["late"] = []
    cluster.run(ticks=5)
    assert cluster.started == []
    cluster.run(ticks=7)
    assert cluster.started == [cluster.first]


def test_half_a_group_that_a_dying_operator_left_is_replaced_and_not_held_against_the_revision():
    cluster = SimulatedCluster(room=9, parallelism=TWO_PODS)
    new = cluster.apply(quantization="int4")
    for _ in range(60):
        cluster.reconcile(stop_after=None if len(cluster.pods) > 2 else 1)
        cluster.restart_operator()
        del cluster.pods[3:]
        cluster.advance()
    assert cluster.status.current.last_failure.count > 3
    cluster.run()
    assert (cluster.serving, len(cluster.pods)) == ([new], 2)


@pytest.mark.parametrize(
    ("ready", "replicas", "downtime", "evictable"),
    [(1, 1, False, 0), (1, 1, True, 1), (2, 2, False, 1), (2, 3, False, 0), (5, 5, False, 1)],
)
def test_the_budget_spares_one_pod_at_most(ready, replicas, downtime, evictable):
    groups = [Group(str(index), "r", Phase.READY, NOW, pods=[{}] * 4) for index in range(ready)]
    loading = Group("new", "r", Phase.STARTING, NOW, pods=[{}] * 4)
    assert 4 * ready - rollout.min_available([*groups, loading], replicas, downtime) == evictable


def test_a_replica_that_skipped_verification_is_not_called_verified():
    cluster = SimulatedCluster(room=1, engine={"extraArgs": ["--no-verify"]})
    status = cluster.status
    revisions.record_report(status.current, Report())
    cluster.body["status"] = status.to_json()
    cluster.run(ticks=1)
    assert cluster.reason("Verified") == "Skipped"
