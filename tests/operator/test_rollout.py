"""The rollout arithmetic, driven through a simulated cluster with room for only so many groups."""

import itertools
from dataclasses import replace
from datetime import timedelta

import pytest

from quantserve.errors import CheckpointError
from quantserve_operator import revisions, rollout
from quantserve_operator.conditions import Situation
from quantserve_operator.groups import Group, Phase
from quantserve_operator.status import Cause, Status
from tests.support.operator import NOW, model, revision

FULL = Cause(reason="Unschedulable", message="0/2 nodes are available: 2 Insufficient nvidia.com/gpu.")
GARBAGE = Cause(reason="VerificationFailed", message="It costs 4 bits per byte.")
TICK = timedelta(seconds=10)


class Simulation:
    def __init__(self, room, replicas, **spec):
        self.room, self.replicas, self.spec = room, replicas, spec
        self.status, self.groups, self.now = Status(), [], NOW
        self.fates = {}  # revision -> the Cause that its groups die of
        self.unplaceable = {}  # revision -> why no node takes it
        self._names = map(str, itertools.count())
        self.first = self.apply()
        self.run()

    def apply(self, **changes):
        self.model = model(**self.spec | changes)
        revisions.select(self.status, self.model.revision_name, self.groups)
        if self.status.current is None:
            self.status.revisions.append(revision(self.model))
        return self.model.revision_name

    def run(self, ticks=120):
        self.ready_counts, self.live_counts, self.started = [], [], []
        for _ in range(ticks):
            self._reconcile()
            self.ready_counts.append(sum(group.ready for group in self.groups))
            self.live_counts.append(sum(group.live for group in self.groups))
            self._advance()

    @property
    def serving(self):
        return [group.revision for group in self.groups if group.ready]

    def reason(self, kind):
        return self.status.condition(kind).reason

    def _reconcile(self):
        status, policy = self.status, self.model.spec.rollout
        self.model = replace(self.model, status=status.model_copy(deep=True))
        groups = revisions.time_out(self.groups, status, policy, self.now)
        status.desired_replicas = self.replicas
        revisions.learn(status, groups, self.now)
        step = rollout.next_step(
            groups,
            status.wanted,
            status.last_good,
            self.replicas,
            stopped=self.model.spec.stopped,
            allow_downtime=policy.allow_downtime,
            now=self.now,
        )
        if step.displaces:
            status.wanted.displaced_at = self.now
        staying = [group for group in groups if group.live and group not in step.retire]
        status.ready_replicas = sum(group.ready for group in staying)
        status.conditions = Situation(self.model, status, staying, None, step.blocked, [], self.now).conditions()
        leaving = [group for group in groups if group not in staying and (group.phase != Phase.PENDING)]
        self.groups = [replace(group, served=group.served or group.ready) for group in staying]
        self.groups += [replace(group, phase=Phase.DRAINING) for group in leaving if group.trouble is None]
        self.groups += [Group(next(self._names), each.name, Phase.PENDING, self.now, pods=[{}]) for each in step.start]
        self.started += [each.name for each in step.start]

    def _advance(self):
        self.now += TICK
        room = self.room - sum(group.phase != Phase.PENDING for group in self.groups)
        advanced = []
        for group in self.groups:
            if group.phase == Phase.PENDING:
                trouble = self.unplaceable.get(group.revision, None if room > 0 else FULL)
                room -= trouble is None
                group = replace(group, trouble=trouble)
                group = group if trouble else replace(group, phase=Phase.STARTING, since=self.now)
            elif group.phase == Phase.STARTING:
                fate = self.fates.get(group.revision)
                group = replace(group, phase=Phase.FAILED if fate else Phase.READY, trouble=fate)
            if group.phase != Phase.DRAINING:
                advanced.append(group)
        self.groups = advanced


