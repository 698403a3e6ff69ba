import pytest

from quantserve.engine.ngram import NgramLookup
from quantserve.engine.pacer import Pacer, StepCosts
from quantserve.replica.assemble import timed_rows

# One row is bound by memory, and from eight on each row costs its share of arithmetic.
COSTS = StepCosts([1, 4, 8, 32], [0.040, 0.044, 0.060, 0.230], [0.004, 0.005, 0.007, 0.022])


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5]),
        ([7, 1, 2, 8, 1, 2, 9, 7, 1, 2], [8, 1, 2]),
        ([1, 2, 3, 4], []),
        ([5], []),
        ([1 << 8, 1 << 8, 0, 9, 1, 1], []),  # the same bytes, but not on a token's edge
    ],
)
def test_look_up_prefers_the_longest_match(tokens, drafts):
    growing = []
    lookup = NgramLookup(growing)
    for token in tokens:
        growing.append(token)
        found = lookup.drafts(shortest=2, longest=4, count=3)
    assert found == drafts


def test_it_drafts_for_one_stream_and_not_for_sixteen():
    pacer = Pacer(COSTS, 4)
    assert pacer.length(1, 1) >= 3
    assert pacer.length(16, 16) == 0


def test_it_backs_off_when_drafts_are_rejected_and_later_tries_again():
    pacer = Pacer(COSTS, 4)
    for _ in range(200):
        pacer.judge(4, 0)
    lengths = [pacer.length(1, 1) for _ in range(500)]
    assert not any(lengths[:50])
    assert lengths[-1] > 0


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("drafts", [1, 2, 4])
def test_a_replica_with_one_request_learns_that_rows_are_nearly_free(device, drafts):
    rows = timed_rows(device, drafts + 1)
    assert Pacer(StepCosts(rows, [0.04] * len(rows), [0.002] * len(rows)), drafts).length(1, 1) == drafts
