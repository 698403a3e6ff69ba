"""K-quants' scales, which are kept as bytes, against the dequantized weight."""

from dataclasses import replace

import pytest
import torch

from quantserve_kernels.host_memory import round_up
from tests.cpu.test_linear import INT8_ROUNDING, assert_product, assert_same_in_one_run, random_weight

OUTPUTS = 37


def k_quant(bits, group, largest, has_minimums):
    """Two superblocks a row, whose integers reach `largest`."""

    def multiples():
        integers = (torch.rand(OUTPUTS, 2, 256 // group) * largest).round()
        integers[:, :, 3] = largest
        units = (torch.rand(OUTPUTS, 2, 1) / 5000).half()
        return (integers * units.float()).flatten(1)

    weight = replace(random_weight(OUTPUTS, 512, bits=bits, group=group), scales=multiples())
    if not has_minimums:
        return weight
    return replace(weight, offsets=2 ** (bits - 1) * weight.scales - multiples())


def group_bits(ops, packed, weight):
    rows = round_up(OUTPUTS, ops.processor.tile_width)
    return (8 * packed.fields[0].nbytes / rows - weight.shape[1] * weight.bits) / weight.scales.shape[1]


def unpacked(ops, packed):
    return ops.embed_packed(torch.arange(OUTPUTS, dtype=torch.int32), packed, 0)


@pytest.mark.parametrize(
    ("bits", "group", "largest", "has_minimums", "wanted_bits"),
    [
        pytest.param(4, 32, 63, True, 20, id="Q4_K"),
        pytest.param(4, 32, 58, True, 20, id="Q4_K with an importance matrix"),
        pytest.param(5, 32, 63, True, 20, id="Q5_K"),
        pytest.param(6, 16, -128, False, 9, id="Q6_K"),
        pytest.param(4, 16, -32, False, 9, id="Q3_K"),
        pytest.param(4, 16, -31, False, 9, id="Q3_K with an importance matrix"),
        pytest.param(4, 16, 15, True, 18, id="Q2_K"),
    ],
)
def test_k_quants_lose_nothing(ops, bits, group, largest, has_minimums, wanted_bits):
    weight, x = k_quant(bits, group, largest, has_minimums), torch.randn(13, 512)
    x[:4, 5], x[2:, 511] = 100, -100  # outliers find their groups by another way
    packed = ops.pack(weight)
    assert group_bits(ops, packed, weight) == wanted_bits
    torch.testing.assert_close(unpacked(ops, packed), weight.dequantize(), rtol=1e-6, atol=1e-8)
    together = ops.linear(x, packed)
    assert_product(together, x, weight.dequantize(), INT8_ROUNDING)
    assert torch.equal(ops.linear(x[3:4], packed), together[3:4])


@pytest.mark.parametrize("kind", [(4, 32, 63, True), (6, 16, -128, False)], ids=["Q4_K", "Q6_K"])
def test_k_quants_in_one_run_give_the_same_as_in_streams(ops, kind, monkeypatch):
    assert_same_in_one_run(ops, k_quant(*kind), monkeypatch)


def test_scales_that_share_no_unit_keep_16_bits(ops):
    weight = replace(random_weight(OUTPUTS, 512), scales=(1 + torch.rand(OUTPUTS, 16)) / 300)
    packed = ops.pack(weight)
    assert group_bits(ops, packed, weight) == 16
    torch.testing.assert_close(unpacked(ops, packed), weight.dequantize(), rtol=2**-11, atol=0)


def test_one_scale_far_from_its_neighbours_loses_none_of_them(ops):
    weight = k_quant(6, 16, -128, False)
    weight.scales[OUTPUTS - 1, 3] *= 1000
    torch.testing.assert_close(unpacked(ops, ops.pack(weight)), weight.dequantize(), rtol=2**-11, atol=1e-6)


def test_pruned_groups_and_rows_stay_zero(ops):
    weight = k_quant(6, 16, -128, False)
    weight.scales[4], weight.scales[:, 2] = 0, 0
    packed = ops.pack(weight)
    assert group_bits(ops, packed, weight) == 9
    assert torch.equal(unpacked(ops, packed), weight.dequantize())


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_scale_that_is_not_finite_reaches_its_output(ops, value):
    weight = k_quant(6, 16, -128, False)
    weight.scales[4, 9] = value
    finite = ops.linear(torch.randn(1, 512), ops.pack(weight))[0].isfinite()
    assert (~finite).nonzero().tolist() == [[4]]
