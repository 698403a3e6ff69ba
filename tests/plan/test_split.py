from itertools import combinations, pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from quantserve.models.describe.split import split_by_size, split_heads, split_width
from tests.support import real_sizes
from tests.support.threaded_ranks import plan_for


def test_the_awkward_cases():
    assert [len(share) // 128 for share in split_width(29568, 2, 128)] == [116, 115]
    assert [len(heads) for heads, _ in split_heads(15, 5, 2)] == [9, 6]
    assert [len(share) for share in split_width(128, 2, 128)] == [64, 64]


@settings(derandomize=True, deadline=None)
@given(st.integers(8, 30000), st.integers(1, 8), st.sampled_from([1, 4, 16, 48, 128]))
def test_widths_are_covered_once_and_cut_between_groups(width, parts, group):
    shares = split_width(width, parts, group)
    assert len(shares) == parts and all(shares)
    assert [column for share in shares for column in share] == list(range(width))
    if width // group >= parts:
        assert all(share.start % group == 0 for share in shares)


def test_every_head_is_placed_once_with_the_head_that_it_reads():
    for shared in range(1, 9):
        for readers in range(1, 8):
            for parts in range(1, shared * readers + 1):
                shares = split_heads(shared * readers, shared, parts)
                assert len(shares) == parts
                assert [head for heads, _ in shares for head in heads] == list(range(shared * readers))
                for heads, theirs in shares:
                    assert heads and len(heads) % len(theirs) == 0
                    assert {head // readers for head in heads} == set(theirs)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 50), min_size=1, max_size=8), st.data())
def test_no_other_cut_has_a_smaller_largest_share(sizes, data):
    def largest(stops):
        return max(sum(sizes[start:stop]) for start, stop in pairwise([0, *stops]))

    parts = data.draw(st.integers(1, len(sizes)))
    shares = split_by_size(sizes, parts)
    assert len(shares) == parts and all(shares)
    assert [item for share in shares for item in share] == list(range(len(sizes)))
    best = min(largest([*cuts, len(sizes)]) for cuts in combinations(range(1, len(sizes)), parts - 1))
    assert largest([share.stop for share in shares]) == best


def test_huge_ends_leave_the_middle_even():
    assert [len(share) for share in split_by_size([100, *[1] * 26, 100], 4)] == [1, 13, 13, 1]


def test_stages_make_room_for_the_embedding_and_the_head(tmp_path):
    # Each of Llama-3-8B's two 16-bit tables weighs as much as 1.6 layers in int4 with their cache.
    plan = plan_for(real_sizes.llama_3_8b(tmp_path), pipeline=4, quantization="int4")
    assert [len(rank.layers) for rank in plan.ranks] == [7, 9, 9, 7]


def test_the_first_stage_makes_room_for_the_vision_tower(tmp_path):
    folder = real_sizes.qwen2_5_vl_72b_bnb(tmp_path)
    seeing, blind = (plan_for(folder, pipeline=2, language_model_only=only) for only in (False, True))
    assert len(seeing.ranks[0].layers) < len(blind.ranks[0].layers)
