import pytest
import torch

from tests.support.gpu_checks import assert_near, strided
from tests.support.gpu_inputs import make_batch

# New tokens, the slot read, and the slots that the last tokens write.
DECODING = [(1, 0, [0]), (1, -1, [-1]), (3, 2, [1, 2, 3]), (1, -1, [4])]
MIXED = [(70, 1, [1]), (1, 0, [0]), (12, -1, [2, 3, 4]), (2, 5, [5]), (9, 6, [-1])]


def batch_of(sequences, device):
    writes = [slot for count, _, kept in sequences for slot in [-1] * (count - len(kept)) + kept]
    return make_batch([(count, count) for count, _, _ in sequences], device, [s[1] for s in sequences], writes)


def assert_same_with_state(ops, reference, op, inputs, states, batch):
    expected_states = states.clone()
    assert_near(getattr(ops, op)(*inputs, states, batch), getattr(reference, op)(*inputs, expected_states, batch))
    in_chunks = op == "gated_delta" and batch.longest_query > 8  # whose products have 11-bit operands
    assert_near(states, expected_states, 5e-3 if in_chunks else 1e-4)


@pytest.mark.parametrize("sequences", [DECODING, MIXED])
@pytest.mark.parametrize("width", [2, 4])
def test_causal_conv(ops, reference, sequences, width):
    batch = batch_of(sequences, ops.device)
    inputs = strided(ops, len(batch.slots), 80), torch.randn(80, width, device=ops.device)
    assert_same_with_state(
        ops, reference, "causal_conv", inputs, torch.randn(7, width - 1, 80, device=ops.device), batch
    )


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
