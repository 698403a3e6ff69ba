"""Block FP8 and NVFP4 on their own tensor cores."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from quantserve_kernels.cuda import TritonOps, block_fp8, nvfp4
from quantserve_kernels.cuda.gpu import INTERPRETED, ceil_div
from quantserve_kernels.weight import Codes, standard_table
from tests.support.gpu_checks import assert_near, strided
from tests.support.gpu_inputs import KINDS, SCHEMES, random_fp8_blocks, random_nvfp4, random_weight


def as_chip(ops, capability):
    """A real GPU can only be itself."""
    if not INTERPRETED and ops.gpu.capability != capability:
        pytest.skip(f"{ops.gpu.name} is not sm_{capability}")
    return TritonOps(ops.device, ops.dtype, replace(ops.gpu, capability=capability))


@pytest.mark.parametrize("capability", [89, 90])
def test_block_fp8_rounds_inputs_by_groups_of_128(each_ops, capability):
    ops, weight = as_chip(each_ops, capability), random_fp8_blocks(41, 384)
    x, bias, out = strided(ops, 3, 384), torch.randn(41, device=ops.device), ops.empty(4, 48)
    x[:, 128:256] *= 100
    groups = x.float().cpu().unflatten(1, (3, 128))
    scale = groups.abs().amax(2, keepdim=True) / 448
    rounded = ((groups / scale).to(torch.float8_e4m3fn).float() * scale).flatten(1)
    block_fp8.multiply(ops.gpu, x, ops.pack(weight), bias, out[:3, :41])
    assert_near(out[:3, :41].cpu(), rounded @ weight.dequantize().t() + bias.cpu())
    assert out[3].isnan().all() and out[:, 41:].isnan().all()


def torchs_to_blocked():
    """Its module cannot be imported without torch's test harness."""
    source = (Path(torch.__file__).parent / "testing" / "_internal" / "common_quantized.py").read_text()
    names = {"torch": torch, "ceil_div": ceil_div}
    exec(re.search(r"^def to_blocked.*?\n(?=\S)", source, re.MULTILINE | re.DOTALL)[0], names)
    return names["to_blocked"]


@pytest.fixture
def fp4_on_a_cpu(monkeypatch):
    """torch's own rules for the operands, and its own layout of the scales, around a plain product."""
    if not INTERPRETED:
        return
    to_blocked, scaled_mm = torchs_to_blocked(), torch._scaled_mm

    def dequantize(codes, scales):
        codes = codes.view(torch.uint8)
        values = standard_table(Codes.E2M1, 4)[torch.stack([codes & 15, codes >> 4], -1).flatten(1).long()]
        places = torch.arange(len(scales)).view(-1, values.shape[1] // 16)
        plain = torch.empty(len(scales)).index_copy(0, to_blocked(places), scales.float()).view(places.shape)
        assert not plain[len(values) :].any()
        return values * plain[: len(values)].repeat_interleave(16, 1)

    def multiply(a, b, a_scales, b_scales, out_dtype):
        on_meta = (
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in (a, b, a_scales, b_scales)
        )
        expected = scaled_mm(*on_meta, out_dtype=out_dtype)
        return (dequantize(a, a_scales) @ dequantize(b.t(), b_scales).t()).to(out_dtype).view(expected.shape)

    monkeypatch.setattr(torch, "_scaled_mm", multiply)


@pytest.mark.parametrize("capability", [100] if INTERPRETED else [100, 120])
def test_two_fp4_numbers_hold_an_input_to_a_hundredth(each_ops, fp4_on_a_cpu, capability):
    """FP8 is 0.026 off. One row has an outlier."""
    ops, weight = as_chip(each_ops, capability), random_nvfp4(135, 208)
    x, bias, out = strided(ops, 3, 208), torch.randn(135, device=ops.device), ops.empty(3, 135, torch.float32)
    x[1, 5] = 300
    nvfp4.multiply(ops.gpu, x, ops.pack(weight), bias, out)
    expected = x.float().cpu() @ weight.dequantize().t()
    assert (((out - bias).cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.015


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, under the interpreter
@pytest.mark.parametrize("name", ["w8a8", "fp8", "fp8-block", "nvfp4"])
def test_rounding_does_not_hide_nan(ops, name, request):
    make = {"fp8-block": random_fp8_blocks, "nvfp4": random_nvfp4}.get(name)
    if name == "nvfp4":
        ops = as_chip(ops, 100)
        request.getfixturevalue("fp4_on_a_cpu")
    packed, x, out = (
        ops.pack(make(16, 256) if make else random_weight(SCHEMES[name], 16, 256)),
        strided(ops, 2, 256),
        ops.empty(2, 16),
    )
    x[0, 200] = torch.nan
    ops.methods.candidates(packed, 4096)[-1].run(x, packed, None, out)
    assert out[0].isnan().all() and out[1].isfinite().all()


@pytest.mark.parametrize(
    ("capability", "expected"), [(86, [None, None]), (89, ["8-bit", None]), (120, ["8-bit", "4-bit"])]
)
def test_they_are_tried_where_the_chip_has_them_and_never_first(ops, capability, expected):
    ops = TritonOps(ops.device, ops.dtype, replace(ops.gpu, capability=capability))
    not_meant_for_it = [random_weight(KINDS[name], 16, 256) for name in ("fp8-block", "mxfp4")]
    weights = random_fp8_blocks(16, 256), random_nvfp4(16, 256), *not_meant_for_it
    for weight, name in zip(weights, [*expected, None, None], strict=True):
        first, *others = ops.methods.candidates(ops.pack(weight), 2048)
        assert not first.rounds_inputs
        assert [each.name for each in others if each.rounds_inputs] == ([f"{name} activations"] if name else [])
