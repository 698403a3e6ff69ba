"""The scheduler and the cache manager, over simulated ranks whose answers are right only if every cache entry is."""

import contextlib
import random
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantserve.engine import fair_share, scheduler
from quantserve.engine.cache import recurrent
from quantserve.engine.sequence import Sequence
from quantserve.engine.step import NO_TOKEN, StepResult
from quantserve.errors import InvalidRequest, NonFiniteLogits
from quantserve.models.describe.caches import FULL, RECURRENT, CacheKind, blocks_for
from quantserve.plan.capacity import window_blocks
from quantserve.text.grammar_cache import Grammar
from tests.support.simulated_ranks import COSTLY, DRAFTS, FREE, MODES, VOCABULARY, Simulation, Witness, blank_image

LONGEST = 128
STOP = 6


def noise(length, seed):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def pictures(length, seed, most_tokens):
    """The images of a prompt. Prompts of one seed agree as far as they go, and may begin or end with an image."""
    luck, images, end = random.Random(seed), [], 0
    while most_tokens:
        start = end + luck.choice([0, 1, 5, 30])
        end = start + luck.choice([most_tokens, luck.randint(1, most_tokens)])
        if end > length:
            break
        images.append(blank_image(start, end - start, luck.choice([b"cat", b"dog"])))
    return images


@st.composite
def setups(draw):
    """Any mix of the three kinds of cache, down to the smallest that can serve a request."""
    mode = draw(st.sampled_from(MODES))
    drafts = DRAFTS if mode in ("ngram", "draft_model") else 0
    window = draw(st.sampled_from([1, 7, 16, 17, 32, 47]))
    image_tokens = draw(st.sampled_from([0, 0, 20, 70]))
    span = window_blocks(window, max(drafts, image_tokens))
    least = {FULL: blocks_for(LONGEST), CacheKind(window): span, RECURRENT: drafts + 1}
    kinds = draw(st.lists(st.sampled_from(list(least)), min_size=1, unique=True))
    return {
        "mode": mode,
        "cache": {kind: least[kind] + draw(st.integers(0, 14)) for kind in kinds},
        "requests": draw(st.integers(1, 6)),
        "step_tokens": draw(st.integers(1, 48)),
        "prefix_caching": draw(st.sampled_from([True, True, False])),
        "longest": LONGEST,
        "image_tokens": image_tokens,
        "short_context": draw(st.sampled_from([0, 0, 10, 32, 55])),
        "work": draw(st.sampled_from([FREE, COSTLY])),
    }


@contextlib.contextmanager
def impatient():
    """Constants so small that short runs meet them."""
    with patch.object(scheduler, "GRACE_STEPS", 2), patch.object(fair_share, "MOST_TIMES_OUTRANKED", 2):
        yield


ARRIVALS = st.tuples(
    st.integers(0, 1),  # which of two prefixes the prompt repeats
    st.integers(1, 110),
    st.integers(0, 70),
    st.booleans(),
    st.sampled_from([0, 0, 0, -1, 1]),
    st.sampled_from([(b"", 0), (b"", 0), (b"other", 0), (b"urgent", -1)]),
    st.integers(0, 6),  # turns until the next arrival
    st.none() | st.integers(0, 20),  # which earlier request then leaves
)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(setups(), st.lists(ARRIVALS, min_size=1, max_size=12))
def test_every_answer_is_right_and_no_block_is_leaked_or_owned_twice(setup, arrivals):
    simulation, clients, left = Simulation(**setup), [], set()
    with impatient(), patch.object(recurrent, "CHECKPOINT_TOKENS", 32):
        for family, length, max_tokens, stops, priority, tenant, turns, leaver in arrivals:
            fields = {"priority": priority, "images": pictures(length, family, setup["image_tokens"])}
            fields["group"] = family or None
            fields["tenant"], fields["tenant_priority"] = tenant
            fields["constraint"] = Witness() if length % 3 == 0 else None
            clients.append(simulation.send(noise(length, family), max_tokens, [STOP] * stops, **fields))
            simulation.turn(turns)
            if leaver is not None and leaver < len(clients):
                simulation.core.cancel(clients[leaver].request.id)
                left.add(leaver)
        simulation.drain()

    for number, client in enumerate(clients):
        if number in left:
            assert client.tokens == simulation.truth(client)[: len(client.tokens)]
        else:
            assert simulation.is_right(client)
    stats = simulation.stats
    assert (stats.used_blocks, stats.running, stats.waiting) == (0, 0, 0)
    assert not simulation.ranks.requests.running
    sent = [new.id for step in simulation.ranks.steps for new in step.new_requests]
    assert sorted(sent) == sorted(id for step in simulation.ranks.steps for id in step.ended_requests)
    assert len(set(sent)) == len(sent)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(setups(), st.integers(1, 120), st.sampled_from([0, -1]), st.booleans(), st.integers(0, 1000))
