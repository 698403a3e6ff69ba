from dataclasses import replace

import pytest
import torch

from quantserve_kernels.cuda import TritonOps
from tests.support.gpu_checks import assert_near, strided
from tests.support.gpu_inputs import make_batch

# New tokens, the slot read, and the slots that the last tokens write.
DECODING = [(1, 0, [0]), (1, -1, [-1]), (3, 2, [1, 2, 3]), (1, -1, [4])]
MIXED = [(70, 1, [1]), (1, 0, [0]), (12, -1, [2, 3, 4]), (2, 5, [5]), (9, 6, [-1])]


def batch_of(sequences, device):
    writes = [slot for count, _, kept in sequences for slot in [-1] * (count - len(kept)) + kept]
    return make_batch([(count, count) for count, _, _ in sequences], device, [s[1] for s in sequences], writes)


def assert_same_with_state(ops, reference, op, inputs, states, batch, *extras):
    expected_states = states.clone()
    expected = getattr(reference, op)(*inputs, expected_states, batch, *extras)
    assert_near(getattr(ops, op)(*inputs, states, batch, *extras), expected)
    in_chunks = op != "causal_conv" and batch.longest_query > 8  # whose products have 11-bit operands
    assert_near(states, expected_states, 5e-3 if in_chunks else 1e-4)


@pytest.mark.parametrize("sequences", [DECODING, MIXED])
@pytest.mark.parametrize(("width", "has_bias"), [(2, False), (4, True)])
def test_causal_conv(ops, reference, sequences, width, has_bias):
    bias = torch.randn(80, device=ops.device) if has_bias else None
    batch = batch_of(sequences, ops.device)
    inputs = strided(ops, len(batch.slots), 80), torch.randn(80, width, device=ops.device)
    states = torch.randn(7, width - 1, 80, device=ops.device)
    assert_same_with_state(ops, reference, "causal_conv", inputs, states, batch, bias)


def assert_delta_rule(ops, reference, sequences, key_heads, heads, key_dim, value_dim, alike=False):
    batch = batch_of(sequences, ops.device)
    qkv, a, b = (strided(ops, len(batch.slots), n) for n in (2 * key_heads * key_dim + heads * value_dim, heads, heads))
    a_log, dt_bias = torch.linspace(-4, 2.5, heads, device=ops.device), torch.randn(heads, device=ops.device)
    if alike:  # nearly equal keys, written in full and never forgotten
        qkv[:, : 2 * key_heads * key_dim] += 5
        b += 8
        dt_bias -= 12
    states = torch.randn(7, heads, key_dim, value_dim, device=ops.device)
    assert_same_with_state(ops, reference, "gated_delta", (qkv, a, b, a_log, dt_bias), states, batch)


@pytest.mark.parametrize(("sequences", "sizes"), [(DECODING, (2, 4, 24, 40)), (MIXED, (1, 2, 24, 24))])
def test_gated_delta(ops, reference, sequences, sizes):
    assert_delta_rule(ops, reference, sequences, *sizes)


def test_chunks_are_stable_when_keys_are_alike(ops, reference):
    assert_delta_rule(ops, reference, [(64, 0, [0])], 1, 1, 32, 32, alike=True)


@pytest.mark.gpu
def test_gated_delta_at_real_size(ops, reference):
    assert_delta_rule(ops, reference, [(500, 1, [1]), *MIXED[1:]], 16, 48, 128, 128)


def assert_scans(ops, reference, sequences, groups, heads, state_size, head_dim, state_scale=1):
    batch = batch_of(sequences, ops.device)
    xbc, dt = (strided(ops, len(batch.slots), n) for n in (heads * head_dim + 2 * groups * state_size, heads))
    xbc[:, -groups * state_size :] /= state_scale  # C, so that the outputs stay small
    a_log = torch.linspace(-4, 2.5, heads, device=ops.device)
    dt_bias, skip = torch.randn(2, heads, device=ops.device)
    states = state_scale * torch.randn(7, heads, state_size, head_dim, device=ops.device)
    assert_same_with_state(ops, reference, "selective_scan", (xbc, dt, a_log, dt_bias, 3 * skip), states, batch)


@pytest.mark.parametrize(("sequences", "sizes"), [(DECODING, (2, 4, 24, 40)), (MIXED, (1, 2, 8, 24))])
def test_selective_scan(ops, reference, sequences, sizes):
    assert_scans(ops, reference, sequences, *sizes)


def test_a_scan_whose_state_is_beyond_float16(device, poisoned, reference):
    assert_scans(TritonOps(device, torch.float16), reference, [(20, 0, [0])], 1, 1, 256, 80, state_scale=1e5)


def test_without_tensor_cores_a_scan_goes_token_by_token(ops, reference):
    ops = TritonOps(ops.device, torch.float16, replace(ops.gpu, capability=75))
    assert_scans(ops, reference, [(10, 0, [1, 0])], 1, 1, 16, 16)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "state_size", "head_dim"), [(64, 128, 64), (128, 128, 80), (256, 256, 64)])
def test_selective_scan_at_real_size(ops, reference, heads, state_size, head_dim):
    assert_scans(ops, reference, [(500, 1, [1]), *MIXED[1:]], 8, heads, state_size, head_dim)
