"""The regression gate and canaries, through the real `decide`."""

from dataclasses import replace

import pytest

from quantserve_operator.status import Cause
from tests.support.operator import model, settings
from tests.support.simulated_cluster import CRASH, MISMATCH, SimulatedCluster, gate

EDIT = {"engine": {"maxNumSeqs": 2}}
ASLEEP = {"autoscaling": {"minReplicas": 0, "maxReplicas": 1}}
CANNOT_SCORE = Cause(reason="ScoringFailed", message="Its replica answers 400.")


def routed_during(cluster, ticks=20):
    seen = set()
    for _ in range(ticks):
        cluster.run(1)
        seen |= set(cluster.status.routed_revisions)
    return seen


def roll_out(cluster, cost=1, **spec):
    name = cluster.apply(**EDIT, **spec)
    cluster.costs[name] = cost
    return name


def canary(percent=10, **more):
    return {"canary": {"percent": percent, **more}}


def test_the_guards_and_adapters_make_no_revision():
    guarded = model(verification=gate(0.1), rollout=canary(), adapters=[{"name": "a", "source": "hf://org/a"}])
    assert guarded.revision_name == model().revision_name


@pytest.mark.parametrize("verification", [gate("0.05"), {"maxRegression": 0.05}], ids=["own texts", "built in"])
@pytest.mark.parametrize(("cost", "passes"), [(1.04, True), (1.06, False)])
def test_a_gate_that_comes_with_the_edit_decides_by_both_figures(verification, cost, passes):
    cluster = SimulatedCluster(3, replicas=2)
    new = roll_out(cluster, cost, verification=verification)
    assert (new in routed_during(cluster)) == passes
    assert cluster.serving == [new if passes else cluster.first] * 2
    figures, condition = cluster.status.current.comparison, cluster.status.condition("RegressionGate")
    assert float(figures.bits_per_byte) / float(figures.serving_bits_per_byte) == pytest.approx(cost, rel=1e-3)
    assert figures.bits_per_byte in condition.message and figures.serving_bits_per_byte in condition.message
    assert condition.reason == ("WithinLimit" if passes else "Regressed")
    assert cluster.reason("Progressing") == ("Complete" if passes else "RolloutFailed")


@pytest.mark.parametrize("looser", [gate("0.1"), {}, {"textsFrom": {"configMapName": "texts"}}])
def test_loosening_the_gate_lets_a_stopped_revision_through(looser):
    cluster = SimulatedCluster(2, verification=gate("0.05"))
    new = roll_out(cluster, 1.1)
    cluster.run(15)
    cluster.apply(**EDIT, verification=gate("0.08"))
    cluster.run(5)
    assert cluster.started == [] and "allows +8.00%" in cluster.status.condition("Progressing").message
    cluster.apply(**EDIT, verification=looser)
    cluster.run(15)
    assert cluster.serving == [new]


@pytest.mark.parametrize("ticks", range(5))
@pytest.mark.parametrize(("text", "cost"), [("A.", 1.1), ("Very many more words than before.", 1)])
def test_figures_of_different_texts_are_never_compared(ticks, text, cost):
    cluster = SimulatedCluster(2, verification=gate("0.05"))
    new = roll_out(cluster, cost)
    cluster.run(ticks)
    cluster.texts = {"a.txt": text}
    assert (new in routed_during(cluster)) == (cost == 1)


@pytest.mark.parametrize(("texts", "reason"), [(None, "TextsNotFound"), ({"a": " \n"}, "TextsInvalid")])
def test_without_texts_nothing_starts_until_they_come(texts, reason):
    cluster = SimulatedCluster(2)
    cluster.texts = texts
    new = roll_out(cluster, verification=gate("0.05"))
    cluster.run(10)
    assert cluster.started == []
    reasons = [cluster.reason(kind) for kind in ("RegressionGate", "Stalled", "Ready")]
    assert reasons == [reason, "RolloutBlocked", "ServingPreviousRevision"]
    cluster.texts = {"a": "Words."}
    cluster.run(15)
    assert cluster.serving == [new]


def test_a_revision_that_cannot_score_waits_past_its_deadline_without_traffic():
    cluster = SimulatedCluster(2, verification=gate("0.05"), rollout={"progressDeadlineSeconds": 60})
    new = roll_out(cluster, CANNOT_SCORE)
    assert new not in routed_during(cluster)
    assert cluster.reason("Progressing") == "RolloutBlocked" and cluster.status.ready_replicas == 1
    assert "answers 400" in cluster.status.condition("Progressing").message


@pytest.mark.parametrize(
    ("room", "spec"), [(1, {"rollout": {"allowDowntime": True}}), (2, {"replicas": 2}), (1, ASLEEP)]
)
def test_a_revision_that_cannot_score_gives_back_the_room_that_the_serving_one_needs(room, spec):
    cluster = SimulatedCluster(room, **spec, verification=gate("0.05"))
    cluster.demand = 0
    new = roll_out(cluster, CANNOT_SCORE)
    while new not in cluster.verified:
        cluster.run(1)
    cluster.demand = 1
    assert new not in routed_during(cluster, 30)
    assert cluster.serving == [cluster.first] * room
    assert [cluster.reason(kind) for kind in ("RegressionGate", "Progressing")] == ["ScoringFailed", "RolloutFailed"]
    cluster.apply(**EDIT, verification={})
    cluster.run(1)
    assert cluster.status.on_trial.name == new