def test_no_request_is_starved_by_endless_small_or_urgent_ones(setup, length, their_priority, has_tenants, seed):
    simulation, luck = Simulation(**setup), random.Random(seed)

    def crowd():
        while len(simulation.scheduler.waiting) < 4:
            prompt = noise(luck.randint(1, 12), luck.random())
            fields = {"priority": their_priority, "group": luck.choice([None, 1])}
            if has_tenants and luck.random() < 0.7:
                fields |= {"tenant": luck.choice([b"a", b"b"]), "tenant_priority": their_priority}
            simulation.send(prompt, luck.randint(1, 20), **fields)

    with impatient():
        for _ in range(5):
            crowd()
            simulation.turn()
        large = simulation.send(noise(length, seed), LONGEST, images=pictures(length, seed, setup["image_tokens"]))
        for _ in range(24 * LONGEST):
            crowd()
            simulation.turn()
            if large.finished:
                break
    assert simulation.is_right(large)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["plain", "ahead"]), st.sampled_from([20, 40, 400]), st.integers(0, 1000))
def test_long_streams_join_and_leave_the_decode_batch_in_any_order(mode, blocks, seed):
    """They outlast its ring of tokens. With 400 blocks they get several at once, and with 20 they are preempted."""
    luck, cache = random.Random(seed), {FULL: blocks, RECURRENT: 6}
    if seed % 3 == 0:
        cache[CacheKind(20)] = blocks
    simulation, clients = Simulation(mode, cache=cache, requests=5, longest=200), []
    for _ in range(4):
        stops = luck.choice([[], [], [VOCABULARY], [STOP]])
        clients.append(simulation.send(noise(luck.randint(1, 40), seed), luck.randint(1, 150), stops))
        clients.append(simulation.send([luck.randrange(VOCABULARY)], luck.randint(1, 30)))
        simulation.turn(luck.randint(0, 20))
        if luck.random() < 0.3:
            simulation.core.collect_all()
    simulation.drain()
    assert all(map(simulation.is_right, clients))
    assert simulation.stats.used_blocks == len(simulation.scheduler.batch) == 0


@pytest.mark.parametrize("mode", ["plain", "ahead"])
def test_steady_decoding_looks_at_a_sequence_only_when_its_blocks_run_out(mode, monkeypatch):
    simulation, seen = Simulation(mode, cache={FULL: 200}, longest=300), []
    clients = [simulation.send([first], 200) for first in range(4)]
    simulation.turn(4)
    with monkeypatch.context() as patch:
        look = object.__getattribute__
        patch.setattr(Sequence, "__getattribute__", lambda each, name: seen.append(name) or look(each, name))
        for _ in range(50):
            simulation.core.turn(simulation.deliver)
    assert not seen
    simulation.drain()
    assert all(map(simulation.is_right, clients))


@pytest.mark.parametrize("mode", ["plain", "ahead"])
def test_logits_that_are_not_finite_end_only_their_own_row_of_the_decode_batch(mode, monkeypatch):
    simulation = Simulation(mode)
    failing, other = simulation.send([1], 20), simulation.send([2], 20)
    simulation.turn(5)
    result = simulation.ranks.result
    with monkeypatch.context() as patch:
        patch.setattr(simulation.ranks, "result", lambda: StepResult(tokens=[NO_TOKEN, result().tokens[1]]))
        simulation.turn()
    simulation.drain()
    assert isinstance(failing.error, NonFiniteLogits) and failing.tokens == simulation.truth(failing)[:5]
    assert simulation.is_right(other) and simulation.stats.nonfinite_logits == 1


def test_an_answer_from_the_decode_batch_is_in_the_prefix_cache():
    simulation = Simulation("ahead")
    first = simulation.send([1], 90)
    simulation.turn(50)
    simulation.core.cancel(first.request.id)
    next_turn = simulation.send([1, *first.tokens], 2)
    simulation.drain()
    assert simulation.is_right(next_turn) and next_turn.cached_tokens == 48


