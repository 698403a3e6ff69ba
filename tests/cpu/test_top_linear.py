"""A head's largest outputs, against all of them."""

import pytest
import torch

from quantserve_kernels.ops import LARGEST_TOP


def whole_and_top(ops, x, weight, top, bias=None, part_rows=None):
    """The head is cut into parts, as a large one is while it loads."""
    whole, found = torch.zeros(2, len(x), len(weight))
    step = part_rows or len(weight)
    for start in range(0, len(weight), step):
        columns = slice(start, min(start + step, len(weight)))
        packed, own_bias = ops.pack_head(weight[columns], may_round=True), None if bias is None else bias[columns]
        ops.linear(x, packed, own_bias, whole[:, columns])
        ops.top_linear(x, packed, own_bias, found, columns, top)
    return whole, found


def assert_has_top(whole, found, top):
    is_kept = found != -torch.inf
    assert torch.equal(found[is_kept], whole[is_kept])
    least = whole.topk(min(top, whole.shape[1])).values[:, -1:]
    assert is_kept[whole >= least].all()


@pytest.mark.parametrize(("outputs", "top"), [(2048, 1), (1001, 5), (300, LARGEST_TOP), (7, 20), (1, 1)])
def test_the_largest_outputs_are_exact(ops, outputs, top):
    weight, bias = torch.randn(outputs, 96) * torch.rand(outputs, 1), torch.randn(outputs)
    assert_has_top(*whole_and_top(ops, torch.randn(1, 96), weight, top, bias), top)


def test_only_the_low_nibbles_tell_near_ties_apart(ops):
    """The rows differ by a tenth of the estimate's error. With a margin of one deviation, this fails."""
    x, weight = torch.randn(1, 64), torch.randn(512, 64)
    rivals = torch.randn(32, 64)
    weight[::16] = rivals + (40 + 0.05 * torch.randn(32, 1) - rivals @ x.T) * x / x.square().sum()
    for top in 1, 8:
        assert_has_top(*whole_and_top(ops, x, weight, top), top)


def test_a_winner_that_follows_the_input_is_not_underestimated(ops):
    """Each block's largest weight has the same code, so a bias in its low nibble would add up over a wide row."""
    x, weight = torch.randn(1, 8192), torch.randn(64, 8192)
    weight[0] = x
    whole, _ = whole_and_top(ops, x, weight, 1)
    bias = torch.zeros(64)
    bias[40] = whole[0, 0] - whole[0, 40] - 0.5  # a close rival, whose estimate is fair
    assert_has_top(*whole_and_top(ops, x, weight, 1, bias), 1)


def test_rows_that_one_weight_dominates(ops):
    """Mixing gives all of such a block's codes one size."""
    x, weight = torch.zeros(1, 32), torch.zeros(64, 32)
    weight[40] = 0.01 * torch.randn(32)
    x[0, 5], weight[0, 5], weight[40, 5] = 10, 1, 0.995
    assert_has_top(*whole_and_top(ops, x, weight, 1), 1)


def test_a_clear_winner_rules_out_the_other_tiles_and_parts(ops):
    weight = torch.randn(1000, 128)
    whole, found = whole_and_top(ops, weight[200:201], weight, 1, part_rows=300)
    assert_has_top(whole, found, 1)
    assert found.isfinite().sum() == ops.processor.tile_width


def test_a_later_part_can_win(ops):
    weight = torch.randn(1000, 128)
    whole, found = whole_and_top(ops, weight[999:] + weight[:1] / 2, weight, 2, part_rows=300)
    assert_has_top(whole, found, 2)
    assert found.topk(2).indices.tolist() == [[999, 0]]


def test_equal_outputs_are_all_kept(ops):
    whole, found = whole_and_top(ops, torch.zeros(1, 32), torch.randn(100, 32), 1)
    assert torch.equal(whole, found)


@pytest.mark.parametrize("faulty", ["input", "weight", "bias"])
def test_a_nan_is_not_hidden(ops, faulty):
    weight, bias = torch.randn(200, 64), torch.zeros(200)
    x = weight[:1].clone()
    {"input": x[0], "weight": weight[150], "bias": bias[150:]}[faulty][3] = torch.nan
    whole, found = whole_and_top(ops, x, weight, 1, bias)
    assert whole.isnan().any()
    assert torch.equal(whole.isnan(), found.isnan())


@pytest.mark.parametrize(("rows", "inputs", "top"), [(2, 64, 1), (0, 64, 1), (1, 48, 1), (1, 64, LARGEST_TOP + 1)])
def test_other_cases_give_every_output(ops, rows, inputs, top):
    assert torch.equal(*whole_and_top(ops, torch.randn(rows, inputs), torch.randn(500, inputs), top))
