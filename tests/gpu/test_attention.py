from dataclasses import replace

import pytest
import torch

from quantserve_kernels.cuda import TritonOps
from tests.support.gpu_checks import assert_near, strided
from tests.support.gpu_inputs import PAGE, make_batch

MIXED = [(1, 70), (40, 75), (3, 3), (9, 9), (1, 0), (8, 17)]


def filled_cache(ops, batch, kv_heads, dim, fp8_scales=None):
    """Random within each context and NaN beyond, where a reused page may hold anything."""
    cache = ops.new_cache(batch.block_tables.numel(), PAGE, kv_heads, dim, fp8_scales)
    at = torch.arange(batch.block_tables.shape[1] * PAGE, device=ops.device)
    stale = torch.empty(len(cache.keys), PAGE, dtype=torch.bool, device=ops.device)
    stale[batch.block_tables.flatten().long()] = (at >= batch.context_lengths[:, None]).view(-1, PAGE)
    for pages in cache.keys, cache.values:
        pages.copy_(torch.randn(pages.shape, device=ops.device).masked_fill(stale[:, None, :, None], torch.nan))
    return cache


def assert_attends(ops, reference, sequences, heads, kv_heads, dim, window=None, fp8_scales=None, **extras):
    batch = make_batch(sequences, ops.device)
    cache, q = filled_cache(ops, batch, kv_heads, dim, fp8_scales), strided(ops, len(batch.slots), heads, dim)
    operands = q, cache, batch, 2 * dim**-0.5, window
    assert_near(ops.attention(*operands, **extras), reference.attention(*operands, **extras))


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(2, 2, 64), (7, 1, 80)])
def test_prefill_and_decode_in_one_step(each_ops, reference, heads, kv_heads, dim):
    assert_attends(each_ops, reference, MIXED, heads, kv_heads, dim)


@pytest.mark.parametrize("window", [1, 20])
def test_sliding_window(ops, reference, window):
    assert_attends(ops, reference, [(1, 150), (70, 140), (5, 7)], 2, 1, 32, window)


@pytest.mark.parametrize("window", [None, 260])
def test_a_split_context(ops, reference, window):
    ops = TritonOps(ops.device, ops.dtype, replace(ops.gpu, processors=100))
    assert_attends(ops, reference, [(1, 400), (2, 129), (1, 0), (10, 12), (7, 300)], 3, 1, 32, window)


@pytest.mark.parametrize(("processors", "window"), [(1, 20), (100, 260)], ids=["whole", "split"])
def test_blocks_before_the_window_do_not_matter(ops, reference, processors, window):
    ops = TritonOps(ops.device, ops.dtype, replace(ops.gpu, processors=processors))
    sequences = [(1, 310), (3, 300), (12, 322)]
    batch = make_batch(sequences, ops.device)
    cache, q = filled_cache(ops, batch, 1, 32), strided(ops, len(batch.slots), 2, 32)
    wanted = reference.attention(q, cache, batch, 0.3, window)
    for table, (count, length) in zip(batch.block_tables, sequences, strict=True):
        passed = table[: (length - count - window + 1) // PAGE].long()
        cache.keys[passed] = cache.values[passed] = torch.nan
    assert_near(ops.attention(q, cache, batch, 0.3, window), wanted)


def test_a_sink_counts_once(ops, reference):
    """The first two weigh about as much as all the keys of the split context."""
    ops = TritonOps(ops.device, ops.dtype, replace(ops.gpu, processors=100))
    sinks = torch.tensor([7, 8, -torch.inf, 200], device=ops.device)
    assert_attends(ops, reference, [(1, 300)], 4, 2, 32, sinks=sinks)
    assert_attends(ops, reference, [(10, 12), (1, 0), (2, 2)], 4, 1, 32, 5, sinks=sinks - 6)


@pytest.mark.parametrize("window", [None, 3])
def test_the_tokens_of_a_picture_see_each_other(ops, reference, window):
    """The first picture crosses tiles of rows and of keys. The second is a short query."""
    ahead = [0, 0, *range(19, -1, -1), 0, 2, 1, 0, 0]
    ahead = torch.tensor(ahead, dtype=torch.int32, device=ops.device)
    assert_attends(ops, reference, [(23, 68), (4, 66)], 8, 1, 16, window, ahead=ahead)


@pytest.mark.parametrize(("dim", "fp8_scales"), [(96, None), (256, None), (512, (0.5, 3.0))])
def test_wide_heads(ops, reference, dim, fp8_scales):
    assert_attends(ops, reference, [(9, 20), (1, 35)], 4, 1, dim, fp8_scales=fp8_scales)


def test_without_angles_nothing_is_rotated(ops, reference):
    batch = make_batch([(3, 3)], ops.device)
    q, k, v = (strided(ops, 3, 2, 32) for _ in range(3))
    before, cache = q.clone(), ops.new_cache(1, PAGE, 2, 32)
    ops.rope_and_cache(q, k, v, None, cache, batch)
    assert torch.equal(q, before)
    assert torch.equal(cache.keys[0, :, :3].transpose(0, 1), k)


def test_more_heads_in_a_group_than_rows_in_a_tile(ops, reference):
    assert_attends(ops, reference, [(1, 20), (2, 5)], 20, 1, 16)


def test_more_pieces_than_are_added_up_at_once(ops, reference):
    ops = TritonOps(ops.device, ops.dtype, replace(ops.gpu, processors=100))
    assert_attends(ops, reference, [(1, 33 * 128)], 1, 1, 16)


@pytest.mark.parametrize("from_bytes", [False, True])
def test_fp8_cache(each_ops, reference, from_bytes):
    gpu = replace(each_ops.gpu, capability=min(each_ops.gpu.capability, 80)) if from_bytes else each_ops.gpu
    ops = TritonOps(gpu.device, each_ops.dtype, gpu)
    assert_attends(ops, reference, [(1, 70), (12, 30)], 2, 1, 64, fp8_scales=(0.5, 3.0))


@pytest.mark.gpu
@pytest.mark.parametrize("fp8_scales", [None, (0.5, 3.0)])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"), [(32, 8, 128), (24, 4, 256), (9, 3, 64), (8, 8, 96), (32, 4, 512)]
)
def test_real_sizes(ops, reference, heads, kv_heads, dim, fp8_scales):
    for sequences in [(1, 9000)], [(1500, 2100), (1, 4000), (5, 700)], [*[(1, 40)] * 300, (100, 100)]:
        assert_attends(ops, reference, sequences, heads, kv_heads, dim, fp8_scales=fp8_scales)


