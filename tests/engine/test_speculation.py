"""Drafting stops when it does not pay, and starts again when it does. Costs are simulated."""

import random
from dataclasses import replace

import pytest

from quantserve.engine.ngram import NgramLookup
from quantserve.engine.pacer import Offer, Pacer, StepCosts
from quantserve.engine.work import Work
from quantserve.replica.assemble import timed_rows
from tests.support.costed_ranks import NO_ATTENTION, Reciter, Script

# One row is bound by memory, and from eight on each row costs its share of arithmetic.
COSTS = StepCosts([1, 4, 8, 32], [0.040, 0.044, 0.060, 0.230], [0.004, 0.005, 0.007, 0.022])
DEAR = StepCosts([1, 4, 32], [0.040, 0.085, 0.550], [0.008, 0.012, 0.040])  # few cores, and a larger drafter
MODELS = ["draft_model", "mtp"]


@pytest.fixture(autouse=True)
def endless_trial():
    """Here the costs decide."""


def chat(seed, right=0.0, length=128):
    """Pairs of tokens often recur, by chance. A drafter guesses the share `right`."""
    luck = random.Random(seed)
    answer = luck.choices(range(1, 13), k=length)
    guess = [token if luck.random() < right else 0 for token in answer]
    return Script(luck.choices(range(1, 13), k=30), answer, guess)


def edit(seed):
    text = random.Random(seed).sample(range(100, 1000), 128)
    answer = [token + 1000 if place % 40 == 39 else token for place, token in enumerate(text)]
    return Script(text, answer, answer)


def speedups(method, costs, scripts, **options):
    """For each script in turn, on an engine that has had one request."""
    if method == "ngram":
        costs = replace(costs, draft=[0.0] * len(costs.rows))
    plain, drafting = Reciter(None, costs), Reciter(method, costs, **options)
    drafting.seconds(chat(-1, right=0.7))
    return [plain.seconds(script) / drafting.seconds(script) for script in scripts]


@pytest.mark.parametrize(
    ("tokens", "end", "matched"),
    [
        ([1, 2, 3, 4, 5, 6, 1, 2], 2, 2),
        ([7, 1, 2, 8, 1, 2, 9, 7, 1, 2], 3, 3),
        ([*range(9), 20, *range(9)], 9, 8),
        ([1, 2, 3, 4], None, None),
        ([5], None, None),
        ([1 << 8, 1 << 8, 0, 9, 1, 1], None, None),  # the same bytes, but not on a token's edge
    ],
)
def test_look_up_prefers_the_longest_match(tokens, end, matched):
    growing = []
    lookup = NgramLookup(growing)
    for token in tokens:
        growing.append(token)
        found = lookup.find(shortest=2, longest=4)
    assert found == end
    assert end is None or lookup.matched(end, most=8) == matched


@pytest.mark.parametrize(("costs", "gain"), [(COSTS, 2.5), (DEAR, 1.6)], ids=["cheap rows", "dear rows"])
def test_n_grams_lose_nothing_on_chat_and_gain_at_once_on_an_edit(costs, gain):
    *before, edited, after = speedups("ngram", costs, [chat(0), chat(1), chat(2), edit(3), chat(4)])
    assert min(*before, after) >= 0.98
    assert edited > gain


def test_n_grams_lose_nothing_when_rows_were_timed_as_free():
    free = StepCosts([1, 32], [0.04, 0.04], [0.0, 0.0])
    assert min(speedups("ngram", DEAR, map(chat, range(3)), believed=free)) >= 0.98


@pytest.mark.parametrize("method", MODELS)
def test_a_drafter_that_stops_paying_rests_and_is_taken_up_again(method):
    bad, good = [chat(seed, 0.1) for seed in range(12)], [chat(seed, 0.9) for seed in range(8)]
    ratios = speedups(method, DEAR, bad + good)
    assert min(ratios[2:]) >= 0.98  # the first ones are what tells it
    assert ratios[-1] > 1.1


@pytest.mark.parametrize("method", MODELS)
def test_a_good_drafter_keeps_its_gain(method):
    assert min(speedups(method, COSTS, [chat(seed, 0.7) for seed in range(4)])) > 1.5


@pytest.mark.parametrize("method", MODELS)
def test_a_hard_passage_soon_gets_fewer_drafts_and_the_text_after_it_gets_them_again(method):
    """The replica's own rate, which several easy requests have raised, would take dozens of steps to fall."""
    easy = chat(9, right=1.0, length=64)
    hard_passage = replace(easy, guess=[*easy.guess[:8], *[0] * 16, *easy.guess[24:]])
    reciter = Reciter(method, DEAR)
    for seed in range(3):
        reciter.seconds(chat(seed, right=0.95))
    stats = reciter.stats
    drafted, accepted = stats.draft_tokens, stats.accepted_tokens
    reciter.seconds(hard_passage)
    drafted, accepted = stats.draft_tokens - drafted, stats.accepted_tokens - accepted
    assert drafted - accepted < 24  # of 64 that the passage could waste
    assert accepted > 24


def test_a_draft_model_does_not_read_a_long_prompt_for_a_short_answer():
    script = replace(chat(0, right=0.7, length=12), prompt=[1] * 2000)
    assert speedups("draft_model", COSTS, [script]) == [pytest.approx(1)]


@pytest.mark.parametrize("method", ["ngram", *MODELS])
def test_sixteen_streams_get_no_drafts(method):
    reciter = Reciter(method, COSTS)
    reciter.seconds(edit(0))
    drafted = reciter.stats.draft_tokens
    text = list(range(16))
    reciter.seconds(*[Script(text, text, text)] * 16)
    assert reciter.stats.draft_tokens == drafted


def offer(rate, context=100):
    return Offer(rates=[rate] * 4, context=context, tokens_left=100)


def test_the_likeliest_drafts_get_the_rows():
    pacer, offers = Pacer(COSTS, NO_ATTENTION), [offer(0.3), offer(0.95)]
    assert pacer.lengths(2, offers, spare_rows=99) == [0, 4]
    assert pacer.lengths(2, offers, spare_rows=2) == [0, 2]


def test_a_long_context_makes_drafts_dearer():
    pacer = Pacer(COSTS, Work(row=1000, sample=0, report=0, attending={10**6: 1}, reading={}))
    assert pacer.lengths(1, [offer(0.5)], 99) != [0] == pacer.lengths(1, [offer(0.5, context=30_000)], 99)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("drafts", [1, 2, 4])
def test_a_replica_with_one_request_learns_that_rows_are_nearly_free(device, drafts):
    rows = timed_rows(device, drafts + 1)
    pacer = Pacer(StepCosts(rows, [0.04] * len(rows), [0.002] * len(rows)), NO_ATTENTION)
    assert pacer.lengths(1, [offer(0.75)], drafts) == [drafts]
