"""Matrix products, against the dequantized weight."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from quantserve_kernels.activations import Activation, ClampedSwiglu
from quantserve_kernels.cpu import NativeOps
from quantserve_kernels.weight import Codes, QuantWeight, standard_table
from tests.support.native import strided

INT8_ROUNDING = 0.012  # 0.005 from the inputs, and up to 0.009 from weights that are rounded too
FORMATS = {
    "int4": {},
    "int4-ten-bit-scales": {"one_sign": True},
    "int4-ten-bit-scales-act-order": {"one_sign": True, "scattered": True},
    "int4-group24-one-sign": {"one_sign": True, "group": 24},
    "int4-zeros": {"zeros": 8, "group": 128, "scales": torch.float16},
    "int4-far-zeros": {"zeros": 100},
    "int4-group16": {"group": 16, "scales": torch.float32},
    "int4-group48-zeros": {"group": 48, "zeros": 8},
    "int4-group8": {"group": 8},
    "int4-act-order": {"group": 64, "zeros": 8, "scattered": True},
    "int4-offsets": {"offsets": True, "scales": torch.float16},
    "int4-group16-offsets": {"offsets": True, "group": 16, "scales": torch.float32},
    "int5": {"bits": 5},
    "int5-offsets": {"bits": 5, "offsets": True, "scales": torch.float32},
    "int5-zeros": {"bits": 5, "zeros": 16},
    "int5-group16-offsets": {"bits": 5, "offsets": True, "group": 16},
    "int6-group16": {"bits": 6, "group": 16, "scales": torch.float32},
    "int6-offsets": {"bits": 6, "offsets": True},
    "int8-channel": {"bits": 8, "group": None, "scales": torch.float32},
    "int8-zeros": {"bits": 8, "zeros": 128, "group": 64},
    "int8-group16": {"bits": 8, "group": 16},
    "int8-group16-zeros": {"bits": 8, "zeros": 128, "group": 16},
    "lookup": {"kind": Codes.LOOKUP, "group": 64, "scales": torch.float32},
    "lookup-group16": {"kind": Codes.LOOKUP, "group": 16},
    "nvfp4": {"kind": Codes.E2M1, "group": 16, "scales": torch.float8_e4m3fn, "row_scale": True},
    "mxfp4": {"kind": Codes.E2M1},
    "fp8-block": {"kind": Codes.E4M3, "bits": 8, "group": 128, "scales": torch.float32},
    "fp8-channel": {"kind": Codes.E4M3, "bits": 8, "group": None, "row_scale": True},
}
every_format = pytest.mark.parametrize("name", FORMATS)


def random_weight(
    n,
    k,
    bits=4,
    kind=Codes.INTEGER,
    group=32,
    scales=torch.bfloat16,
    zeros=0,
    scattered=False,
    row_scale=False,
    offsets=False,
    one_sign=False,
):
    group = group or k
    groups = -(-k // group)
    codes = torch.randint(2**bits, (n, k), dtype=torch.uint8)
    return QuantWeight(
        codes=codes.masked_fill(codes & 0x7F == 0x7F, 0) if kind is Codes.E4M3 else codes,
        bits=bits,
        kind=kind,
        table=torch.randn(16).tanh() if kind is Codes.LOOKUP else standard_table(kind, bits),
        scales=(torch.rand(n, groups) + 0.1 if one_sign else torch.randn(n, groups)).half().to(scales),
        offsets=(4 * torch.randn(n, groups)).half().to(scales) if offsets else None,
        group_size=group,
        group_index=torch.randint(groups, (k,)) if scattered else None,
        zeros=torch.randint(-zeros, zeros, (n, groups), dtype=torch.int8) if zeros else None,
        row_scale=torch.rand(n) + 0.5 if row_scale else None,
    )


def assert_product(found, x, matrix, rounding):
    """Errors are measured against an output's typical size, since its actual size may cancel to nothing."""
    typical = x.norm(dim=1)[:, None] * matrix.norm(dim=1) / x.shape[1] ** 0.5
    errors = (found - x @ matrix.T) / typical
    assert errors.square().mean().sqrt() < rounding and errors.abs().max() < 5 * rounding


@every_format
@pytest.mark.parametrize(("rows", "n", "k"), [(1, 64, 384), (7, 37, 203), (134, 33, 96)])
def test_product_is_within_int8_rounding(ops, name, rows, n, k):
    weight, x, bias = random_weight(n, k, **FORMATS[name]), strided(rows, k), torch.randn(n)
    room = torch.full((rows, n + 4), 7.0)
    ops.linear(x, ops.pack(weight), bias, room[:, 2:-2])
    assert_product(room[:, 2:-2] - bias, x, weight.dequantize(), INT8_ROUNDING)
    assert (room[:, :2] == 7).all() and (room[:, -2:] == 7).all()


