import pytest
import torch

from quantserve_kernels.activations import Activation, ClampedSwiglu
from quantserve_kernels.cuda import TritonOps, rowwise
from tests.support.gpu_checks import assert_near, strided


@pytest.mark.parametrize("shape", [(1100,), (11, 96)])
def test_rms_norm_also_in_place(each_ops, reference, shape):
    ops, x = each_ops, strided(each_ops, 3, *shape)
    weight = torch.randn(shape[-1], device=ops.device)
    expected = reference.rms_norm(x, weight, 0.1)
    assert_near(ops.rms_norm(x, weight, 0.1), expected)
    ops.rms_norm(x, weight, 0.1, out=x)
    assert_near(x, expected)


def test_rms_norm_with_a_weight_for_each_head_into_float32(ops, reference):
    x, weight = strided(ops, 2, 11, 96), torch.randn(11, 100, device=ops.device)[:, :96]
    out = ops.empty(2, 11 * 96, torch.float32).view(x.shape)
    assert_near(ops.rms_norm(x, weight, 0.1, out), reference.rms_norm(x, weight, 0.1), 1e-5)


def test_scale_rows_rounds_only_the_result(ops):
    x, factors = strided(ops, 3, 40), torch.randn(3, 2, device=ops.device)[:, :1]
    expected = (x.float() * factors).to(ops.dtype)
    ops.scale_rows(x, factors)
    assert torch.equal(x, expected)


def test_layer_norm_of_sum(each_ops, reference):
    ops, x, addend = each_ops, strided(each_ops, 3, 200), strided(each_ops, 3, 200).add_(3)
    operands = x, addend, *torch.randn(2, 200, device=ops.device), 0.1
    assert_near(ops.layer_norm_of_sum(*operands), reference.layer_norm_of_sum(*operands))


def test_add_rms_norm(each_ops, reference):
    ops, x, residual = each_ops, strided(each_ops, 3, 200), strided(each_ops, 3, 200)
    weight, total = torch.randn(200, device=ops.device), x + residual
    assert_near(ops.add_rms_norm(x, residual, weight, 1e-5), reference.rms_norm(total, weight, 1e-5))
    assert torch.equal(residual, total)


@pytest.mark.parametrize("activation", Activation)
def test_activations(each_ops, reference, activation):
    x = strided(each_ops, 2, 1030).mul_(4)
    for times in (strided(each_ops, 2, 1030), None):
        assert_near(each_ops.activate(activation, x, times), reference.activate(activation, x, times))


def test_clamped_swiglu(each_ops, reference):
    activation = ClampedSwiglu(alpha=1.702, limit=3)
    x, times = (strided(each_ops, 2, 1030).mul_(4) for _ in range(2))
    assert_near(each_ops.activate(activation, x, times), reference.activate(activation, x, times))


@pytest.mark.parametrize("activation", [Activation.RELU_SQUARED, ClampedSwiglu(alpha=1.702, limit=7)], ids=str)
def test_clamping_does_not_hide_nan(device, activation):
    ops = TritonOps(device, torch.float16)
    x, times = strided(ops, 1, 3), strided(ops, 1, 3)
    x[0, 0] = times[0, 1] = torch.nan
    assert ops.activate(activation, x, times).isnan().tolist() == [[True, True, False]]


@pytest.mark.parametrize("activation", [Activation.GELU, Activation.GELU_TANH])
def test_the_two_gelus_are_told_apart(ops, reference, activation):
    x, out = strided(ops, 2, 100).mul_(2), ops.empty(2, 100, torch.float32)
    rowwise.activate(ops.gpu, activation, x, None, out)
    assert_near(out, reference.activate(activation, x), 1e-5)


@pytest.mark.parametrize("size", [2, 32, 8192])
def test_hadamard(ops, reference, size):
    x = strided(ops, 2, 2 * size)
    assert_near(ops.hadamard(x, size), reference.hadamard(x, size))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int8])
def test_embed_gives_zeros_outside_the_table(ops, reference, dtype):
    table = (30 * torch.randn(5, 1030, device=ops.device)).clamp(-127, 127).to(dtype)
    row_scale = torch.rand(5, device=ops.device) if dtype == torch.int8 else None
    ids = torch.tensor([9, 10, 14, 15, 12], dtype=torch.int32, device=ops.device)
    assert torch.equal(ops.embed(ids, table, 10, row_scale), reference.embed(ids, table, 10, row_scale).to(ops.dtype))
