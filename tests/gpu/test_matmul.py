from dataclasses import replace

import pytest
import torch

from quantserve_kernels.cuda import TritonOps, matmul, vendor
from quantserve_kernels.cuda.packing import FORMS, kernel_input
from quantserve_kernels.cuda.truth import Truth
from quantserve_kernels.ops import Declined, Unusable
from quantserve_kernels.weight import Codes
from tests.support.gpu_checks import assert_near, strided
from tests.support.gpu_inputs import BLOCK_SCHEMES, KINDS, ODD_WIDTHS, SCHEMES, Scheme, act_order, random_weight

EVERY_SCHEME = SCHEMES | BLOCK_SCHEMES


def product(x, weight, bias=0):
    return x.float() @ weight.to(x.device).dequantize().t() + bias


def test_the_schemes_cover_every_form(ops):
    assert {ops.pack(random_weight(scheme, 16, 256)).form for scheme in EVERY_SCHEME.values()} == set(FORMS)


@pytest.mark.parametrize("name", EVERY_SCHEME)
def test_every_code_decodes_exactly(each_ops, name):
    weight = random_weight(EVERY_SCHEME[name], 48, 256)
    powers = torch.randint(-3, 3, weight.scales.shape).float().exp2()
    weight = replace(weight, scales=powers, row_scale=None, table=weight.table.to(each_ops.dtype).float())
    if weight.offsets is not None:
        weight = replace(weight, offsets=powers * torch.randint(-100, 100, powers.shape))
    dense = matmul.dequantize(each_ops.gpu, each_ops.pack(weight), 0, 48)
    assert torch.equal(dense.float().cpu(), weight.dequantize())


def test_an_offset_that_cancels_its_codes_is_finer_than_bfloat16(ops):
    weight = random_weight(BLOCK_SCHEMES["q5_k"], 16, 128)
    scales = weight.scales.float()
    weight = replace(weight, codes=weight.codes % 2, offsets=15.7 * scales, row_scale=None)
    dense = matmul.dequantize(ops.gpu, ops.pack(weight), 0, 16)
    assert (dense.float().cpu() - weight.dequantize()).abs().max() < 2**-6  # bfloat16 steps by 2 ** -3 at 16


@pytest.mark.parametrize("columns", [32, 64], ids=["one group", "two groups"])
def test_an_offset_counts_where_the_scale_is_zero(ops, columns):
    weight = random_weight(replace(BLOCK_SCHEMES["int8-offsets"], activations=torch.int8), 16, columns)
    weight, x = replace(weight, scales=torch.zeros_like(weight.scales)), strided(ops, 2, columns)
    packed = ops.pack(weight)
    assert_near(ops.linear(x, packed), product(x, weight))
    assert not vendor.takes_8_bit_activations(ops.gpu, packed)  # which would multiply by the codes alone


def test_the_truth_keeps_its_rows_offsets():
    weight = random_weight(BLOCK_SCHEMES["q4_k"], 300, 32)
    truth = Truth.of(weight)
    assert torch.equal(truth.weight.dequantize(), weight.dequantize()[truth.outputs])


@pytest.mark.parametrize("name", ["q2_k", "q5_k", "q6_k"])
def test_blocks_that_a_shard_cuts(ops, name):
    weight, x = random_weight(BLOCK_SCHEMES[name], 23, 192), strided(ops, 2, 184)
    weight = replace(weight, codes=weight.codes[:, 8:], group_index=weight.column_groups()[8:])
    assert_near(ops.linear(x, ops.pack(weight)), product(x, weight))


@pytest.mark.parametrize("scheme", [*BLOCK_SCHEMES.values(), Scheme(Codes.INTEGER, 8, 32)])
def test_a_block_takes_what_the_plan_counts(ops, scheme):
    packed = ops.pack(random_weight(scheme, 16, 256))
    group_bits = 32 if scheme.offsets or scheme.zeros else 16
    assert packed.nbytes - packed.row_scale.nbytes == 16 * 256 * (scheme.bits + group_bits / scheme.group_size) / 8


@pytest.mark.parametrize("name", SCHEMES)
def test_ragged_edges_with_a_bias_into_a_slice(each_ops, name):
    ops, weight = each_ops, random_weight(SCHEMES[name], 135, 304)
    x, bias = strided(ops, 3, 304), torch.randn(135, device=ops.device)
    out = ops.empty(4, 160)
    assert_near(ops.linear(x, ops.pack(weight), bias, out[:3, 9:144]), product(x, weight, bias))
    assert out[3].isnan().all() and out[:, :9].isnan().all() and out[:, 144:].isnan().all()


