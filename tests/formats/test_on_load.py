"""`--quantization` on an unquantized checkpoint."""

import random
from pathlib import Path

import pytest
import torch

from quantserve.checkpoint import open_checkpoint
from quantserve.errors import CheckpointError
from quantserve.formats import check_quantization, describe_weight
from quantserve.formats.on_load import SCHEMES, decode
from tests.support.checkpoints import save
from tests.support.weights import assert_rectangles_match, load_whole

TINY = Path(__file__).parents[1] / "fixtures" / "tiny"


def tiny(name):
    return open_checkpoint(str(TINY / name))


def rounded(folder, matrix, scheme):
    save(folder, {}, {"m.weight": matrix})
    return describe_weight(open_checkpoint(str(folder)), "m", tuple(matrix.shape), scheme)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("shape", [(70, 256), (70, 300), (131, 77), (9, 20)])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_shard_equals_that_part_of_the_whole(scheme, shape, tmp_path, monkeypatch):
    weight = rounded(tmp_path, normal(*shape).bfloat16(), scheme)
    whole = load_whole(weight)
    monkeypatch.setattr(decode, "_CHUNK_ELEMENTS", 2000)
    assert_rectangles_match(weight, whole, random.Random(0))


# Plain rounding to the largest magnitude gives int4 an error of 0.097, and one grid with a fitted scale 0.085.
@pytest.mark.parametrize(
    ("scheme", "bound"), [("int4", 0.084), ("nf4", 0.093), ("fp4", 0.123), ("int8", 0.009), ("fp8", 0.027)]
)
@pytest.mark.parametrize("size", [1e-7, 1, 1e6])
def test_the_error_is_small_at_any_magnitude(scheme, bound, size, tmp_path):
    matrix = normal(64, 1024) * size
    matrix[3] = 0
    whole = load_whole(rounded(tmp_path, matrix, scheme))
    assert (whole - matrix).norm() / matrix.norm() < bound
    assert not whole[3].any()


@pytest.mark.parametrize("largest", [7, 8])
def test_int4_finds_the_grid_of_weights_that_were_trained_on_one(largest, tmp_path):
    levels = normal(16, 128).mul(3).round().clamp(-7, 7)
    levels[:, ::32] = -largest
    assert torch.equal(load_whole(rounded(tmp_path, levels / 64, "int4")), levels / 64)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_int4_is_the_same_without_the_native_kernel(dtype, tmp_path, monkeypatch):
    weight = rounded(tmp_path, normal(70, 300).to(dtype), "int4")
    native = load_whole(weight)
    monkeypatch.setattr(decode, "native", None)
    assert torch.equal(load_whole(weight), native)


def test_int4_is_symmetric_in_groups_of_32_with_16_bit_scales(tmp_path):
    stored = rounded(tmp_path, normal(8, 128), "int4")
    weight = stored.load(range(8), range(128))
    assert (weight.bits, weight.group_size, weight.zeros, weight.scales.element_size()) == (4, 32, None, 2)
    assert stored.resident_bits == 4.5


@pytest.mark.parametrize("scheme", ["nf4", "fp4"])
def test_lookup_schemes_equal_what_bitsandbytes_wrote(scheme):
    for module, shape in [("model.layers.0.mlp.down_proj", (128, 384)), ("model.layers.1.self_attn.k_proj", (64, 128))]:
        ours = load_whole(describe_weight(tiny("base"), module, shape, scheme))
        theirs = load_whole(describe_weight(tiny(f"bnb-{scheme}"), module, shape))
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_non_finite_weight_is_not_rounded_out_of_sight(scheme, value, tmp_path):
    matrix = normal(8, 128)
    matrix[2, 70] = value
    with pytest.raises(CheckpointError, match="NaN or infinity"):
        load_whole(rounded(tmp_path, matrix, scheme))


@pytest.mark.parametrize(
    ("name", "flag", "scheme"),
    [
        ("base", "int4", "int4"),
        ("base", "FP8", "fp8"),
        ("base", "bitsandbytes", "nf4"),
        ("gptq-4bit", "gptq_marlin", None),
        ("gptq-4bit", "int4", None),
        ("awq-gemm", "AWQ", None),
        ("bnb-nf4-mixed", "bitsandbytes", None),
        ("bnb-nf4-mixed", "nf4", None),
        ("ct-fp8-dynamic", "compressed-tensors", None),
        ("ct-fp8-dynamic", "fp8", None),
        ("modelopt-nvfp4", "modelopt", None),
        ("modelopt-nvfp4", "modelopt_fp4", None),
    ],
)
def test_a_flag_rounds_a_float_checkpoint_or_agrees_with_a_quantized_one(name, flag, scheme):
    assert check_quantization(tiny(name), flag) == (scheme, [], [])


@pytest.mark.parametrize(
    ("name", "flag", "held"),
    [
        ("gptq-4bit", "awq", "gptq"),
        ("gptq-4bit", "int8", "int4"),
        ("bnb-int8", "fp4", "int8"),
        ("ct-w4a16", "bitsandbytes", "compressed-tensors"),
        ("fp8-block", "modelopt", "fp8"),
        ("gptq-4bit", "gguf", "gptq"),
        ("base", "gptq", "not quantized"),
        ("base", "int5", "int4, int8"),
    ],
)
def test_a_flag_that_contradicts_the_checkpoint_names_both(name, flag, held):
    scheme, (problem,), _ = check_quantization(tiny(name), flag)
    assert scheme is None
    assert f"--quantization {flag}" in problem.message and held in problem.message.replace(str(TINY / name), "")
