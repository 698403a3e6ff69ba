"""Decode steps of single blocks, written in the ops alone, for the tests of graph capture."""

import torch

from quantserve_kernels.activations import Activation, ClampedSwiglu
from quantserve_kernels.routing import Routing, Scoring
from tests.support.gpu_inputs import PAGE, make_batch

_TOKENS = 3


def _inputs(ops):
    """Activations, and a step whose first context is split and whose last row is padding."""
    batch = make_batch([(1, 300), (1, 5), (1, 0)], ops.device, reads=[0, -1, -1], writes=[1, 2, -1])
    return _floats(ops, _TOKENS, 192).to(ops.dtype), batch


def _floats(ops, *shape):
    return torch.randn(shape, device=ops.device)


def sinks_step(ops):
    (x, batch), sinks = _inputs(ops), _floats(ops, 6)
    cache, ahead = ops.new_cache(batch.block_tables.numel(), PAGE, 2, 32), torch.zeros_like(batch.slots)
    cache.values.normal_()

    def step():
        attended = ops.attention(x.view(_TOKENS, 6, 32), cache, batch, 0.2, sinks=sinks, ahead=ahead)
        return ops.activate(ClampedSwiglu(alpha=1.702, limit=7), attended, x)

    return x, step


def latent_step(ops):
    (x, batch), angles, factors = _inputs(ops), _floats(ops, _TOKENS, 16), _floats(ops, _TOKENS, 1)
    cache = ops.new_latent_cache(batch.block_tables.numel(), PAGE, 48, 32)
    matrices, heads = ops.pack_heads(_floats(ops, 4, 32, 32)), x.view(_TOKENS, 4, 48)

    def step():
        q = ops.empty(_TOKENS, 192).view(heads.shape)
        ops.head_linear(heads[..., :32], matrices, q[..., :32])
        ops.rotate(heads[..., 32:], angles, q[..., 32:], adjacent=True)
        ops.scale_rows(q.flatten(1), factors)
        ops.cache_latent(x[:, :48], cache, batch)
        return ops.latent_attention(q, cache, batch, 0.02)

    return x, step


def mamba_step(ops):
    (x, batch), each_head = _inputs(ops), _floats(ops, 4)
    taps, bias, gains = _floats(ops, 192, 4), _floats(ops, 192), _floats(ops, 2, 64)
    inputs, states = _floats(ops, 3, 3, 192), _floats(ops, 3, 4, 16, 32)

    def step():
        xbc = ops.causal_conv(x, taps, inputs, batch, bias)
        scanned = ops.selective_scan(xbc, x[:, :4], each_head, each_head, each_head, states, batch)
        normalized = ops.rms_norm(scanned.view(_TOKENS, 2, 64), gains, 1e-5)
        return ops.activate(Activation.RELU_SQUARED, normalized.flatten(1))

    return x, step


def router_step(ops):
    (x, batch), gains, scales = _inputs(ops), _floats(ops, 192), _floats(ops, 8)
    router = ops.pack_exact(_floats(ops, 8, 192).to(ops.dtype))
    routing = Routing(scoring=Scoring.SOFTMAX, top_k=2, normalize=True)

    def step():
        normalized = ops.rms_norm(x, gains, 1e-6, ops.empty(_TOKENS, 192, torch.float32))
        logits = ops.linear(normalized, router, None, ops.empty(_TOKENS, 8, torch.float32))
        return ops.route(logits, routing, None, batch.context_lengths, scales).weights

    return x, step