@pytest.mark.parametrize("name", [name for name in FORMATS if not name.startswith(("fp8", "lookup"))])
def test_the_largest_sums_are_exact(ops, name):
    weight = random_weight(32, 384, **FORMATS[name])
    extremes = torch.stack([weight.table.argmin(), weight.table.argmax()]).to(torch.uint8)
    weight = replace(weight, codes=extremes.repeat(16)[:, None].expand(32, 384))
    x = torch.stack([torch.ones(384), -torch.ones(384), torch.tensor([1.0, 1, -1, -1]).repeat(96)])
    wanted = x @ weight.dequantize().T
    assert_close(ops.linear(x, ops.pack(weight)), wanted, rtol=0, atol=1e-5 * float(wanted.abs().max()))


@every_format
def test_a_packed_weight_gives_its_rows_as_embeddings(ops, name):
    weight = random_weight(37, 203, **FORMATS[name])
    found = ops.embed_packed(torch.arange(40, dtype=torch.int32), ops.pack(weight), 2)
    wanted = weight.dequantize()
    rounding = INT8_ROUNDING if name.startswith(("fp8", "lookup")) else 1e-6
    assert (found[2:39] - wanted).norm() <= rounding * wanted.norm()
    assert not found[[0, 1, 39]].any()


@pytest.mark.parametrize(("size", "scale_bits"), [(1e-2, 16), (1e-7, 32), (1e6, 32)])
def test_float32_scales_take_16_bits_only_within_their_range(ops, size, scale_bits):
    weight, x = random_weight(32, 128, bits=6, group=16), torch.randn(3, 128)
    weight = replace(weight, scales=size * (1 + torch.rand(32, 8)))
    packed = ops.pack(weight)
    assert packed.nbytes == 32 * 128 * (6 + scale_bits // 16) // 8
    assert_product(ops.linear(x, packed), x, weight.dequantize(), INT8_ROUNDING)


@pytest.mark.parametrize("name", [*FORMATS, "dense"])
def test_a_row_does_not_depend_on_its_batch(ops, name):
    weight = ops.pack(random_weight(20, 128, **FORMATS[name]) if name in FORMATS else torch.randn(20, 128).bfloat16())
    x = torch.randn(131, 128)
    x[::3, 9] *= 50
    x[1::4, 77] *= 200
    together = ops.linear(x, weight)
    for rows in (slice(0, 1), slice(4, 6), slice(7, 10), slice(126, 131)):
        assert torch.equal(ops.linear(x[rows], weight), together[rows])


@pytest.mark.parametrize("name", [name for name in FORMATS if not name.startswith(("fp8", "lookup"))])
def test_outliers_do_not_coarsen_the_other_inputs(ops, name):
    weight, x = random_weight(37, 384, **FORMATS[name]), torch.randn(6, 384)
    outliers = torch.zeros(6, 384)
    outliers[:4, 5], outliers[1:3, 261], outliers[2:5, 6], outliers[5, 383] = 300, -1000, 100, 500
    found = ops.linear(x + outliers, ops.pack(weight)) - outliers @ weight.dequantize().T
    assert_product(found, x, weight.dequantize(), INT8_ROUNDING)


@pytest.mark.parametrize(
    ("name", "activation", "rows", "outputs"),
    [
        ("int4", Activation.SILU, 8, 128),
        ("nvfp4", Activation.GELU_TANH, 134, 192),
        ("int4", Activation.SILU, 9, 2 * 37),
        ("int4", ClampedSwiglu(alpha=1.702, limit=7), 9, 64),
    ],
)
def test_a_gate_gives_the_same_fused_as_apart(ops, name, activation, rows, outputs):
    weight, x, bias = ops.pack(random_weight(outputs, 96, **FORMATS[name])), strided(rows, 96), torch.randn(outputs)
    gate, up = ops.linear(x, weight, bias).chunk(2, 1)
    assert torch.equal(ops.gated_linear(x, weight, bias, activation), ops.activate(activation, gate, up))


def assert_same_in_one_run(ops, weight, monkeypatch):
    x = torch.randn(6, weight.shape[1])
    x[:, [5, 261]] = 100
    found = []
    for one_run in (False, True):
        monkeypatch.setattr(ops.processor, "prefers_one_run", one_run)
        packed = ops.pack(weight)
        found.append(torch.cat([ops.linear(x, packed), ops.linear(x[:1], packed)]))
    assert torch.equal(*found)


@pytest.mark.parametrize("name", ["int4-zeros", "int4-ten-bit-scales", "int8-channel", "nvfp4"])
def test_codes_in_one_run_give_the_same_as_in_streams(ops, name, monkeypatch):
    assert_same_in_one_run(ops, random_weight(37, 384, **FORMATS[name]), monkeypatch)


def test_a_weight_large_enough_for_non_temporal_reads_gives_the_same(ops, monkeypatch):
    assert_same_in_one_run(ops, random_weight(1024, 4096, one_sign=True), monkeypatch)


@pytest.mark.parametrize("name", ["int4", "int4-zeros", "int4-offsets"])
def test_winograds_sums_are_the_plain_ones_at_every_extreme(ops, name, monkeypatch):
    """With VNNI many rows go by Winograd's inner product, and a row alone does not."""
    monkeypatch.setattr(ops.processor, "prefers_winograd", True)
    weight = random_weight(37, 128, **FORMATS[name])
    weight.codes[:20] = 15 * torch.randint(2, (20, 128))
    weight.codes[0], weight.codes[1] = 0, 15
    packed, x = ops.pack(weight), torch.randn(15, 128)
    x[:8] = x[:8].sign()
    x[0], x[1] = 1, -1
    assert torch.equal(ops.linear(x, packed), torch.cat([ops.linear(row[None], packed) for row in x]))


def test_long_rows_give_the_same_in_smaller_chunks_as_alone(ops):
    weight, x = ops.pack(random_weight(8, 8192)), torch.randn(70, 8192)
    together = ops.linear(x, weight)
    for row in (0, 24, 69):
        assert torch.equal(ops.linear(x[row, None], weight)[0], together[row])


def test_outliers_that_most_rows_share_give_the_same_as_alone(ops):
    """A tile keeps the weights of such inputs, and inputs 256 apart take turns in one place."""
    weight, x = ops.pack(random_weight(20, 384, **FORMATS["int4-zeros"])), torch.randn(128, 384)
    x[:, [5, 100, 261]] = 100 + 10 * torch.randn(128, 3)
    together = ops.linear(x, weight)
    for row in (0, 77, 127):
        assert torch.equal(ops.linear(x[row, None], weight)[0], together[row])


@pytest.mark.parametrize("name", ["lookup", "int4"])
def test_of_too_many_outliers_the_largest_are_set_aside(ops, name):
    weight, x = ops.pack(random_weight(20, 384, **FORMATS[name])), torch.randn(5, 384)
    x[:, :64] *= 20
    x[:, 40] = 0
    outlier = torch.zeros(1, 384)
    outlier[0, 40] = 1e4
    rest = ops.linear(x, weight)
    errors = ops.linear(x + outlier, weight) - ops.linear(outlier, weight) - rest
    assert errors.norm() < INT8_ROUNDING * rest.norm()


@every_format
def test_non_finite_inputs_reach_their_row_and_no_other(ops, name):
    x = torch.randn(13, 128)
    x[0, 5], x[1, 127], x[2, 64], x[3] = torch.nan, torch.inf, -torch.inf, 0
    out = ops.linear(x, ops.pack(random_weight(16, 128, **FORMATS[name])))
    assert not out[:3].isfinite().any()
    assert (out[3] == 0).all() and out[4:].isfinite().all()


def test_non_finite_weights_reach_their_output(ops):
    fp8, head, x = random_weight(4, 128, **FORMATS["fp8-block"]), torch.randn(4, 128), torch.randn(1, 128)
    fp8.codes[1, 9], head[1, 9] = 0xFF, torch.inf
    for packed in (ops.pack(fp8), ops.pack_head(head, may_round=True)):
        assert ops.linear(x, packed).isfinite().tolist() == [[True, False, True, True]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "n", "k"), [(1, 16, 64), (5, 1, 3), (10, 37, 203), (99, 50, 17), (0, 4, 4)])
