from hypothesis import given, settings
from hypothesis import strategies as st

from quantserve.models.describe.split import split_heads, split_width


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
