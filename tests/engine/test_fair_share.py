"""Tenants in the real scheduler, over simulated ranks."""

from collections import Counter

import pytest

from quantserve.engine import fair_share
from quantserve.models.describe.caches import FULL
from tests.engine.test_scheduler import noise
from tests.support.simulated_ranks import MODES, Simulation

# What a tenant might put in its nth request to get ahead of the others.
TRICKS = {
    "none": lambda number: {},
    "priority": lambda number: {"priority": -number},
    "cache_salt": lambda number: {"cache_salt": bytes([number])},
}


def places(simulation):
    return Counter(sequence.request.tenant for sequence in simulation.scheduler.running)


@pytest.mark.parametrize("mode, trick", [*((mode, "none") for mode in MODES), *(("plain", each) for each in TRICKS)])
def test_beside_24_streams_on_4_slots_another_tenant_gets_the_first_free_one(mode, trick):
    simulation = Simulation(mode, requests=4)
    for number in range(24):
        simulation.send(noise(3, number), 30 + number, tenant=b"busy", **TRICKS[trick](number))
        if number == 3:
            simulation.turn(3)
    short = simulation.send(noise(20, 99), 5, tenant=b"other")
    while not simulation.finished:
        simulation.turn()
    simulation.turn()
    assert places(simulation)[b"other"] == 1
    simulation.drain()
    assert simulation.is_right(short)


@pytest.mark.parametrize("trick", TRICKS)
def test_busy_tenants_hold_equally_many_places(trick):
    simulation = Simulation(requests=6)
    held = Counter()
    for number in range(250):
        simulation.send(noise(2, number), 9 + number % 5, tenant=b"short", **TRICKS[trick](number))
        simulation.send(noise(20, number), 40 + number % 7, tenant=b"long")
        simulation.turn()
        held += places(simulation)
    assert held[b"short"] == pytest.approx(held[b"long"], rel=0.15)


def test_tenants_take_turns_at_one_slot():
    simulation = Simulation(requests=1)
    for tenant in (b"a", b"a", b"a", b"b", b"b", b"c"):
        simulation.send([1], 2, tenant=tenant)
    simulation.drain()
    assert b"".join(request.tenant for request in simulation.finished) == b"abcaba"


def test_a_requests_priority_counts_within_its_tenant():
    simulation = Simulation(requests=1)
    for tenant, priority in [(b"a", 5), (b"a", 4), (b"b", -1), (b"b", -2)]:
        simulation.send([1], 2, tenant=tenant, priority=priority)
    simulation.drain()
    assert [request.priority for request in simulation.finished] == [4, -2, 5, -1]


def test_a_tenant_of_a_lower_priority_gets_a_small_share():
    simulation = Simulation(requests=1)
    for _ in range(3):
        simulation.send([1], 1, tenant=b"batch", tenant_priority=1, priority=-100)
    for _ in range(2 * fair_share.MOST_TIMES_OUTRANKED + 1):
        simulation.send([1], 1, tenant=b"chat")
    simulation.drain()
    turns = [turn for turn, request in enumerate(simulation.finished) if request.tenant == b"batch"]
    assert turns[0] == fair_share.MOST_TIMES_OUTRANKED
    assert turns[1] >= 2 * fair_share.MOST_TIMES_OUTRANKED


def test_when_the_cache_is_full_the_tenant_that_holds_most_is_preempted():
    simulation = Simulation(cache={FULL: 12}, prefix_caching=False)
    for number in range(8):
        simulation.send(noise(20, number), 60, tenant=b"busy", priority=-1)
    simulation.turn(5)
    late = simulation.send(noise(20, 99), 60, tenant=b"other")
    while not late.tokens:
        simulation.turn()
    assert len(simulation.finished) <= 2
    while not late.finished:
        assert places(simulation)[b"other"] == 1
        simulation.turn()
    assert simulation.stats.preemptions


def test_a_long_prompt_is_read_beside_another_tenants_backlog_of_shorter_ones():
    simulation = Simulation(cache={FULL: 200}, requests=4, step_tokens=16, longest=200)
    for number in range(24):
        simulation.send(noise(64, number), 1, tenant=b"busy")
    simulation.turn()
    long = simulation.send(noise(100, 99), 1, tenant=b"other")
    simulation.drain()
    assert simulation.finished.index(long.request) <= 8