def assert_every_tile_agrees(ops, weight, rows, splits):
    packed, x = ops.pack(weight), strided(ops, rows, weight.shape[1])
    expected = product(x, weight)
    for tile in matmul.tiles(ops.gpu, packed.form):
        first, again = (ops.empty(rows, weight.shape[0]) for _ in range(2))
        for out in first, again:
            ops.methods.fused(tile, splits).run(x, packed, None, out)
        assert_near(first, expected)
        assert torch.equal(first, again)


@pytest.mark.parametrize("splits", [1, 5])
def test_every_tile_agrees_and_repeats(ops, splits):
    assert_every_tile_agrees(ops, random_weight(SCHEMES["int4"], 32, 640), 19, splits)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*SCHEMES, "q4_k", "q6_k"])
def test_no_race_shows_when_the_gpu_is_full(ops, name):
    weight = random_weight(EVERY_SCHEME[name], 4096, 8192, ops.device)
    for rows, splits in (1, 16), (16, 8), (100, 3), (1000, 1):
        assert_every_tile_agrees(ops, weight, rows, splits)


@pytest.mark.parametrize(
    ("scheme", "columns"),
    [
        (Scheme(Codes.INTEGER, 4, 128, zeros=True), 300),  # a short last group, and rows that are not aligned
        (Scheme(Codes.INTEGER, 4, None, zeros=True), 77),
        (Scheme(Codes.INTEGER, 4, 96), 288),
        (Scheme(Codes.INTEGER, 4, 256), 512),
        (Scheme(Codes.INTEGER, 8, 32, zeros=True), 160),
        (Scheme(Codes.INTEGER, 6, 32, offsets=True), 160),  # no form has it, so it is widened
        (Scheme(Codes.LOOKUP, 4, 8), 72),  # blocks that straddled rows
        (Scheme(Codes.E2M1, 4, 32), 160),
        (Scheme(Codes.E4M3, 8, 128), 320),
    ],
)
def test_any_group_size_and_width(each_ops, scheme, columns):
    ops, weight = each_ops, random_weight(scheme, 16, columns)
    x = strided(ops, 2, columns)
    assert_near(ops.linear(x, ops.pack(weight)), product(x, weight))


@pytest.mark.parametrize(("name", "columns"), ODD_WIDTHS)
def test_real_widths_that_are_not_whole_steps(ops, name, columns):
    weight, x = random_weight(KINDS[name], 16, columns), strided(ops, 2, columns)
    assert_near(ops.linear(x, ops.pack(weight)), product(x, weight))


@pytest.mark.parametrize("columns", [384, 200])
def test_act_order_whole_and_sharded(ops, columns):
    weight = act_order(random_weight(SCHEMES["int4"], 16, 384), columns)
    x = strided(ops, 2, columns)
    assert_near(ops.linear(x, ops.pack(weight)), product(x, weight))


@pytest.mark.parametrize("name", ["q4_k", "q6_k", "nf4", "act-order"])
def test_rows_are_looked_up_in_a_packed_weight(each_ops, name):
    ops, weight = each_ops, random_weight(EVERY_SCHEME.get(name, SCHEMES["int4"]), 23, 288)
    weight = act_order(weight, 200) if name == "act-order" else weight
    ids = torch.arange(27, dtype=torch.int32, device=ops.device).flip(0)
    found = ops.embed_packed(ids, ops.pack(weight), 2).flip(0).cpu()
    assert_near(found[2:25], weight.dequantize())
    assert not found[:2].any() and not found[25:].any()


def test_scales_beyond_float16(each_ops):
    ops, weight = each_ops, random_weight(SCHEMES["nvfp4"], 16, 128)
    sizes = torch.tensor([1e-12, 1e12, 0, 1] * 4)
    weight = replace(weight, scales=weight.scales * sizes[:, None], row_scale=weight.row_scale / sizes.clamp(min=1e-12))
    x = strided(ops, 2, 128)
    assert_near(ops.linear(x, ops.pack(weight)), product(x, weight))


