"""The row-by-row ops, the recurrences and the sampler, against the reference."""

import pytest
import torch
from torch.testing import assert_close

from quantserve_kernels.activations import Activation, ClampedSwiglu
from quantserve_kernels.penalties import PenalizedRows
from quantserve_kernels.sampling import NO_TOKEN, SamplingRows
from tests.support.native import int32, make_batch, strided

widths = pytest.mark.parametrize("width", [1, 37, 2100])


@widths
def test_norms(ops, reference, width):
    weight, by_head = torch.randn(width), strided(3, width)
    for x, gains in ((strided(9, width), weight), (strided(9, 3, width), weight), (strided(9, 3, width), by_head)):
        wanted = reference.rms_norm(x, gains, 1e-5)
        assert_close(ops.rms_norm(x, gains, 1e-5), wanted)
        ops.rms_norm(x, gains, 1e-5, out=x)
        assert_close(x, wanted)
    x, residual = strided(9, width), strided(9, width)
    total = x + residual
    assert_close(ops.add_rms_norm(x, residual, weight, 1e-5), reference.rms_norm(total, weight, 1e-5))
    assert torch.equal(residual, total)
    bias = torch.randn(width)
    normed = ops.layer_norm_of_sum(x, residual, weight, bias, 0.1)
    assert_close(normed, torch.layer_norm(x + total, (width,), weight, bias, 0.1))
    ops.add(residual, x)
    assert torch.equal(residual, total + x)
    ops.copy(residual, x)
    assert torch.equal(residual, x)


@widths
@pytest.mark.parametrize("activation", Activation)
def test_activations(ops, reference, activation, width):
    x = strided(9, width).mul_(10)
    x[:5, 0] = torch.tensor([torch.nan, torch.inf, 1e30, -1e4, 200])
    for times in (strided(9, width), None):
        assert_close(ops.activate(activation, x, times), reference.activate(activation, x, times), equal_nan=True)


def test_clamped_swiglu(ops, reference):
    swiglu, gate, up = ClampedSwiglu(alpha=1.702, limit=7), strided(9, 2100).mul_(6), strided(9, 2100).mul_(6)
    gate[:4, 0] = up[:4, 1] = torch.tensor([torch.nan, torch.inf, -1e4, 1e30])
    assert_close(ops.activate(swiglu, gate, up), reference.activate(swiglu, gate, up), equal_nan=True)
    with pytest.raises(ValueError, match="is a gate"):
        ops.activate(swiglu, gate)


def test_scale_rows(ops):
    x, factors = strided(9, 37), strided(9, 1)
    wanted = x * factors
    ops.scale_rows(x, factors)
    assert torch.equal(x, wanted)


@widths
def test_scale_and_soft_cap(ops, reference, width):
    x = strided(9, width).mul_(30)
    x[:4, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf, 0])
    for backend in (ops, reference):
        for soft_cap, wanted in ((None, x * 0.3), (20.0, 20 * torch.tanh(x * 0.3 / 20))):
            found = strided(9, width).copy_(x)
            backend.scale(found, 0.3, soft_cap)
            assert_close(found, wanted, equal_nan=True)


@pytest.mark.parametrize("size", [1, 2, 8, 64, 512])
def test_hadamard(ops, reference, size):
    x = strided(5, 3 * size)
    assert_close(ops.hadamard(x, size), reference.hadamard(x, size))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int8])
def test_embed_and_take_rows(ops, reference, dtype):
    table, ids = (torch.randn(10, 37) * 30).to(dtype), int32([4, 5, 14, 15, 9])
    scale = torch.rand(10) if dtype == torch.int8 else None
    assert torch.equal(ops.embed(ids, table, 5, scale), reference.embed(ids, table, 5, scale))
    for x in (table[:, 3:], table[:, 0], table[:, :36].view(10, 4, 9)):
        assert torch.equal(ops.take_rows(x, int32([9, 0, 9])), x[[9, 0, 9]])
    with pytest.raises(RuntimeError, match="does not exist"):
        ops.take_rows(table, int32([10]))


def recurrent_batch():
    """A fresh prompt, a decode that overwrites its own slot, a draft that keeps each state, and padding."""
    writes = [-1] * 8 + [0] + [1] + [3, 2, 4] + [-1]
    return make_batch([[0]] * 4, [0] * 4, [9, 1, 3, 1], reads=[-1, 1, 2, -1], writes=writes)


@pytest.mark.parametrize(("channels", "width", "has_bias"), [(5, 2, False), (300, 4, True)])
def test_causal_conv(ops, reference, channels, width, has_bias):
    x, weight, states = strided(14, channels), torch.randn(channels, width), torch.randn(6, width - 1, channels)
    wanted_states = states.clone()
    bias = torch.randn(channels) if has_bias else None
    wanted = reference.causal_conv(x, weight, wanted_states, recurrent_batch(), bias)
    assert_close(ops.causal_conv(x, weight, states, recurrent_batch(), bias), wanted)
    assert torch.equal(states, wanted_states)
    with pytest.raises(RuntimeError, match="state slot"):
        ops.causal_conv(x, weight, states[:4], recurrent_batch())


