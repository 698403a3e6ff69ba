"""Shapes that the fixtures lack: short last groups, partial blocks, odd widths, and every bit width."""

import random

import pytest
import torch

from quantserve.checkpoint import open_checkpoint
from quantserve.errors import CheckpointError
from quantserve.formats import check_quantization, describe_weight
from tests.support import encoders as e
from tests.support.checkpoints import encode, save, write_sparse
from tests.support.weights import assert_rectangles_match, load_whole

MODULE = "model.layers.0.mlp.down_proj"
CASES = {
    **{f"{name}-regular": (format, (136, 384)) for name, format in e.FORMATS.items()},
    **{f"{name}-short-group": (format, (136, 304)) for name, format in e.FORMATS.items()},
    **{
        f"gptq-{bits}-bits-v{version}": (e.gptq(bits, 32, False, version=version), (72, 200))
        for bits in (2, 3, 4, 8)
        for version in (1, 2)
    },
    **{f"ct-{bits}-bits": (e.ct_packed(bits, 32, symmetric=bits % 3 == 0), (37, 203)) for bits in range(2, 9)},
    "gptq-8-bits-symmetric": (e.gptq(8, 32), (64, 128)),
    "gptq-one-group": (e.gptq(group=-1), (64, 200)),
    "gptq-square": (e.gptq(group=16), (128, 128)),
    "awq-square": (e.awq(16), (128, 128)),
    "ct-act-order": (e.ct_packed(4, 32, act_order=True), (40, 208)),
    "ct-w8a8-asymmetric": (e.ct_w8a8(symmetric=False), (37, 203)),
    "ct-fp8-oblong-blocks": (e.fp8((32, 64), "compressed-tensors"), (70, 200)),
    "fp8-one-scale": (e.fp8(None), (37, 203)),
    "bnb-odd": (e.bnb_nf4(double=True), (137, 203)),
    "bnb-blocks-of-128": (e.bnb_nf4(block=128), (33, 192)),
    "bnb-narrower-than-a-block": (e.bnb_nf4(), (33, 24)),
    "wide-rows": (None, (5, 20000)),
}


@pytest.mark.parametrize("case", CASES)
def test_any_rectangle_equals_the_truth(case, tmp_path):
    format, shape = CASES[case]
    torch.manual_seed(0)
    matrix = torch.randn(shape) * torch.randn(shape[0], 1).exp() * (0.5 * torch.randn(shape[1])).exp()
    matrix[0], matrix[-1] = matrix[0].abs(), -matrix[-1].abs()  # zero points at both ends of their range
    stored, truth, settings = encode({f"{MODULE}.weight": matrix}, format)
    save(tmp_path, {"quantization_config": settings}, stored, shards=min(2, len(stored)))

    checkpoint = open_checkpoint(str(tmp_path))
    assert check_quantization(checkpoint, None) == (None, [], [])
    weight = describe_weight(checkpoint, MODULE, shape)
    assert weight.tensors == set(stored)
    assert weight.bits_per_weight == 8 * sum(tensor.nbytes for tensor in stored.values()) / matrix.numel()
    whole = load_whole(weight)
    torch.testing.assert_close(whole, truth[f"{MODULE}.weight"], rtol=1e-5, atol=1e-7)
    assert_rectangles_match(weight, whole, random.Random(case))


@pytest.mark.parametrize("bad", [range(0, 8, 2), range(8, 0, -1), range(-1, 8), range(8, 4), range(300, 305)], ids=str)
@pytest.mark.parametrize("name", [*e.FORMATS, "dense", "int4", "nf4"])
def test_a_range_with_a_step_or_out_of_bounds_is_refused(name, bad, tmp_path):
    shape = (136, 304)  # the last word and the last group of a row are padded
    stored, _, settings = encode({f"{MODULE}.weight": torch.randn(shape)}, e.FORMATS.get(name))
    save(tmp_path, {"quantization_config": settings}, stored)
    scheme = name if name in ("int4", "nf4") else None
    weight = describe_weight(open_checkpoint(str(tmp_path)), MODULE, shape, scheme)
    for rows, columns in [(bad, range(8)), (range(8), bad)]:
        with pytest.raises(IndexError, match="consecutive indices"):
            weight.load(rows, columns)


def test_a_group_size_that_the_shapes_leave_open_is_not_guessed(tmp_path):
    stored, _, settings = encode({f"{MODULE}.weight": torch.randn(8, 192)}, e.awq(128))
    save(tmp_path, {"quantization_config": settings | {"group_size": None}}, stored)
    with pytest.raises(CheckpointError, match="group_size"):
        describe_weight(open_checkpoint(str(tmp_path)), MODULE, (8, 192))


@pytest.mark.parametrize("name", e.FORMATS)
def test_a_70b_matrix_stays_near_its_stored_size(name, tmp_path):
    shape = (8192, 29568)
    write_sparse(tmp_path, {}, {f"{MODULE}.weight": shape}, name)
    weight = describe_weight(open_checkpoint(str(tmp_path)), MODULE, shape)
    assert 4 < weight.bits_per_weight < 8.1
    assert 0.99 < weight.resident_bits / weight.bits_per_weight < 1.15