def test_dense_product_is_exact(ops, dtype, rows, n, k):
    weight, x, bias = strided(n, k).to(dtype), strided(rows, k), torch.randn(n)
    assert_close(ops.linear(x, ops.pack(weight), bias), x @ weight.float().T + bias, rtol=1e-5, atol=1e-4)


def test_the_head_is_rounded_only_when_allowed(ops):
    weight, x = torch.randn(250, 96).bfloat16(), torch.randn(3, 96)
    rounded, kept = ops.pack_head(weight, may_round=True), ops.pack_head(weight, may_round=False)
    assert rounded.nbytes < 0.55 * kept.nbytes
    assert_product(ops.linear(x, rounded), x, weight.float(), INT8_ROUNDING)
    assert_product(ops.linear(x, kept), x, weight.float(), 1e-6)


def test_an_outlier_among_the_heads_inputs_costs_little(ops):
    weight, x = torch.randn(64, 32), torch.randn(8, 32)
    weight[:, 5], x[:, 5] = 0, 50  # rounded as they are, the other inputs would be off by 0.11
    errors = ops.linear(x, ops.pack_head(weight, may_round=True)) - x @ weight.T
    assert errors.std() / 32**0.5 < 0.07


@pytest.mark.parametrize("name", ["int4", "int4-zeros", "int8-channel", "lookup", "nvfp4", "mxfp4", "fp8-channel"])
def test_packed_weights_stay_near_their_stored_size(name):
    weight = random_weight(256, 1024, **FORMATS[name])
    stored = weight.codes.numel() * weight.bits / 8 + weight.scales.nbytes
    assert NativeOps(torch.float32, 1).pack(weight).nbytes <= 1.15 * stored


def test_operands_that_c_would_misread_are_refused():
    ops = NativeOps(torch.float32, 1)
    weight = ops.pack(torch.randn(8, 32))
    for x in (torch.randn(2, 31), torch.randn(2, 32).half(), torch.randn(32, 2).T, torch.empty(2, 32, device="meta")):
        with pytest.raises(ValueError, match=r"expected torch.float32 \[2, 32\]"):
            ops.linear(x, weight)
