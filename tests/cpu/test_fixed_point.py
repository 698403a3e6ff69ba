"""Attention over the int16 cache, against torch's in float64 and beside a float16 cache."""

import pytest
import torch

from quantserve.options import make_options
from quantserve.plan import make_plan
from quantserve.runner.device import may_cache_in_fixed_point
from quantserve_kernels.cpu import NativeOps
from tests.support.fixtures import EXPERTS, TINY
from tests.support.native import make_batch

SCALE = 0.2


@pytest.fixture
def ops(processor):
    ops = NativeOps(torch.float16, 3, processor)
    ops._fixed_point = True  # on every instruction set, though only x86 chooses it
    return ops


def attend(ops, cache, table, start, q, k, v, window=None):
    batch = make_batch(table, [start], [len(q)])
    ops.rope_and_cache(q, k, v, None, cache, batch)
    return ops.attention(q, cache, batch, SCALE, window)


def exact(q, k, v, window=None):
    """For the last tokens, which have the queries."""
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    heads_first = (x.double().transpose(0, 1) for x in (q, k, v))
    mask = (behind >= 0) & (behind < (window or len(k)))
    mixed = torch.nn.functional.scaled_dot_product_attention(*heads_first, mask, scale=SCALE, enable_gqa=True)
    return mixed.transpose(0, 1).flatten(1)


def attend_to_all(ops, q, k, v, window=None):
    table, done = torch.randperm(len(k) // 16 + 1)[None], len(k) - len(q)
    cache = ops.new_cache(table.numel(), 16, *k.shape[1:])
    assert cache.keys.dtype == torch.int16
    if done:
        ops.rope_and_cache(k[:done], k[:done], v[:done], None, cache, make_batch(table, [0], [done]))
    return attend(ops, cache, table, done, q, k[done:], v[done:], window)


def error(found, wanted):
    return ((found - wanted).norm() / wanted.norm()).item()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "context", "window"),
    [(6, 2, 64, 531, None), (2, 2, 80, 145, None), (7, 1, 16, 600, 90), (1, 1, 512, 20, None)],
)
def test_it_is_several_times_finer_than_bfloat16(ops, heads, kv_heads, size, context, window):
    q, (k, v) = torch.randn(13, heads, size), torch.randn(2, context, kv_heads, size)
    wanted = exact(q, k, v, window)
    coarse = exact(q, k.bfloat16(), v.bfloat16(), window)
    assert error(attend_to_all(ops, q, k, v, window), wanted) < error(coarse, wanted) / 3


def test_keys_with_a_huge_bias_lose_no_more_than_in_float16(ops):
    """As in Qwen2."""
    q, (k, v) = torch.randn(6, 1, 64), torch.randn(2, 60, 1, 64)
    k[..., 40] += 300
    q[..., 40] += 20
    wanted = exact(q, k, v)
    assert error(attend_to_all(ops, q, k, v), wanted) < error(exact(q, k.half(), v.half()), wanted)


@pytest.mark.parametrize("factor", [2.0**-30, 2.0**30])
def test_magnitudes_beyond_float16_are_as_fine(ops, factor):
    q, (k, v) = torch.randn(3, 1, 32), torch.randn(2, 20, 1, 32)
    assert error(attend_to_all(ops, q / factor, k * factor, v * factor) / factor, exact(q, k, v)) < 1e-3


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sums_do_not_overflow(ops, sign):
    """Every code is as large as it can be, and every token of a segment has the same weight."""
    k, v = torch.full((512, 1, 64), 31999 / 8), torch.full((512, 1, 64), sign * 8190.9)
    assert error(attend_to_all(ops, sign * k[:1] / 1e4, k, v), v[0]) < 1e-3
    k[:-1] *= -1
    assert error(attend_to_all(ops, k[-1:], k, v.cumsum(0)), v.sum(0)) < 1e-3


