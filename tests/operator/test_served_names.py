import random
from dataclasses import replace
from datetime import timedelta

import pytest

from quantserve_operator.decision.served_names import Claimant, Name, settle
from quantserve_operator.model import Key
from quantserve_operator.status import Status
from tests.support.operator import NOW, model

OLD, YOUNG, STRANGER = Key("a", "old"), Key("a", "young"), Key("b", "stranger")
CHAT = model()


class Contest:
    """Three ready models that may claim the name chat. Their passes come in any order."""

    def __init__(self, *claiming, seed=0):
        keys = enumerate([OLD, STRANGER, YOUNG])
        self.claimants = {key: Claimant(key=key, created=str(age), claimed=(), ready=True) for age, key in keys}
        self.recorded, self.now, self.random = None, NOW, random.Random(seed)
        self.dropped_at, self.told = {}, {}
        for key in claiming:
            self.edit(key, claimed=("chat",))
        self.run()

    def edit(self, key, **changes):
        self.claimants[key] = replace(self.claimants[key], **changes)

    @property
    def listing(self):
        return [key for key, claimant in self.claimants.items() if claimant.listed]

    def run(self):
        """Returns whether some model listed the name all the while."""
        was_listed = []
        for _ in range(5):
            for key in self.random.sample(list(self.claimants), len(self.claimants)):
                status = Status(names_dropped_at=self.dropped_at.get(key), given_up_names=self.claimants[key].given_up)
                own = replace(CHAT, key=key, status=status)
                name = Name(name="chat", recorded=self.recorded, claimants=list(self.claimants.values()))
                result = settle(own, [name] if self.claimants[key].names else [], self.now)
                self.edit(key, listed=tuple(result.held), given_up=tuple(result.given_up))
                self.dropped_at[key], self.told[key] = result.dropped_at, result.refused
                if result.won:
                    self.recorded = key
                was_listed.append(bool(self.listing))
        return all(was_listed)


def test_a_free_name_goes_to_the_oldest_and_the_others_are_told():
    contest = Contest(YOUNG, STRANGER, OLD)
    assert contest.listing == [OLD]
    assert contest.told[STRANGER] == ["The name chat belongs to old@a; clients can ask for stranger@b."]


@pytest.mark.parametrize("seed", range(5))
def test_a_name_passes_and_a_revert_takes_it_back_with_no_gap(seed):
    contest = Contest(OLD, YOUNG, STRANGER, seed=seed)
    contest.edit(OLD, claimed=())
    assert contest.run() and contest.listing == [YOUNG]
    contest.edit(OLD, claimed=("chat",))
    assert contest.run() and contest.listing == [OLD]
    assert [claimant.given_up for claimant in contest.claimants.values()] == [()] * 3


def test_an_older_model_that_never_gave_a_name_up_cannot_take_it():
    """Nor can an upgrade, where an older claimant was told NameTaken by release f998260."""
    contest = Contest(YOUNG)
    contest.edit(OLD, claimed=("chat",))
    assert contest.run() and contest.listing == [YOUNG]


@pytest.mark.parametrize(("holder", "heir", "claimed"), [(OLD, YOUNG, ()), (YOUNG, OLD, ("chat",))])
def test_a_name_stays_with_a_serving_holder_until_its_heir_is_ready(holder, heir, claimed):
    contest = Contest(holder)
    contest.edit(holder, claimed=claimed)
    contest.edit(heir, claimed=("chat",), given_up=claimed, ready=False)
    contest.now += timedelta(hours=1)
    assert contest.run() and contest.listing == [holder]
    contest.edit(heir, ready=True)
    assert contest.run() and contest.listing == [heir]


def test_an_outage_of_the_holder_sends_no_request_to_another_model():
    contest = Contest(OLD, YOUNG)
    contest.edit(OLD, ready=False)
    assert contest.run() and contest.listing == [OLD]


def test_a_dropped_name_waits_a_little_for_an_heir_and_stays_in_its_namespace():
    contest = Contest(OLD, STRANGER)
    contest.edit(OLD, claimed=())
    assert contest.run() and contest.listing == [OLD]
    contest.now += timedelta(seconds=31)
    contest.run()
    assert (contest.listing, contest.recorded, contest.dropped_at[OLD]) == ([], OLD, None)
    contest.recorded = None  # as an admin would
    contest.run()
    assert contest.listing == [STRANGER]


def test_an_older_model_of_another_namespace_cannot_take_a_name_even_if_the_record_is_lost():
    contest = Contest(YOUNG)
    contest.edit(STRANGER, claimed=("chat",))
    assert contest.run() and contest.listing == [YOUNG]
    contest.recorded = None
    assert contest.run() and (contest.listing, contest.recorded) == ([YOUNG], YOUNG)