@pytest.mark.gpu
def test_sinks_at_real_size(ops, reference):
    sinks = torch.linspace(0, 10, 64, device=ops.device)
    for window in None, 128:
        assert_attends(ops, reference, [(1500, 2100), (1, 4000), (5, 700)], 64, 8, 64, window, sinks=sinks)


@pytest.mark.parametrize(("dim", "rotated"), [(128, 128), (80, 20)])
def test_rope_and_cache(each_ops, reference, dim, rotated):
    ops, batch = each_ops, make_batch([(2, 17), (1, 0), (1, 5)], each_ops.device)
    q, k, v = (strided(ops, 4, heads, dim) for heads in (18, 9, 9))
    angles, expected_q = torch.randn(4, rotated, device=ops.device), q.float()
    cache, expected = (each.new_cache(6, PAGE, 9, dim) for each in (ops, reference))
    reference.rope_and_cache(expected_q, k, v, angles, expected, batch)
    ops.rope_and_cache(q, k, v, angles, cache, batch)
    assert_near(q, expected_q)
    assert_near(cache.keys, expected.keys)
    assert torch.equal(cache.values.float(), expected.values)


@pytest.mark.parametrize("dim", [96, 512])
def test_rope_and_cache_of_other_widths(ops, reference, dim):
    batch, angles = make_batch([(1, 5)], ops.device), torch.randn(1, dim, device=ops.device)
    q, k, v = (strided(ops, 1, 3, dim) for _ in range(3))
    expected_q = q.float()
    cache, expected = (each.new_cache(1, PAGE, 3, dim) for each in (ops, reference))
    reference.rope_and_cache(expected_q, k, v, angles, expected, batch)
    ops.rope_and_cache(q, k, v, angles, cache, batch)
    assert_near(q, expected_q)
    assert_near(cache.keys, expected.keys)


def test_every_finite_number_is_cached_as_torch_rounds_it_to_fp8(ops):
    numbers = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(ops.dtype).nan_to_num().view(16, 16, 256)
    batch, v = make_batch([(16, 16)], ops.device), numbers.to(ops.device)
    cache = ops.new_cache(1, PAGE, 16, 256, (1.0, 3.0))
    q, angles = strided(ops, 16, 1, 256), torch.ones(16, 2, device=ops.device)
    ops.rope_and_cache(q, torch.zeros_like(v), v, angles, cache, batch)
    expected = (numbers.float() / 3).clamp(-448, 448).to(torch.float8_e4m3fn)
    assert torch.equal(cache.values[0].cpu().transpose(0, 1).float(), expected.float())