@pytest.mark.parametrize("texts", [None, {"a.txt": "Words that neither can score."}])
def test_a_gate_that_has_lost_its_baseline_keeps_no_replica_down(texts):
    cluster = SimulatedCluster(2, replicas=2, verification=gate("0.05"), rollout=canary())
    roll_out(cluster)
    while cluster.status.canary is None:
        cluster.run(1)
    cluster.texts, cluster.costs[cluster.first] = texts, CANNOT_SCORE
    cluster.run(15)
    assert cluster.serving == [cluster.first] * 2


def test_a_first_revision_that_is_edited_as_it_becomes_ready_is_the_baseline():
    cluster = SimulatedCluster(2, replicas=0, verification=gate("0.05"))
    cluster.apply(replicas=1)
    while not cluster.verified:
        cluster.run(1)
    new = roll_out(cluster, 1.1, replicas=1)
    assert new not in routed_during(cluster)
    assert (cluster.reason("RegressionGate"), cluster.serving) == ("Regressed", [cluster.first])


def test_a_sleeping_model_wakes_to_score_and_sleeps_again():
    cluster = SimulatedCluster(1, **ASLEEP)
    cluster.demand = 0
    cluster.run(5)
    new = roll_out(cluster, verification=gate("0.05"))
    cluster.run(25)
    assert cluster.started == [cluster.first, new]
    assert (cluster.status.last_good_revision, cluster.pods, cluster.reason("Ready")) == (new, [], "ScaledToZero")


def test_the_only_replica_scores_before_it_is_taken_down_and_comes_back():
    cluster = SimulatedCluster(1, rollout={"allowDowntime": True})
    new = roll_out(cluster, 1.1, verification=gate("0.05"))
    assert new not in routed_during(cluster, 35)
    assert (cluster.reason("RegressionGate"), cluster.serving) == ("Regressed", [cluster.first])


def test_a_serving_revision_that_cannot_start_blocks_the_gate_with_the_way_out():
    cluster = SimulatedCluster(2)
    cluster.fates[cluster.first] = CRASH
    cluster.end(cluster.pods[0], CRASH)
    roll_out(cluster, verification=gate("0.05"))
    cluster.run(15)
    assert cluster.reason("RegressionGate") == "BaselineDown"
    assert "remove verification.maxRegression" in cluster.status.condition("Progressing").message


def test_a_revision_on_trial_gives_its_room_to_a_baseline_that_the_operator_has_no_key_for():
    cluster = SimulatedCluster(2, verification=gate("0.05"))
    new = roll_out(cluster)
    cluster.run(1)
    cluster.settings = settings(worker_key="rotated")
    cluster.run(1)
    cluster.texts = {"a.txt": "Other words."}
    cluster.run(25)
    assert cluster.serving == [new]


def running_canary(room=4, replicas=2, **policy):
    cluster = SimulatedCluster(room, replicas=replicas, rollout=canary(**policy))
    new = roll_out(cluster)
    while cluster.status.canary is None:
        cluster.run(1)
    return cluster, new


def test_a_canary_has_its_share_for_its_time_through_restarts_and_is_promoted():
    cluster, new = running_canary(room=7, replicas=4, percent=30, seconds=200)
    started_at = cluster.status.canary.started_at
    while cluster.status.canary:
        assert (cluster.status.canary.percent, cluster.reason("Progressing")) == (30, "Canary")
        assert cluster.serving.count(cluster.first) == 4 and cluster.serving.count(new) <= 2
        cluster.restart_operator()
        cluster.run(1)
    assert 200 <= (cluster.now - started_at).total_seconds() <= 210 and cluster.serving.count(new) == 2
    cluster.run(20)
    assert cluster.serving == [new] * 4
    assert [event.reason for event in cluster.events if "Canary" in event.reason] == ["Canary", "CanaryPromoted"]


@pytest.mark.parametrize("ending", ["removed", "reverted", "another edit"])
def test_a_canary_without_seconds_holds_until_the_spec_says(ending):
    cluster, new = running_canary()
    cluster.run(30)
    assert cluster.status.canary.revision == new
    specs = {"removed": EDIT, "reverted": {}, "another edit": {"engine": {"maxNumSeqs": 3}}}
    winner = cluster.apply(**specs[ending], rollout={})
    assert (new in routed_during(cluster)) == (ending == "removed")
    assert cluster.serving == [winner] * 2 and cluster.status.canary is None


