"""Bfloat16 scales, which are kept in ten bits where that loses nothing."""

from dataclasses import replace

import pytest
import torch

from tests.cpu.test_linear import random_weight

OUTPUTS = 37


def with_scales(groups, spread):
    """Each row has a size and a sign of its own, and its scales' bit patterns lie exactly `spread` apart."""
    patterns = torch.randint(spread + 1, (OUTPUTS, groups))
    patterns[:, 1], patterns[:, -1] = 0, spread
    patterns += torch.randint(0x3000, 0x4000, (OUTPUTS, 1))
    scales = patterns.short().view(torch.bfloat16)
    scales[::3] *= -1
    return replace(random_weight(OUTPUTS, 32 * groups), scales=scales)


def unpacked(ops, packed):
    return ops.embed_packed(torch.arange(OUTPUTS, dtype=torch.int32), packed, 0)


def packed_whole(ops, weight):
    """The same scales, in a type that is never shortened."""
    scales = weight.scales.float()
    scales[-1, 0] = 1e-30  # or float16 would do
    return ops.pack(replace(weight, scales=scales))


def scale_bytes_a_row(ops, packed, weight):
    rows = -(-OUTPUTS // ops.processor.tile_width) * ops.processor.tile_width
    return packed.nbytes / rows - weight.shape[1] * weight.bits / 8


@pytest.mark.parametrize(("groups", "wanted_bytes"), [(16, 22), (30, 40), (9, 15)])
def test_ten_bits_give_what_whole_scales_do(ops, groups, wanted_bytes):
    weight, x = with_scales(groups, 1023), torch.randn(13, 32 * groups)
    x[:4, 5], x[2:, -1] = 100, -100  # outliers find their groups by another way
    packed, whole = ops.pack(weight), packed_whole(ops, weight)
    assert scale_bytes_a_row(ops, packed, weight) == wanted_bytes
    assert torch.equal(unpacked(ops, packed), weight.dequantize())
    for rows in (1, 3, 13):
        assert torch.equal(ops.linear(x[:rows], packed)[:, :-1], ops.linear(x[:rows], whole)[:, :-1])


@pytest.mark.parametrize("odd_one", ["too large", "zero", "of the other sign", "nan"])
def test_one_scale_out_of_reach_keeps_them_all_whole(ops, odd_one):
    weight = with_scales(16, 1023)
    least = float(weight.scales[4, 1])
    weight.scales[4, 7] = {"too large": 256 * least, "zero": 0, "of the other sign": -least, "nan": torch.nan}[odd_one]
    packed = ops.pack(weight)
    assert scale_bytes_a_row(ops, packed, weight) == 32
    torch.testing.assert_close(unpacked(ops, packed), weight.dequantize(), rtol=0, atol=0, equal_nan=True)
