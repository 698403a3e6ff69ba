"""Addresses past 2 ** 31 elements. The interpreter's int32 wraps as a GPU's does, and untouched memory is free."""

from dataclasses import replace

import pytest
import torch

from quantserve_kernels.activations import Activation, ClampedSwiglu
from quantserve_kernels.cuda import grouped, matmul
from quantserve_kernels.routing import Routing, Scoring
from tests.support.gpu_checks import assert_near, strided
from tests.support.gpu_inputs import PAGE, SCHEMES, act_order, make_batch, random_weight, whole_members

STRIDE = 2**30 + 2**10  # fits in int32, and twice it does not


@pytest.fixture
def far_apart(ops):
    """Copies a tensor of three rows into memory where they lie STRIDE elements apart."""
    memories, used = {}, 0

    def spread(x):
        nonlocal used
        if x.dtype not in memories:
            memories[x.dtype] = torch.empty(2 * STRIDE + 2**16, dtype=x.dtype, device=ops.device)
        start, used = used, used + x[0].numel()
        return memories[x.dtype].as_strided(x.shape, (STRIDE, *x.contiguous().stride()[1:]), start).copy_(x)

    yield spread
    memories.clear()
    torch.cuda.empty_cache()


def test_activations(ops, far_apart):
    x, gain = strided(ops, 3, 128), torch.randn(128, device=ops.device)
    far, packed = far_apart(x), ops.pack(random_weight(SCHEMES["w8a8"], 128, 128))
    ids = torch.tensor([2], dtype=torch.int32, device=ops.device)
    assert torch.equal(ops.embed(ids, far, 0), x[2:])
    assert torch.equal(ops.activate(Activation.SILU, far, far), ops.activate(Activation.SILU, x, x))
    swiglu = ClampedSwiglu(alpha=1.702, limit=1)
    assert torch.equal(ops.activate(swiglu, far, far), ops.activate(swiglu, x, x))
    assert torch.equal(ops.hadamard(far, 4), ops.hadamard(x, 4))
    assert torch.equal(ops.add_rms_norm(far, far_apart(x), gain, 0.1), ops.add_rms_norm(x, x.clone(), gain, 0.1))
    for method in ops.methods.candidates(packed, 3):
        if method.name != "dequantize":  # cuBLAS does its own addressing
            near_out, far_out = ops.empty(3, 128), far_apart(x)
            method.run(x, packed, None, near_out)
            method.run(far, packed, None, far_out)
            assert torch.equal(near_out, far_out)


def test_weights(ops, far_apart):
    packed, x = ops.pack(random_weight(SCHEMES["int4"], 16, 384)), strided(ops, 1, 384)
    far = replace(packed, words=far_apart(packed.words))
    assert torch.equal(ops.linear(x, far), ops.linear(x, packed))
    assert torch.equal(matmul.dequantize(ops.gpu, far, 0, 16), matmul.dequantize(ops.gpu, packed, 0, 16))


def test_experts(ops, far_apart):
    weights = [random_weight(SCHEMES["int4-g32"], 16, 128) for _ in range(3)]
    x, logits = strided(ops, 3, 128), torch.eye(3, device=ops.device)
    far, routing = far_apart(x), Routing(scoring=Scoring.SOFTMAX, top_k=1, normalize=False)
    choices = ops.route(far_apart(logits), routing, None, None)
    assert choices.experts.flatten().tolist() == [0, 1, 2]
    assert torch.equal(ops.combine(far, choices, range(3), far), ops.combine(x, choices, range(3), x))
    grouping = ops.group_choices(choices.experts, 3)
    for members in weights, map(act_order, weights):
        group = ops.pack_group(whole_members(members), (16, 128))
        (bank,), far_out = group.banks, far_apart(ops.empty(3, 16))
        far_bank, tile = replace(bank, words=far_apart(bank.words)), grouped.tiles(ops.gpu, bank.form)[0]
        grouped.multiply(ops.gpu, far, far_bank, grouping, far_out, tile, 1, ops.methods.arrivals)
        assert torch.equal(far_out, ops.grouped_linear(x, group, grouping))


def test_cache_pages(ops, reference, far_apart):
    block = 2**31 // (PAGE * 32) + 1
    memory = torch.empty(block + 2, 1, PAGE, 32, dtype=ops.cache_dtype, device=ops.device)
    cache = replace(ops.new_cache(1, PAGE, 1, 32), keys=memory[:-1], values=memory[1:])
    near, near_cache = make_batch([(3, 3)], ops.device), reference.new_cache(1, PAGE, 1, 32)
    batch = replace(near, slots=near.slots + block * PAGE, block_tables=near.block_tables + block)
    q, k, v = (far_apart(strided(ops, 3, 1, 32)) for _ in range(3))
    angles, near_q = torch.rand(3, 32, device=ops.device), q.float()
    reference.rope_and_cache(near_q, k, v, angles, near_cache, near)
    ops.rope_and_cache(q, k, v, angles, cache, batch)
    assert_near(ops.attention(q, cache, batch, 0.2), reference.attention(near_q, near_cache, near, 0.2))


def test_latent_pages(ops, reference, far_apart):
    block = 2**31 // (PAGE * 48) + 1
    pages = torch.empty(block + 1, PAGE, 48, dtype=ops.cache_dtype, device=ops.device)
    cache = replace(ops.new_latent_cache(1, PAGE, 48, 32), pages=pages)
    near, near_cache = make_batch([(3, 3)], ops.device), reference.new_latent_cache(1, PAGE, 48, 32)
    batch = replace(near, slots=near.slots + block * PAGE, block_tables=near.block_tables + block)
    q, latent = far_apart(strided(ops, 3, 1, 48)), far_apart(strided(ops, 3, 48))
    angles, near_q = torch.rand(3, 48, device=ops.device), q.float()
    reference.rotate(near_q, angles, near_q)
    reference.cache_latent(latent, near_cache, near)
    ops.rotate(q, angles, q)
    ops.cache_latent(latent, cache, batch)
    assert_near(ops.latent_attention(q, cache, batch, 0.2), reference.latent_attention(near_q, near_cache, near, 0.2))


def test_recurrent_state(ops, far_apart):
    batch, gates = make_batch([(1, 1)], ops.device, [2], [2]), strided(ops, 1, 1)
    x, taps, one = strided(ops, 1, 48), torch.randn(48, 4, device=ops.device), torch.ones(1, device=ops.device)
    for op, inputs, shape in (
        (ops.causal_conv, (x, taps), (3, 48)),
        (ops.gated_delta, (x, gates, gates, one, one), (1, 16, 16)),
        (ops.selective_scan, (x, gates, one, one, one), (1, 16, 16)),
    ):
        near = torch.randn(3, *shape, device=ops.device)
        far = far_apart(near)
        assert torch.equal(op(*inputs, far, batch), op(*inputs, near, batch))
        assert torch.equal(far, near)