def test_streams_get_a_token_in_every_step_of_a_long_prefill():
    simulation = Simulation(step_tokens=11)
    stream = simulation.send([1], 40)
    simulation.turn()
    simulation.send([2] * 90, 1)
    simulation.turn(9)
    assert simulation.rows()[1:] == [[1, 10]] * 9
    assert len(stream.tokens) == 10


def test_an_image_overfills_a_step_only_by_itself_and_streams_go_on():
    simulation = Simulation(step_tokens=11, image_tokens=40)
    simulation.send([1], 40)
    simulation.turn()
    simulation.send([2] * 90, 1, images=[blank_image(14, 40), blank_image(56, 5), blank_image(62, 25)])
    simulation.turn(6)
    assert simulation.rows()[1:] == [[1, 10], [1, 4], [1, 40], [1, 8], [1, 25], [1, 3]]


def test_an_image_passes_a_long_prefill():
    simulation = Simulation(cache={FULL: 200}, step_tokens=16, longest=3000, image_tokens=40)
    simulation.send(noise(2000, 0), 1)
    simulation.turn()
    short = simulation.send([2] * 42, 1, images=[blank_image(1, 40)])
    simulation.turn(3)
    assert simulation.is_right(short)


def test_a_prefix_hit_may_end_inside_an_image():
    simulation = Simulation(step_tokens=8, image_tokens=40)
    clients = [simulation.send([2] * 42, 3, images=[blank_image(1, 40)]) for _ in range(2)]
    simulation.drain()
    assert all(map(simulation.is_right, clients))
    assert [client.cached_tokens for client in clients] == [0, 32]


@pytest.mark.parametrize("mode", MODES)
def test_a_short_prompt_passes_a_long_prefill(mode):
    simulation = Simulation(mode, cache={FULL: 200}, step_tokens=32, longest=3000)
    long = simulation.send(noise(2000, 0), 1)
    simulation.turn(3)
    short = simulation.send([1, 2, 3], 1)
    simulation.turn(4)
    assert simulation.is_right(short) and not long.tokens


def test_a_prompt_that_is_mostly_cached_counts_as_short():
    simulation = Simulation(cache={FULL: 200}, step_tokens=32, longest=3000)
    simulation.send(noise(1000, 0), 1)
    simulation.drain()
    simulation.send(noise(900, 1), 1)
    simulation.turn()
    next_turn = simulation.send(noise(1005, 0), 1)
    simulation.turn()
    assert simulation.is_right(next_turn)


def test_equal_prompts_are_read_one_after_another():
    simulation = Simulation(step_tokens=32)
    for seed in range(3):
        simulation.send(noise(64, seed), 1)
    simulation.drain()
    assert simulation.rows() == [[32]] * 6


@pytest.mark.parametrize("mode", ["plain", "ahead", "pipeline"])
@pytest.mark.parametrize("urgent", [0, -1])
def test_a_shared_document_is_read_once_whichever_question_is_shortest(mode, urgent):
    simulation = Simulation(mode, cache={FULL: 200}, step_tokens=32, longest=3000)
    clients = [simulation.send(noise(800, 0) + noise(30, 1), 1)]
    simulation.turn()
    clients += [simulation.send(noise(800, 0) + noise(length, length), 1, priority=urgent) for length in (20, 5, 40)]
    unrelated = simulation.send(noise(1200, 9), 1)
    while not all(client.finished for client in clients):
        simulation.turn()
    assert [client.cached_tokens for client in clients] == [0, 800, 800, 800]
    assert not unrelated.finished and len(simulation.rows()) < 35


def test_long_prompts_that_wait_their_turn_keep_no_place_from_a_short_one():
    simulation = Simulation(cache={FULL: 400}, requests=2, step_tokens=32, longest=3000)
    for seed in range(4):
        simulation.send(noise(1000, seed), 1)
    simulation.turn()
    short = simulation.send([1, 2, 3], 1)
    simulation.turn()
    assert simulation.is_right(short)


def test_a_longer_prompt_that_is_cached_passes_one_that_has_no_room():
    simulation = Simulation(cache={FULL: 64}, longest=1024)
    simulation.send(noise(700, 0), 200)
    simulation.turn(12)
    simulation.send(noise(500, 1), 1)
    next_turn = simulation.send(noise(703, 0), 1)
    simulation.turn()
    assert simulation.is_right(next_turn)