@pytest.mark.parametrize("replicas", [1, 2, 5])
def test_with_room_a_rollout_keeps_full_strength_and_adds_one_group_at_most(replicas):
    cluster = Simulation(room=99, replicas=replicas)
    new = cluster.apply(quantization="int4")
    cluster.run()
    assert cluster.serving == cluster.started == [new] * replicas
    assert (min(cluster.ready_counts), max(cluster.live_counts)) == (replicas, replicas + 1)
    assert cluster.reason("Progressing") == "Complete"


@pytest.mark.parametrize(("room", "replicas"), [(2, 2), (5, 5), (3, 4), (2, 6)])
def test_on_a_full_cluster_one_replica_is_down_at_a_time(room, replicas):
    cluster = Simulation(room, replicas)
    new = cluster.apply(quantization="int4")
    cluster.run()
    assert cluster.serving == [new] * room
    assert min(cluster.ready_counts) == room - 1


@pytest.mark.parametrize(("room", "fewest"), [(9, 3), (3, 2)])
@pytest.mark.parametrize(("fate", "tries"), [(GARBAGE, 1), (Cause(reason="PodFailed", message="Crashed."), 3)])
def test_a_bad_revision_is_given_up_and_the_last_good_one_restored(room, fewest, fate, tries):
    cluster = Simulation(room, replicas=3)
    bad = cluster.apply(quantization="int4")
    cluster.fates[bad] = fate
    cluster.run()
    assert cluster.serving == [cluster.first] * 3
    assert (cluster.started.count(bad), min(cluster.ready_counts)) == (tries, fewest)
    assert (cluster.reason("Progressing"), cluster.reason("Ready")) == ("RolloutFailed", "ServingPreviousRevision")

    cluster.apply()
    cluster.run()
    assert (cluster.started, cluster.reason("Ready")) == ([], "Serving")


def test_a_hub_outage_does_not_use_up_a_revisions_tries():
    cluster = Simulation(9, replicas=1)
    new = cluster.apply(quantization="int4")
    cluster.fates[new] = Cause(**CheckpointError.of("hub_unreachable", "No answer.").report())
    cluster.run()
    assert cluster.started.count(new) > 3 and cluster.reason("Progressing") == "RollingOut"
    del cluster.fates[new]
    cluster.run()
    assert cluster.serving == [new]


def test_a_few_old_revisions_are_shown_but_one_applied_again_is_tried_anew():
    cluster = Simulation(room=9, replicas=1)
    for length in range(2, 9):
        cluster.apply(engine={"maxModelLen": length})
        cluster.run(ticks=9)
    assert len(cluster.status.revisions) == 4
    cluster.apply(engine={"maxModelLen": 7})
    assert cluster.status.current.state == "Unproven"


def test_a_lost_status_takes_no_replica_down():
    cluster = Simulation(room=9, replicas=2)
    step = rollout.next_step(cluster.groups, None, None, 2, stopped=False, allow_downtime=False, now=cluster.now)
    assert step == rollout.Step()
    cluster.status = Status()
    cluster.apply()
    cluster.run()
    assert (cluster.started, cluster.reason("Progressing")) == ([], "Complete")


def test_a_sole_replica_goes_only_with_allow_downtime():
    cluster = Simulation(room=1, replicas=1)
    cluster.apply(quantization="int4")
    cluster.run()
    assert (cluster.serving, cluster.reason("Progressing")) == ([cluster.first], "RolloutBlocked")
    new = cluster.apply(quantization="int4", rollout={"allowDowntime": True})
    cluster.run()
    assert cluster.serving == [new]


def test_a_blocked_rollout_waits_past_its_deadline():
    cluster = Simulation(room=1, replicas=1, rollout={"progressDeadlineSeconds": 60})
    new = cluster.apply(quantization="int4")
    cluster.run()
    assert cluster.reason("Progressing") == "RolloutBlocked"
    cluster.room = 2
    cluster.run()
    assert cluster.serving == [new]


