"""Bfloat16 scales, which are kept in ten bits where that loses nothing."""

from dataclasses import replace

import pytest
import torch

from tests.cpu.test_factoring import OUTPUTS, group_bits, unpacked
from tests.cpu.test_linear import random_weight


def with_scales(groups, spread):
    """Each row has a size and a sign of its own, and its scales' bit patterns lie exactly `spread` apart."""
    patterns = torch.randint(spread + 1, (OUTPUTS, groups))
    patterns[:, 1], patterns[:, -1] = 0, spread
    patterns += torch.randint(0x3000, 0x4000, (OUTPUTS, 1))
    scales = patterns.short().view(torch.bfloat16)
    scales[::3] *= -1
    return replace(random_weight(OUTPUTS, 32 * groups), scales=scales)


def packed_whole(ops, weight):
    """The same scales, in a type that is never shortened."""
    scales = weight.scales.float()
    scales[-1, 0] = 1e-30  # or float16 would do
    return ops.pack(replace(weight, scales=scales))


@pytest.mark.parametrize(("groups", "wanted_bytes"), [(16, 22), (30, 40), (9, 15)])
def test_ten_bits_give_what_whole_scales_do(ops, groups, wanted_bytes):
    weight, x = with_scales(groups, 1023), torch.randn(13, 32 * groups)
    x[:4, 5], x[2:, -1] = 100, -100  # outliers find their groups by another way
    packed, whole = ops.pack(weight), packed_whole(ops, weight)
    assert group_bits(ops, packed, weight) == 8 * wanted_bytes / groups
    assert torch.equal(unpacked(ops, packed), weight.dequantize())
    for rows in (1, 3, 13):
        assert torch.equal(ops.linear(x[:rows], packed)[:, :-1], ops.linear(x[:rows], whole)[:, :-1])


@pytest.mark.parametrize("odd_one", ["too large", "zero", "of the other sign", "nan"])
def test_one_scale_out_of_reach_keeps_them_all_whole(ops, odd_one):
    weight = with_scales(16, 1023)
    least = float(weight.scales[4, 1])
    weight.scales[4, 7] = {"too large": 256 * least, "zero": 0, "of the other sign": -least, "nan": torch.nan}[odd_one]
    packed = ops.pack(weight)
    assert group_bits(ops, packed, weight) == 16
    torch.testing.assert_close(unpacked(ops, packed), weight.dequantize(), rtol=0, atol=0, equal_nan=True)


def test_a_nan_whose_bits_lie_just_below_zeros_stays_nan(ops):
    weight = with_scales(16, 1023)
    weight.scales[4] = 0
    weight.scales.view(torch.int16)[4, 7] = -1
    assert unpacked(ops, ops.pack(weight))[4, 7 * 32].isnan()