def test_a_prompt_that_cannot_be_admitted_holds_nobody_back_until_it_can():
    simulation = Simulation(cache={FULL: 64}, longest=1024)
    stream = simulation.send(noise(100, 0), 200)
    simulation.turn(3)
    large = simulation.send(noise(1000, 1), 1)
    for seed in range(90):
        small = simulation.send(noise(3, seed), 2)
        simulation.turn(2)
        assert simulation.is_right(small)
    endless = simulation.send(noise(40, 2), 900)
    while not stream.finished:
        simulation.turn()
    assert not large.tokens and not simulation.stats.preemptions

    simulation.turn(scheduler.GRACE_STEPS + 17)
    assert simulation.is_right(large) and simulation.stats.preemptions == 1
    simulation.drain()
    assert simulation.is_right(endless)


@pytest.mark.parametrize(("uses_priority", "order"), [(True, [3, 1, 4, 0, 2]), (False, [0, 1, 2, 3, 4])])
def test_a_lower_priority_goes_first_and_arrival_breaks_ties(uses_priority, order):
    simulation = Simulation(requests=1, uses_priority=uses_priority)
    arrivals = [(5, 9), (0, 30), (5, 2), (-3, 50), (0, 3)]
    sent = [simulation.send(noise(length, length), 2, priority=priority).request for priority, length in arrivals]
    simulation.drain()
    assert [sent.index(request) for request in simulation.finished] == order


def test_the_least_urgent_is_preempted_though_it_came_first():
    simulation = Simulation(cache={FULL: 6})
    batch = simulation.send(noise(30, 0), 60, priority=1)
    simulation.turn()
    urgent = simulation.send(noise(30, 1), 60)
    simulation.turn(60)
    assert simulation.stats.preemptions == 1 and simulation.is_right(urgent) and not batch.finished


def test_a_backlog_of_low_priority_gets_a_small_share():
    simulation = Simulation(requests=1)
    for _ in range(50):
        simulation.send([1], 1, priority=1)
    for _ in range(3 * fair_share.MOST_TIMES_OUTRANKED + 10):
        simulation.send([2], 1)
        simulation.turn()
    assert sum(request.priority for request in simulation.finished) == 3


def test_pipeline_stages_get_different_micro_batches():
    simulation = Simulation("pipeline")
    for first in range(6):
        simulation.send([first], 5)
    simulation.turn()
    assert simulation.rows() == [[1, 1]] * 3


def test_a_grammar_has_a_row_in_every_step_while_the_host_is_a_step_ahead():
    simulation = Simulation("ahead")
    clients = [simulation.send([1], 9, constraint=Witness()), simulation.send([2], 9)]
    simulation.drain()
    assert all(map(simulation.is_right, clients))
    assert simulation.rows() == [[1, 1]] * 9
    assert [step.awaits_masks for step in simulation.ranks.steps if step.chunks] == [False] + [True] * 8
    assert simulation.ranks.masks_checked == 9


@pytest.mark.parametrize("after", range(4))
def test_no_step_waits_for_a_grammar_that_has_turned_slow(after):
    class Slowing(Witness):
        @property
        def is_slow(self):
            return len(self.answer) >= after

    simulation, grammar = Simulation("ahead"), Grammar(lark="", end_ids=frozenset(), param="")
    clients = [simulation.send([1], 9, constraint=Slowing(), grammar=grammar), simulation.send([2], 9)]
    simulation.drain()
    assert all(map(simulation.is_right, clients))
    assert sum(step.awaits_masks for step in simulation.ranks.steps) == after
    assert simulation.ranks.masks_checked == 9


@pytest.mark.parametrize("method", ["allowed", "advance"])
def test_a_grammar_that_fails_a_step_ahead_ends_only_its_own_request(method):
    def fail(self, *token):
        if len(self.answer) == 3:
            raise InvalidRequest("too complex")
        return getattr(Witness, method)(self, *token)

    simulation, failing = Simulation("ahead"), type("Failing", (Witness,), {method: fail})()
    first, second = simulation.send([1], 9, constraint=failing), simulation.send([2], 9, constraint=Witness())
    simulation.drain()
    assert isinstance(first.error, InvalidRequest) and first.tokens == simulation.truth(first)[:3]
    assert simulation.is_right(second)


def test_a_grammar_that_fails_spoils_no_block_that_another_shares():
    class Broken:
        is_slow = False

        def allowed(self):
            raise InvalidRequest("too complex")

    simulation = Simulation()
    failing, sibling = simulation.send([3] * 40, 2, constraint=Broken()), simulation.send([3] * 40, 2)
    simulation.drain()
    assert isinstance(failing.error, InvalidRequest)
    assert simulation.is_right(sibling) and sibling.cached_tokens == 32