def test_nothing_is_displaced_for_a_revision_that_no_node_suits():
    cluster = Simulation(room=9, replicas=2, rollout={"progressDeadlineSeconds": 600})
    new = cluster.apply(quantization="int4")
    cluster.unplaceable[new] = Cause(reason="Unschedulable", message="2 node(s) didn't match Pod's node selector.")
    cluster.run()
    assert min(cluster.ready_counts) == 2
    assert cluster.status.current.last_failure.reason == "ProgressDeadlineExceeded"


def test_a_replica_displaced_in_vain_is_brought_back():
    cluster = Simulation(room=3, replicas=3)
    cluster.unplaceable[cluster.apply(quantization="int4")] = FULL
    cluster.run()
    assert (min(cluster.ready_counts), cluster.serving) == (2, [cluster.first] * 3)
    assert cluster.status.current.last_failure.reason == "NoRoom"


def test_a_sleeping_models_new_revision_starts_once():
    cluster = Simulation(room=9, replicas=1, autoscaling={"minReplicas": 0, "maxReplicas": 1})
    cluster.replicas = 0
    cluster.run()
    new = cluster.apply(quantization="int4")
    cluster.run()
    assert (cluster.started, cluster.groups, cluster.status.last_good_revision) == ([new], [], new)
    assert cluster.reason("Ready") == "ScaledToZero"
    cluster.replicas = 1
    cluster.run(ticks=2)
    assert cluster.reason("Ready") == "Waking"


def test_a_stopped_model_starts_nothing():
    cluster = Simulation(room=9, replicas=2)
    cluster.apply(quantization="int4", replicas=0)
    cluster.replicas = 0
    cluster.run()
    assert (cluster.started, cluster.groups, cluster.reason("Ready")) == ([], [], "Stopped")


def test_a_group_on_a_cordoned_node_is_replaced_before_it_goes():
    cluster = Simulation(room=9, replicas=1)
    cluster.groups = [replace(cluster.groups[0], cordoned=True)]
    cluster.run()
    assert (min(cluster.ready_counts), [group.cordoned for group in cluster.groups]) == (1, [False])


def test_a_crashing_model_is_retried_ever_more_slowly():
    cluster = Simulation(room=9, replicas=1)
    cluster.fates[cluster.first] = Cause(reason="RankFailed", message="Rank 1 died.")
    cluster.groups = []
    cluster.run(ticks=360)
    assert 10 < len(cluster.started) < 20
    assert cluster.reason("Ready") == "RankFailed"


def test_groups_of_several_pods_are_placed_one_at_a_time_and_let_go_when_half_placed():
    cluster = Simulation(room=0, replicas=3, parallelism={"tensor": 2, "pods": 2})
    (waiting,) = cluster.groups
    half = replace(waiting, half_placed=True, since=cluster.now)

    def after(seconds):
        later = cluster.now + timedelta(seconds=seconds)
        return revisions.time_out([half], cluster.status, cluster.model.spec.rollout, later)[0].phase

    assert (after(30), after(100)) == (Phase.PENDING, Phase.FAILED)


@pytest.mark.parametrize(
    ("ready", "replicas", "downtime", "evictable"),
    [(1, 1, False, 0), (1, 1, True, 1), (2, 2, False, 1), (2, 3, False, 0), (5, 5, False, 1)],
)
def test_the_budget_spares_one_pod_at_most(ready, replicas, downtime, evictable):
    groups = [Group(str(index), "r", Phase.READY, NOW, pods=[{}] * 4) for index in range(ready)]
    loading = Group("new", "r", Phase.STARTING, NOW, pods=[{}] * 4)
    assert 4 * ready - rollout.min_available([*groups, loading], replicas, downtime) == evictable


def test_a_replica_that_skipped_verification_is_not_called_verified():
    cluster = Simulation(room=1, replicas=1, engine={"extraArgs": ["--no-verify"]})
    revisions.record_report(cluster.status.current, {"verification": None})
    cluster.run(ticks=1)
    assert cluster.reason("Verified") == "Skipped"
