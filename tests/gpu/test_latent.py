"""The ops of latent attention, against the reference."""

from dataclasses import replace

import pytest
import torch

from quantserve_kernels.cuda import TritonOps
from tests.support.gpu_checks import assert_near, strided
from tests.support.gpu_inputs import PAGE, make_batch


def assert_attends(ops, reference, sequences, heads, width, value_width, fp8_scale=None):
    """The cache holds NaN beyond each context."""
    batch = make_batch(sequences, ops.device)
    cache = ops.new_latent_cache(batch.block_tables.numel(), PAGE, width, value_width, fp8_scale)
    latents = torch.randn(len(sequences), batch.block_tables.shape[1] * PAGE, width, device=ops.device)
    latents[torch.arange(latents.shape[1], device=ops.device) >= batch.context_lengths[:, None]] = torch.nan
    in_page_order = latents.view(-1, PAGE, width)[batch.block_tables.flatten().argsort()]
    cache.pages.copy_(in_page_order)
    operands = strided(ops, len(batch.slots), heads, width), cache, batch, 2 * width**-0.5
    assert_near(ops.latent_attention(*operands), reference.latent_attention(*operands))


@pytest.mark.parametrize(("width", "value_width"), [(48, 32), (28, 20), (32, 32)])
def test_prefill_and_decode_in_one_step(ops, reference, width, value_width):
    assert_attends(ops, reference, [(1, 70), (11, 20), (1, 0), (3, 3)], 3, width, value_width)


@pytest.mark.parametrize(("heads", "width", "fp8_scale"), [(20, 576, None), (2, 320, 1.5)])
def test_real_widths(each_ops, reference, heads, width, fp8_scale):
    assert_attends(each_ops, reference, [(9, 12), (1, 35)], heads, width, width - 64, fp8_scale)


def test_a_split_context_of_fp8_bytes(ops, reference):
    ops = TritonOps(ops.device, ops.dtype, replace(ops.gpu, processors=100, capability=min(ops.gpu.capability, 80)))
    assert_attends(ops, reference, [(2, 300)], 2, 48, 32, 0.5)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8_scale", [None, 0.5])
@pytest.mark.parametrize(("heads", "width"), [(128, 576), (16, 576), (32, 320)])
def test_real_sizes(ops, reference, heads, width, fp8_scale):
    for sequences in [(1, 3000)], [(300, 900), (1, 2000), (5, 700)], [*[(1, 40)] * 300, (100, 100)]:
        assert_attends(ops, reference, sequences, heads, width, width - 64, fp8_scale)


@pytest.mark.parametrize("fp8_scale", [None, 0.004])  # which saturates some
def test_caching(ops, reference, fp8_scale):
    batch, latent = make_batch([(2, 17), (1, 0), (1, 5)], ops.device), strided(ops, 4, 576)
    cache, expected = (each.new_latent_cache(6, PAGE, 576, 512, fp8_scale) for each in (ops, reference))
    ops.cache_latent(latent, cache, batch)
    expected = replace(expected, pages=expected.pages.cpu())  # a GPU's torch divides by multiplying
    reference.cache_latent(latent.cpu(), expected, replace(batch, slots=batch.slots.cpu()))
    assert torch.equal(cache.pages.float().cpu(), expected.pages.float())


@pytest.mark.parametrize("adjacent", [False, True])
@pytest.mark.parametrize(("heads", "dim"), [(18, 64), (1, 12)])
def test_rotating_a_view_into_another_and_in_place(ops, reference, heads, dim, adjacent):
    x, angles = strided(ops, 2, heads, dim + 8)[..., 8:], torch.randn(2, dim + 2, device=ops.device)[:, :dim]
    whole, expected = ops.empty(2, heads * (dim + 3)).view(2, heads, -1), torch.empty(x.shape, device=ops.device)
    reference.rotate(x, angles, expected, adjacent=adjacent)
    for out in whole[..., 3:], x:
        ops.rotate(x, angles, out, adjacent=adjacent)
        assert_near(out, expected)
    assert whole[..., :3].isnan().all()


@pytest.mark.parametrize("tokens", [1, 5])
def test_each_head_has_its_own_matrix(each_ops, reference, tokens):
    ops, matrices = each_ops, torch.randn(3, 24, 40, device=each_ops.device).transpose(1, 2)
    x, whole = strided(ops, tokens, 3, 32)[..., :24], ops.empty(tokens, 3 * 48).view(tokens, 3, 48)
    expected = torch.empty(tokens, 3, 40, device=ops.device)
    reference.head_linear(x, reference.pack_heads(matrices), expected)
    ops.head_linear(x, ops.pack_heads(matrices), whole[..., :40])
    assert_near(whole[..., :40], expected)
    assert whole[..., 40:].isnan().all()