@pytest.mark.parametrize(("key_heads", "heads", "key_dim", "value_dim"), [(1, 1, 5, 7), (2, 6, 32, 72)])
def test_gated_delta(ops, reference, key_heads, heads, key_dim, value_dim):
    qkv, a, b = strided(14, 2 * key_heads * key_dim + heads * value_dim), strided(14, heads), strided(14, heads)
    a[3] = 100
    inputs, states = (qkv, a, b, torch.randn(heads), torch.randn(heads)), torch.randn(6, heads, key_dim, value_dim)
    wanted_states = states.clone()
    wanted = reference.gated_delta(*inputs, wanted_states, recurrent_batch())
    assert_close(ops.gated_delta(*inputs, states, recurrent_batch()), wanted)
    assert_close(states, wanted_states)


def scan_inputs(groups, heads, state_size, head_dim):
    xbc, dt = strided(14, heads * head_dim + 2 * groups * state_size), strided(14, heads)
    dt[3] = 100
    return xbc, dt, *torch.randn(3, heads)


@pytest.mark.parametrize(
    ("groups", "heads", "state_size", "head_dim"), [(1, 1, 5, 3), (2, 6, 7, 101), (1, 2, 128, 64), (1, 1, 256, 80)]
)
def test_selective_scan(ops, reference, groups, heads, state_size, head_dim):
    inputs, states = scan_inputs(groups, heads, state_size, head_dim), torch.randn(6, heads, state_size, head_dim)
    wanted_states = states.clone()
    wanted = reference.selective_scan(*inputs, wanted_states, recurrent_batch())
    found = ops.selective_scan(*inputs, states, recurrent_batch())
    assert_close(found, wanted, rtol=1e-5, atol=1e-6 * float(wanted.abs().max()))
    assert_close(states, wanted_states, rtol=1e-5, atol=1e-6 * float(wanted_states.abs().max()))
    with pytest.raises(RuntimeError, match="state slot"):
        ops.selective_scan(*inputs, states[:4], recurrent_batch())


def test_chunking_a_scan_changes_nothing(ops):
    (xbc, dt, *parameters), states = scan_inputs(2, 4, 8, 37), torch.zeros(2, 4, 8, 37)

    def scan(start, stop, read, write):
        batch = make_batch([[0]], [0], [stop - start], reads=[read], writes=[-1] * (stop - start - 1) + [write])
        return ops.selective_scan(xbc[start:stop], dt[start:stop], *parameters, states, batch)

    assert torch.equal(scan(0, 14, -1, 0), torch.cat([scan(0, 6, -1, 1), scan(6, 7, 1, 1), scan(7, 14, 1, 1)]))
    assert torch.equal(states[0], states[1])


def random_settings(count):
    def any_of(*values, dtype=torch.float32):
        return torch.tensor(values, dtype=dtype)[torch.randint(len(values), (count,))]

    return SamplingRows(
        temperature=any_of(0, 1e-9, 0.7, 1, 1, 5),
        top_k=any_of(0, 0, 1, 3, 40, 10**6, dtype=torch.int32),
        top_p=any_of(1, 1, 0.91, 0.37, 1e-6),
        min_p=any_of(0, 0, 0, 0.05, 1),
        keys=torch.randint(-(2**63), 2**63 - 1, (count,)),
        truncates=True,
    )


@pytest.mark.parametrize("vocabulary", [1, 13, 1003])
def test_sampling_draws_the_reference_tokens(ops, reference, vocabulary):
    logits, rows = strided(300, vocabulary).mul_(2), random_settings(300)
    logits[:100].round_()  # ties
    logits[50:150, 1::3] = -torch.inf  # as a grammar leaves them
    assert torch.equal(ops.sample(logits, rows), reference.sample(logits, rows))
    assert torch.equal(ops.sample(logits, None), reference.sample(logits, None))


@pytest.mark.parametrize("vocabulary", [1, 13, 1003])
def test_penalties(ops, reference, vocabulary):
    logits = strided(9, vocabulary)
    logits[2, 0] = torch.nan
    counts = torch.randint(-40, 8, (5, vocabulary), dtype=torch.int32).clamp(min=0)
    counts[:, -1] = 5
    penalized = PenalizedRows(
        rows=torch.tensor([7, 2, 3], dtype=torch.int32),
        request_indexes=torch.tensor([4, 0, 3], dtype=torch.int32),
        new_tokens=torch.tensor([0, -1, vocabulary - 1], dtype=torch.int32),
        repetition=torch.tensor([1.3, 1.0, 0.5]),
        presence=torch.tensor([0.0, 0.5, -1.0]),
        frequency=torch.tensor([0.25, 0.0, 2.0]),
    )
    wanted, wanted_counts = logits.clone(), counts.clone()
    reference.penalize(wanted, wanted_counts, penalized)
    assert not torch.equal(wanted[7], logits[7])
    ops.penalize(logits, counts, penalized)
    torch.testing.assert_close(logits, wanted, equal_nan=True)
    assert torch.equal(counts, wanted_counts)


def test_non_finite_logits_are_never_sampled(ops):
    logits = torch.randn(4, 99)
    logits[0, 98], logits[1, 0], logits[2] = torch.nan, torch.inf, -torch.inf
    for rows in (None, random_settings(4)):
        assert (ops.sample(logits, rows) == NO_TOKEN).tolist() == [True, True, True, False]