@pytest.mark.parametrize(("capability", "rows"), [(75, 2), (80, 64)])
def test_the_layout_and_tiles_of_other_chips(ops, capability, rows):
    ops = TritonOps(ops.device, torch.float16, replace(ops.gpu, capability=capability))
    for name in "nvfp4", "nf4", "w8a8":
        weight, x = random_weight(SCHEMES[name], 32, 512), strided(ops, rows, 512)
        packed = ops.pack(weight)
        for method in ops.methods.candidates(packed, rows):
            out = ops.empty(rows, 32)
            method.run(x, packed, None, out)
            assert_near(out, product(x, weight), 0.03 if method.rounds_inputs else None)


@pytest.mark.parametrize("name", ["q5_k", "q6_k"])
def test_high_bits_in_the_layout_of_other_chips(ops, name):
    ops = TritonOps(ops.device, torch.float16, replace(ops.gpu, capability=80))
    weight, x = random_weight(BLOCK_SCHEMES[name], 16, 256), strided(ops, 2, 256)
    assert_near(ops.linear(x, ops.pack(weight)), product(x, weight))


def test_dequantizing_in_pieces(ops, monkeypatch):
    monkeypatch.setattr(vendor, "_MOST_DEQUANTIZED", 256 * 144)
    weight, x, bias = random_weight(SCHEMES["nf4"], 300, 144), strided(ops, 5, 144), torch.randn(300, device=ops.device)
    for out in ops.empty(5, 300), ops.empty(5, 300, torch.float32):
        vendor.dequantized(ops.gpu, x, ops.pack(weight), bias, out)
        assert_near(out, product(x, weight, bias))


@pytest.mark.parametrize(("name", "largest"), [("w8a8", 127), ("fp8", 448)])
@pytest.mark.parametrize("outputs", [48, 41])
def test_8_bit_activations_are_rounded_row_by_row(ops, name, largest, outputs):
    dtype = SCHEMES[name].activations
    weight = random_weight(SCHEMES[name], outputs, 272)
    packed, x, bias = ops.pack(weight), strided(ops, 3, 272), torch.randn(outputs, device=ops.device)
    if not vendor.takes_8_bit_activations(ops.gpu, packed):
        pytest.skip(f"{ops.gpu.name} has no fp8")
    wide = x.float().cpu()  # a GPU's torch divides by multiplying, which rounds differently
    scale = wide.abs().amax(1, keepdim=True) / largest
    scaled = wide / scale
    rounded = scaled.round().clamp(-128, 127) if dtype == torch.int8 else scaled.clamp(-448, 448).to(dtype).float()
    out = ops.empty(3, outputs)
    vendor.eight_bit(ops.gpu, kernel_input(ops.gpu, x, packed), packed, bias, out)
    assert_near(out, product((rounded * scale).to(ops.device), weight, bias), 1e-2)


def test_float32_activations_are_refused(device):
    with pytest.raises(Unusable, match=r"--dtype float32.*--kernels reference"):
        TritonOps(device, torch.float32)


def test_dense_weights_and_float32_results(ops, device):
    x, bias, quantized = strided(ops, 3, 128), torch.randn(24, device=device), random_weight(SCHEMES["int4"], 24, 128)
    for weight in quantized, quantized.dequantize():
        for out in ops.empty(3, 40)[:, 8:32], ops.empty(3, 24, torch.float32):
            assert_near(ops.linear(x, ops.pack(weight), bias, out), product(x, quantized, bias))
            assert_near(ops.linear(x, ops.pack(weight), None, out), product(x, quantized))


@pytest.mark.parametrize(
    ("scheme", "stored_bits"),
    [
        (SCHEMES["int4"], 4 + 16 / 128),
        (SCHEMES["int4-g32"], 4 + 16 / 32),
        (Scheme(Codes.INTEGER, 4, 32, zeros=True), 4 + 20 / 32),
        (Scheme(Codes.INTEGER, 4, None), 4),
        (SCHEMES["nf4"], 4 + 8 / 64),
        (SCHEMES["nvfp4"], 4 + 8 / 16),
        (Scheme(Codes.E2M1, 4, 32), 4 + 8 / 32),
        (SCHEMES["w8a8"], 8),
        (Scheme(Codes.E4M3, 8, 128), 8),
    ],
)
def test_the_packing_is_about_as_small_as_the_checkpoint(ops, scheme, stored_bits):
    assert ops.pack(random_weight(scheme, 64, 2048)).nbytes <= 1.15 * 64 * 2048 * stored_bits / 8


def test_an_unknown_form_is_declined(ops):
    with pytest.raises(Declined, match="8-bit lookup"):
        ops.pack(random_weight(Scheme(Codes.LOOKUP, 8, 32), 16, 32))
