"""Latent attention and the ops around it, against the reference."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from quantserve_kernels.cpu import NativeOps
from tests.support.native import int32, make_batch, strided

FP8 = torch.float8_e4m3fn


def step(ops, cache, batch, q, latent):
    ops.cache_latent(latent, cache, batch)
    return ops.latent_attention(q, cache, batch, 0.1)


@pytest.mark.parametrize(
    ("dtype", "heads", "width", "value_width"),
    [(torch.bfloat16, 33, 576, 512), (FP8, 3, 320, 256), (torch.float16, 128, 9, 9), (torch.float32, 1, 21, 5)],
)
def test_prefill_and_decode_match_the_reference(ops, reference, dtype, heads, width, value_width):
    ops.cache_dtype = reference.cache_dtype = dtype
    caches = [o.new_latent_cache(4, 16, width, value_width, 0.03 if dtype == FP8 else None) for o in (ops, reference)]
    assert caches[0].pages.nbytes == 4 * 16 * width * dtype.itemsize
    tables, earlier = [[3, 0], [1, 2]], strided(15, width)
    batch, inputs = make_batch(tables, [15, 0], [3, 1]), (strided(4, heads, width), strided(4, width))
    outputs = []
    for backend, cache in zip((ops, reference), caches, strict=True):
        backend.cache_latent(earlier, cache, make_batch(tables[:1], [0], [15]))
        outputs.append(step(backend, cache, batch, *inputs))
    assert_close(*outputs, rtol=1e-4, atol=1e-5)


def test_long_contexts_are_right_however_they_are_chunked(ops, reference):
    q, latent, table = strided(540, 3, 6), strided(540, 6), torch.randperm(34)[None]
    caches = [backend.new_latent_cache(34, 16, 6, 4) for backend in (ops, reference)]
    wanted = step(reference, caches[1], make_batch(table, [0], [540]), q, latent)
    ops.cache_latent(latent[:400], caches[0], make_batch(table, [0], [400]))
    whole = step(ops, caches[0], make_batch(table, [400], [140]), q[400:], latent[400:])
    assert_close(whole, wanted[400:])
    for start, stop in ((511, 512), (505, 520), (539, 540)):
        part = ops.latent_attention(q[start:stop], caches[0], make_batch(table, [start], [stop - start]), 0.1)
        assert torch.equal(part, whole[start - 400 : stop - 400])


def test_nan_reaches_its_request_but_not_the_next_user_of_the_block(ops):
    cache, latent = ops.new_latent_cache(1, 16, 12, 10), strided(16, 12)
    latent[3:] = torch.nan
    assert step(ops, cache, make_batch([[0]], [0], [16]), strided(16, 2, 12), latent)[3:].isnan().all()
    assert step(ops, cache, make_batch([[0]], [0], [3]), strided(3, 2, 12), latent[:3]).isfinite().all()


def test_padding_is_not_stored_and_a_slot_outside_the_cache_is_an_error(ops):
    cache, inputs = ops.new_latent_cache(1, 16, 12, 8), (strided(1, 2, 12), strided(1, 12))
    padding = replace(make_batch([[0]], [0], [1]), slots=int32([-1]), context_lengths=int32([0]))
    assert not step(ops, cache, padding, *inputs).any() and not cache.pages.any()
    with pytest.raises(RuntimeError, match="slot is outside"):
        step(ops, cache, replace(padding, slots=int32([16])), *inputs)


@pytest.mark.parametrize(
    ("dtype", "rows", "heads", "n", "k"), [(torch.float32, 99, 3, 70, 5), (torch.bfloat16, 2, 2, 512, 128)]
)
def test_each_head_has_its_own_matrix(ops, reference, dtype, rows, heads, n, k):
    ops.cache_dtype = dtype
    weight, x = torch.randn(heads, k, n).to(dtype).float().mT, strided(rows, heads, k)
    found, wanted, alone = torch.zeros(rows, heads, n + 2), torch.zeros(rows, heads, n + 2), torch.zeros(1, heads, n)
    packed = ops.pack_heads(weight)
    ops.head_linear(x, packed, found[..., 1:-1])
    reference.head_linear(x, reference.pack_heads(weight), wanted[..., 1:-1])
    assert_close(found, wanted, rtol=1e-5, atol=1e-4)
    ops.head_linear(x[-1:], packed, alone)
    assert torch.equal(alone, found[-1:, :, 1:-1])


@pytest.mark.parametrize("adjacent", [False, True])
@pytest.mark.parametrize(("heads", "rotated"), [(1, 64), (3, 38)])
def test_rotation(ops, reference, adjacent, heads, rotated):
    x, angles, found = strided(5, heads, rotated), strided(5, rotated), strided(5, heads, rotated)
    wanted = torch.empty(x.shape)
    reference.rotate(x, angles, wanted, adjacent=adjacent)
    for out in (found, x):
        ops.rotate(x, angles, out, adjacent=adjacent)
        assert_close(out, wanted)


def test_a_latent_step_can_be_recorded():
    ops = NativeOps(torch.bfloat16, 2)
    cache, batch = ops.new_latent_cache(1, 16, 12, 8), make_batch([[0]], [0], [3])
    weight = ops.pack_heads(torch.randn(2, 8, 5))
    q, latent, angles = strided(3, 2, 9), strided(3, 12), strided(3, 4)

    def absorbed_attention():
        absorbed = ops.empty(3, 24).view(3, 2, 12)
        ops.head_linear(q[..., :5], weight, absorbed[..., :8])
        ops.rotate(q[..., 5:], angles, absorbed[..., 8:], adjacent=True)
        out = step(ops, cache, batch, absorbed, latent).flatten(1)
        ops.scale_rows(out, angles[:, :1])
        return out

    replay = ops.capture(absorbed_attention)
    latent.normal_()
    assert torch.equal(replay(), absorbed_attention())