@pytest.mark.parametrize(("own", "others", "is_promoted"), [(0.1, 0, False), (0.1, 0.1, True), (0.01, 0, True)])
def test_only_errors_beyond_the_serving_revisions_roll_a_canary_back(own, others, is_promoted):
    cluster, new = running_canary(seconds=400)
    cluster.error_rates = {new: own, cluster.first: others}
    cluster.run(55)
    assert cluster.serving == [new if is_promoted else cluster.first] * 2 and min(cluster.ready_counts) == 2
    assert is_promoted or "failed 3 of" in cluster.status.condition("Progressing").message


def test_a_canary_is_rolled_back_for_a_crash_but_starts_its_time_again_after_an_eviction():
    cluster, new = running_canary(seconds=100)
    started_at = cluster.status.canary.started_at
    cluster.delete(cluster.pods[-1])
    cluster.run(6)
    assert cluster.status.canary.started_at > started_at
    cluster.end(cluster.pods[-1], CRASH)
    assert new not in routed_during(cluster, 5)
    assert cluster.status.current.last_failure.reason == "CanaryFailed" and len(cluster.pods) == 2


def test_a_canary_keeps_its_start_through_a_missed_probe_and_is_promoted_only_when_ready():
    cluster, new = running_canary(seconds=10)
    started_at = cluster.status.canary.started_at
    cluster.set_condition(cluster.pods[-1], "Ready", False)
    cluster.reconcile()
    assert cluster.status.canary.started_at == started_at
    cluster.run(2)
    assert cluster.status.last_good_revision == new


@pytest.mark.parametrize(("missed", "is_promoted"), [(0, True), (30, False)])
def test_a_canary_that_answered_nothing_is_promoted_only_if_it_was_asked_nothing(missed, is_promoted):
    cluster, new = running_canary(seconds=50)
    cluster.counts = replace(cluster.counts, answered=0, missed=missed)
    cluster.has_requests = False
    cluster.run(10)
    assert (cluster.status.last_good_revision == new) == is_promoted
    assert is_promoted or "missed all 30" in cluster.status.condition("Progressing").message
    cluster.has_requests = True
    cluster.run(2)
    assert cluster.status.last_good_revision == new


@pytest.mark.parametrize("fault", ["refuses", "too old", "both refuse"])
def test_a_canary_that_would_lose_an_adapter_is_rolled_back(fault):
    cluster = SimulatedCluster(2, rollout=canary(seconds=50))
    cluster.base_spec["adapters"] = [{"name": "a", "source": "hf://org/a"}]
    if fault == "both refuse":
        cluster.adapter_fates["org/a"] = MISMATCH
    cluster.apply()
    cluster.run(5)
    new = roll_out(cluster)
    cluster.adapter_fates["org/a", new] = MISMATCH
    if fault == "too old":
        cluster.too_old.add(new)
    cluster.run(20)
    if fault == "both refuse":
        assert cluster.serving == [new]
    else:
        assert (cluster.serving, cluster.versions("a")) == ([cluster.first], ["org/a"])
        assert "the adapter a" in cluster.status.condition("Progressing").message


def test_a_canary_that_took_the_only_replicas_room_is_said_to_have_all_of_the_traffic():
    cluster = SimulatedCluster(1, rollout=canary() | {"allowDowntime": True})
    new = roll_out(cluster)
    cluster.run(30)
    assert (cluster.serving, cluster.status.canary.percent, len(cluster.pods)) == ([new], 100, 1)


def test_a_silent_gateway_delays_promotion():
    cluster, new = running_canary(seconds=10)
    cluster.gateway_is_silent = True
    cluster.run(10)
    assert "until every gateway" in cluster.status.condition("Progressing").message
    cluster.gateway_is_silent = False
    cluster.run(1)
    assert cluster.status.last_good_revision == new


def test_on_a_full_cluster_a_canary_takes_one_replicas_room_and_no_drain_takes_the_other():
    cluster, new = running_canary(room=2, percent=90)
    cluster.run(40)
    assert cluster.serving == [cluster.first, new]
    assert cluster.support["PodDisruptionBudget"]["spec"]["minAvailable"] == 2


@pytest.mark.parametrize("room", [2, 3])
def test_a_canary_that_wants_more_replicas_does_not_keep_the_room_of_one_that_crashed(room):
    cluster, new = running_canary(room=room, percent=90)
    cluster.run(10)
    cluster.end(cluster.pods[0], CRASH)
    for _ in range(10):  # the gateway holds the serving revision's streams meanwhile
        cluster.run(1)
        assert cluster.status.canary.percent == 90
    assert sorted(cluster.serving) == sorted([cluster.first] * (room - 1) + [new])


def test_a_sleeping_model_stays_awake_for_its_canary():
    cluster = SimulatedCluster(2, **ASLEEP, rollout=canary(seconds=100))
    cluster.demand = 0
    cluster.run(5)
    new = roll_out(cluster)
    cluster.run(8)
    assert sorted(cluster.serving) == sorted([cluster.first, new])
    cluster.run(15)
    assert (cluster.status.last_good_revision, cluster.pods) == (new, [])
