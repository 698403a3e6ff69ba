import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from quantserve_kernels.host_memory import Recycler
from quantserve_kernels.weight import Codes, QuantWeight, can_stack, stack, standard_table


def random_weight(columns, group_size, *, shuffled=False, seed=0):
    torch.manual_seed(seed)
    groups = -(-columns // group_size)
    return QuantWeight(
        codes=torch.randint(16, (3, columns), dtype=torch.uint8),
        bits=4,
        kind=Codes.INTEGER,
        table=standard_table(Codes.INTEGER, 4),
        scales=torch.randn(3, groups).half(),
        group_size=group_size,
        group_index=torch.randint(groups, (columns,)) if shuffled else None,
        zeros=torch.randint(-8, 8, (3, groups), dtype=torch.int8),
    )


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 300), st.integers(1, 160), st.booleans(), st.sampled_from([16, 32]))
def test_regular_groups_give_the_same_product(columns, group_size, shuffled, multiple):
    weight = random_weight(columns, group_size, shuffled=shuffled)
    regular, source = weight.regular(multiple)
    assert regular.group_index is None
    assert regular.group_size % multiple == regular.shape[1] % regular.group_size == 0
    x = torch.randn(2, columns, dtype=torch.float64)
    gathered = x if source is None else F.pad(x, (0, 1))[:, source]
    torch.testing.assert_close(gathered @ regular.dequantize().double().T, x @ weight.dequantize().double().T)


def test_like_weights_stack_and_keep_their_scales():
    parts = [random_weight(64, 32, seed=seed) for seed in range(2)]
    assert can_stack(*parts)
    assert torch.equal(stack(parts, Recycler()).dequantize(), torch.cat([part.dequantize() for part in parts]))


@pytest.mark.parametrize("other", [random_weight(64, 16), random_weight(64, 32, shuffled=True), torch.zeros(3, 64)])
def test_unlike_weights_do_not(other):
    assert not can_stack(random_weight(64, 32), other)


def test_a_large_join_is_overwritten_only_once_it_is_let_go():
    memory, zeros, ones = Recycler(), torch.zeros(1 << 10, 1 << 11), torch.ones(1 << 10, 1 << 11)
    kept, freed = stack([zeros, ones], memory)[1000:], stack([ones, ones], memory)
    address = freed.data_ptr()
    del freed
    assert stack([ones, zeros], memory).data_ptr() == address
    assert torch.equal(kept, torch.cat([zeros, ones])[1000:])