def test_zeros_give_the_mean_value_or_zero(ops):
    zeros, v = torch.zeros(5, 1, 16), torch.randn(5, 1, 16)
    assert error(attend_to_all(ops, zeros, zeros, v), exact(zeros, zeros, v)) < 1e-3
    assert not attend_to_all(ops, v, v, zeros).any()


def test_keys_are_rotated_before_they_are_rounded(ops, reference):
    batch, phases = make_batch([[1, 0]], [0], [20]), torch.rand(20, 12) * 6
    q, k, v = torch.randn(3, 20, 2, 48)
    outputs = []
    for backend in (ops, reference):
        cache, turned = backend.new_cache(2, 16, 2, 48), q.clone()
        backend.rope_and_cache(turned, k.clone(), v, torch.cat([phases.cos(), phases.sin()], 1), cache, batch)
        outputs.append(backend.attention(turned, cache, batch, SCALE))
    assert error(*outputs) < 1e-3


@pytest.mark.parametrize("window", [None, 9])
def test_sinks_and_looking_ahead_across_a_segments_end(ops, reference, window):
    table, sinks = torch.randperm(34)[None], torch.tensor([-torch.inf, 1, 6, 200])
    ahead = torch.tensor([0, 2, 1, 0, 0, *range(19, -1, -1), 0], dtype=torch.int32)
    q, (k, v) = torch.randn(26, 4, 32), torch.randn(2, 526, 2, 32)
    outputs = []
    for backend in (ops, reference):
        cache = backend.new_cache(34, 16, 2, 32)
        backend.rope_and_cache(k, k, v, None, cache, make_batch(table, [0], [526]))
        outputs.append(
            backend.attention(q, cache, make_batch(table, [500], [26]), SCALE, window, sinks=sinks, ahead=ahead)
        )
    assert error(*outputs) < 1e-3


@pytest.mark.parametrize("window", [None, 20])
def test_chunking_changes_no_bit(ops, window):
    q, (k, v), table = torch.randn(530, 2, 16), torch.randn(2, 530, 1, 16), torch.randperm(34)[None]
    whole, cache = attend_to_all(ops, q, k, v, window), ops.new_cache(34, 16, 1, 16)
    for start, stop in ((0, 17), (17, 18), (18, 511), (511, 514), (514, 529), (529, 530)):
        part = attend(ops, cache, table, start, q[start:stop], k[start:stop], v[start:stop], window)
        assert torch.equal(part, whole[start:stop])


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("poisoned", [0, 1, 2], ids=["queries", "keys", "values"])
def test_a_number_that_is_not_finite_reaches_its_request_but_not_the_next_user_of_the_block(ops, poisoned, poison):
    cache, inputs = ops.new_cache(1, 16, 1, 32), torch.randn(3, 16, 1, 32)
    inputs[poisoned, 3:, 0, 20] = poison
    found = attend(ops, cache, [[0]], 0, *inputs)
    assert found[:3].isfinite().all() and found[3:].isnan().all()
    assert attend(ops, cache, [[0]], 0, *torch.randn(3, 3, 1, 32)).isfinite().all()


@pytest.mark.parametrize(
    ("dtype", "size", "fp8_scales", "kept"),
    [
        (torch.float32, 64, None, None),
        (torch.float16, 72, None, None),
        (torch.float16, 64, (1, 1), torch.float8_e4m3fn),
    ],
)
def test_other_caches_stay_as_they_were_asked_for(dtype, size, fp8_scales, kept):
    cache = NativeOps(dtype, 1, fixed_point=True).new_cache(1, 16, 1, size, fp8_scales)
    assert cache.keys.dtype == (kept or dtype)


@pytest.mark.parametrize(
    ("folder", "dtype", "expected"),
    [
        (TINY / "ct-w4a16", "auto", True),
        (TINY / "ct-w4a16", "float16", False),
        (EXPERTS / "qwen3moe-awq", "auto", False),
    ],
)
def test_it_is_for_dense_models_with_no_dtype_named(folder, dtype, expected):
    assert may_cache_in_fixed_point(make_plan(make_options(str(folder), device="cpu", dtype=dtype))) is expected
