"""Seeded sequences of edits and mishaps, through the real `decide`. OPERATOR_SEEDS=2000 runs more of them."""

import os
import random
from collections import deque

import pytest

from quantserve_operator.decision.actions import StartGroup
from quantserve_operator.model import REVISION, ROLE, SERVING
from tests.support.operator import settings
from tests.support.simulated_cluster import CRASH, GARBAGE, MISMATCH, SimulatedCluster, gate, is_ready, label

# The four fixed ones end in a displacement that a crash or another edit interrupts.
SEEDS = sorted({178, 195, 209, 221, *range(int(os.environ.get("OPERATOR_SEEDS", 20)))})
TAINT = {"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}
CANARY = {"canary": {"percent": 10, "seconds": 40}}
FATES = [None, None, None, GARBAGE, CRASH]  # by the number of the edit


class Storm:
    """With `spare_the_serving`, nothing but the operator ever takes a ready replica away."""

    def __init__(self, seed, spare_the_serving):
        self.random = random.Random(seed)
        self.size = self.random.choice([1, 1, 2])
        self.replicas = self.random.randint(1, 3)
        self.room = self.size * (self.replicas + self.random.choice([0, 1, 3]))
        layout = {"tensor": self.size, "pods": self.size}
        self.cluster = SimulatedCluster(self.room, replicas=self.replicas, parallelism=layout)
        self.edit = {}
        self.history = deque([self.cluster.snapshot()], maxlen=4)
        self.mishaps = [self.change_spec, self.toggle_hub, self.taint_a_node, self.rotate_key, self.evict_a_loading_pod]
        if not spare_the_serving:
            self.mishaps += [self.evict_a_pod, self.crash_a_pod, self.scale]
        self.has_stale_reads = not spare_the_serving

    def change_spec(self):
        number = self.random.randrange(len(FATES))
        self.edit = {"engine": {"maxNumSeqs": number + 1}}
        self.cluster.fates[self.cluster.apply(replicas=self.replicas, **self.edit)] = FATES[number]

    def scale(self):
        self.replicas = self.random.randint(0, self.room // self.size)
        self.cluster.apply(replicas=self.replicas, **self.edit)

    def toggle_hub(self):
        self.cluster.hub_is_down = not self.cluster.hub_is_down

    def taint_a_node(self):
        taints = self.random.choice(list(self.cluster.nodes.values()))
        taints[:] = [] if taints else [TAINT]

    def rotate_key(self):
        self.cluster.settings = settings(worker_key=str(self.random.random()))

    def evict_a_pod(self):
        for pod in self._one_of(self.cluster.pods):
            self.cluster.delete(pod)

    def evict_a_loading_pod(self):
        for pod in self._one_of([pod for pod in self.cluster.pods if "nodeName" not in pod["spec"]]):
            self.cluster.delete(pod)

    def crash_a_pod(self):
        for pod in self._one_of([pod for pod in self.cluster.pods if label(pod, SERVING)]):
            self.cluster.end(pod, CRASH)

    def tick(self):
        if self.random.random() < 0.15:
            self.random.choice(self.mishaps)()
        self.history.append(self.cluster.snapshot())
        luck = self.random.random()
        if luck < 0.1:  # the operator dies in the middle of a pass
            decision = self.cluster.reconcile(stop_after=self.random.randrange(3))
            self.cluster.restart_operator()
        elif luck < 0.25 and self.has_stale_reads:
            decision = self.cluster.reconcile(self.random.choice(self.history))
        elif luck < 0.3:  # it is down, or the API server is
            decision = None
        else:
            decision = self.cluster.reconcile()
        self.check(decision)
        self.cluster.advance()

    def check(self, decision):
        cluster, status = self.cluster, self.cluster.status
        # Traffic and the budget are only for verified revisions.
        routed = [pod for pod in cluster.pods if label(pod, ROLE) == "leader" and is_ready(pod)]
        budgeted = [pod for pod in cluster.pods if label(pod, SERVING)]
        assert {label(pod, REVISION) for pod in routed + budgeted} <= cluster.verified
        assert {revision.name for revision in status.revisions if revision.state == "Good"} <= cluster.verified
        # The last good one is never lost.
        assert status.last_good.state == "Good" and not cluster.fates.get(status.last_good.name)
        # Nothing starts that is unrecorded or given up.
        for action in decision.actions if decision else []:
            if isinstance(action, StartGroup):
                assert decision.status.revision(action.revision).state != "Failed"

    def calm_down(self):
        self.cluster.hub_is_down = False
        for taints in self.cluster.nodes.values():
            taints.clear()
        self.cluster.run(ticks=300)

    def _one_of(self, pods):
        return self.random.sample(pods, min(1, len(pods)))


class GuardedStorm(Storm):
    """The same with a gate, a canary and adapters, which come and go too."""

    def __init__(self, seed, spare_the_serving):
        super().__init__(seed, spare_the_serving)
        self.cluster.adapter_fates["org/bad"] = MISMATCH
        self.guards = {"verification": gate("0.05"), "rollout": CANARY}
        self.cluster.base_spec |= self.guards
        self.is_strict = self.random.random() < 0.5  # the guards stay, so no worse revision may ever pass
        self.mishaps += [self.change_spec, self.change_spec, self.change_adapters, self.change_texts, self.move_branch]
        self.mishaps += [self.silence_gateway] + ([] if self.is_strict else [self.change_guards])
        self.cluster.apply()

    def change_spec(self):
        number = self.random.randrange(8)
        self.edit = {"engine": {"maxNumSeqs": number + 1}}
        name = self.cluster.apply(replicas=self.replicas, **self.edit)
        self.cluster.fates[name] = CRASH if number == 0 else None
        self.cluster.costs[name] = 1.2 if number in (1, 2) else 1
        self.cluster.error_rates[name] = 0.5 if number in (3, 4) else 0

    def change_guards(self):
        self._change(
            verification=self.random.choice([{}, gate("0.05"), gate("0.5"), {"maxRegression": "0.05"}]),
            rollout=self.random.choice([{}, CANARY, {"canary": {"percent": 60, "seconds": 20}}]),
        )

    def change_adapters(self):
        sources = {name: self.random.choice([None, "one", "two", "bad"]) for name in ("x", "y")}
        self._change(adapters=[{"name": name, "source": f"hf://org/{each}"} for name, each in sources.items() if each])

    def change_texts(self):
        self.cluster.texts = self.random.choice([None, {}, {"a": "Few words."}, {"a": "Some more words than that."}])

    def move_branch(self):
        self.cluster.branches["org/one"] = str(self.random.random())

    def silence_gateway(self):
        self.cluster.gateway_is_silent = not self.cluster.gateway_is_silent

    def check(self, decision):
        super().check(decision)
        cluster, status = self.cluster, self.cluster.status
        if self.is_strict:
            assert all(cluster.costs.get(name, 1) == 1 for name in status.routed_revisions)
            good = {revision.name for revision in status.revisions if revision.state == "Good"}
            assert not any(map(cluster.error_rates.get, good))
            assert set(status.routed_revisions) - good == ({status.canary.revision} if status.canary else set())

    def calm_down(self):
        self.cluster.texts = self.cluster.texts or {"a": "Words."}
        self.cluster.gateway_is_silent = False
        super().calm_down()

    def _change(self, **fields):
        self.cluster.base_spec |= fields
        self.cluster.apply(replicas=self.replicas, **self.edit)


def check_settled(storm):
    cluster, status = storm.cluster, storm.cluster.status
    if cluster.reason("Progressing") == "RolloutBlocked":
        assert (storm.room, len(cluster.serving)) == (storm.size, 1)
        return
    assert cluster.serving == [status.last_good_revision] * storm.replicas
    assert len(cluster.pods) == storm.size * storm.replicas
    if storm.replicas:
        is_bad = cluster.fates.get(status.current_revision) is not None
        assert cluster.reason("Progressing") == ("RolloutFailed" if is_bad else "Complete")
    cluster.restart_operator()
    assert cluster.reconcile() == (status, [])


@pytest.mark.parametrize("seed", SEEDS)
def test_through_edits_evictions_outages_restarts_and_stale_reads_it_stays_safe_and_settles(seed):
    storm = Storm(seed, spare_the_serving=False)
    for _ in range(80):
        storm.tick()
    storm.calm_down()
    check_settled(storm)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_operator_itself_takes_down_one_replica_at_most_and_never_the_last(seed):
    storm = Storm(seed, spare_the_serving=True)
    fewest = max(1, storm.replicas - 1)
    for _ in range(80):
        storm.tick()
        assert len(storm.cluster.serving) >= fewest
    storm.calm_down()
    assert min(storm.cluster.ready_counts) >= fewest
    check_settled(storm)


@pytest.mark.parametrize("seed", range(int(os.environ.get("OPERATOR_SEEDS", 10))))
def test_the_gate_the_canary_and_adapters_hold_through_the_same_and_settle(seed):
    storm = GuardedStorm(seed, spare_the_serving=seed % 2 == 0)
    cluster = storm.cluster
    for _ in range(120):
        storm.tick()
        if not storm.has_stale_reads:
            good = [name for name in cluster.serving if cluster.status.revision(name).state == "Good"]
            assert len(good) >= max(1, storm.replicas - 1)
    storm.calm_down()

    status = cluster.status
    if cluster.reason("Progressing") == "RolloutBlocked":
        assert (storm.room, len(cluster.serving)) == (storm.size, 1)
        return
    assert cluster.serving == [status.last_good_revision] * storm.replicas
    assert len(cluster.pods) == storm.size * storm.replicas
    if not storm.replicas:
        return
    name = status.current_revision
    is_flawed = cluster.fates.get(name) or cluster.error_rates.get(name) or cluster.costs.get(name, 1) > 1
    assert cluster.reason("Progressing") in (("RolloutFailed", "Complete") if is_flawed else ("Complete",)) or (
        status.current.last_failure.reason == "CanaryFailed" and CRASH["message"] in status.current.last_failure.message
    )
    for adapter in status.adapters or []:
        assert adapter.state == ("Refused" if "bad" in adapter.source else "Ready")
        served = adapter if adapter.state == "Ready" else adapter.previous
        assert cluster.versions(adapter.name) == [served and served.version] * storm.replicas
    cluster.restart_operator()
    assert cluster.reconcile().status == status
