"""RoPE, the paged cache and attention, against the reference."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from tests.support.native import int32, make_batch, strided

FP8 = torch.float8_e4m3fn


def new_cache(ops, dtype, kv_heads, size):
    ops.cache_dtype = dtype
    return ops.new_cache(15, 16, kv_heads, size, (0.5, 0.03) if dtype == FP8 else None)


def random_inputs(tokens, heads, kv_heads, size, rotated):
    phases = torch.rand(tokens, rotated // 2) * 6
    angles = torch.cat([phases.cos(), phases.sin()], 1)
    return strided(tokens, heads, size), strided(tokens, kv_heads, size), strided(tokens, kv_heads, size), angles


def step(ops, cache, batch, inputs, window=None, **options):
    q, k, v, angles = inputs
    q = strided(*q.shape).copy_(q)
    ops.rope_and_cache(q, k, v, angles, cache, batch)
    return ops.attention(q, cache, batch, 0.2, window, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, FP8])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "rotated", "window"),
    [(2, 2, 64, 64, None), (6, 2, 32, 8, None), (7, 1, 20, 20, 19), (4, 2, 8, 6, 1)],
)
def test_prefill_and_decode_match_the_reference(ops, reference, dtype, heads, kv_heads, size, rotated, window):
    caches = [new_cache(backend, dtype, kv_heads, size) for backend in (ops, reference)]
    tables, done = torch.randperm(15).view(3, 5), [0, 0, 0]
    for new in ([67, 1, 16], [1, 30, 1], [1, 1, 5]):
        batch, inputs = make_batch(tables, done, new), random_inputs(sum(new), heads, kv_heads, size, rotated)
        found, wanted = (step(o, c, batch, inputs, window) for o, c in zip((ops, reference), caches, strict=True))
        assert_close(found, wanted, rtol=1e-4, atol=1e-5)
        done = batch.context_lengths.tolist()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, FP8])
def test_the_cache_rounds_every_magnitude_as_torch_does(ops, dtype):
    ops.cache_dtype = dtype
    ties = torch.arange(0x3000, 0x4800, 4, dtype=torch.int32).mul(1 << 16).add(1 << 15).view(torch.float32)
    special = torch.tensor([0, 448, 464, 65504, 65520, 3.4e38, 1.0625, 1 + 2**-11, torch.nan])
    values = torch.cat([torch.randn(2000) * 2.0 ** torch.randint(-28, 18, (2000,)), ties, special, -special])
    cache = ops.new_cache(1, 16, 1, len(values), (1.0, 1.0) if dtype == FP8 else None)
    zeros = torch.zeros(1, 1, len(values))
    found = step(ops, cache, make_batch([[0]], [0], [1]), (zeros, zeros, values[None, None], torch.zeros(1, 0)))
    wanted = (values.clamp(-448, 448) if dtype == FP8 else values).to(dtype).float()
    assert_close(found[0], wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("done", "new", "window"), [(47, 1, 16), (100, 1, 1), (90, 30, 20), (1050, 1, 40), (1050, 3, 600)]
)
def test_blocks_before_the_window_do_not_matter(ops, reference, done, new, window):
    table = torch.randperm(69)[None]
    prompt, inputs = random_inputs(done, 2, 1, 8, 8), random_inputs(new, 2, 1, 8, 8)
    passed = (done - window + 1) // 16
    for backend in (ops, reference):
        cache = backend.new_cache(70, 16, 1, 8)
        backend.rope_and_cache(*prompt, cache, make_batch(table, [0], [done]))
        batch = make_batch(table.clone(), [done], [new])
        wanted = step(backend, cache, batch, inputs, window)
        cache.keys[69] = cache.values[69] = torch.nan
        batch.block_tables[0, :passed] = 69
        assert torch.equal(step(backend, cache, batch, inputs, window), wanted)


@pytest.mark.parametrize("size", [96, 256, 512])
def test_large_heads(ops, reference, size):
    batch, inputs = make_batch([[1, 0]], [0], [17]), random_inputs(17, 2, 1, size, size // 4)
    ops.cache_dtype = reference.cache_dtype = torch.bfloat16
    found, wanted = (step(o, o.new_cache(2, 16, 1, size), batch, inputs) for o in (ops, reference))
    assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("window", [None, 5])
def test_sinks_and_looking_ahead(ops, reference, window):
    """The second picture lies across a segment's end, so its first tokens see into the next segment."""
    table, sinks = torch.randperm(34).view(1, 34), torch.tensor([-torch.inf, 1, 6, 200])
    ahead = int32([0, 2, 1, 0, 0, *range(19, -1, -1), 0])
    prompt, inputs = random_inputs(500, 4, 2, 8, 8), random_inputs(26, 4, 2, 8, 8)
    outputs = []
    for backend in (ops, reference):
        cache = backend.new_cache(34, 16, 2, 8)
        backend.rope_and_cache(*prompt, cache, make_batch(table, [0], [500]))
        batch = make_batch(table, [500], [26])
        options = ({"sinks": sinks}, {"ahead": ahead}, {"sinks": sinks, "ahead": ahead})
        outputs.append([step(backend, cache, batch, inputs, window, **chosen) for chosen in options])
    assert_close(*outputs)


@pytest.mark.parametrize(
    ("ahead", "message"),
    [([0, 0, 1, 0], "not in its step"), ([0, -1, 0, 0], "not in its step"), ([2, 0, 0, 0], "less far")],
)
def test_looking_ahead_out_of_order_is_an_error(ops, ahead, message):
    batch, inputs = make_batch([[0], [1]], [0, 0], [3, 1]), random_inputs(4, 1, 1, 8, 8)
    with pytest.raises(RuntimeError, match=message):
        step(ops, ops.new_cache(2, 16, 1, 8), batch, inputs, ahead=int32(ahead))


def test_without_angles_nothing_is_rotated(ops, reference):
    *projections, _ = random_inputs(20, 4, 2, 16, 16)
    unturned = torch.cat([torch.ones(20, 8), torch.zeros(20, 8)], 1)
    batch = make_batch([[1, 0]], [0], [20])
    for backend in (ops, reference):
        wanted = step(backend, backend.new_cache(2, 16, 2, 16), batch, (*projections, unturned))
        assert torch.equal(step(backend, backend.new_cache(2, 16, 2, 16), batch, (*projections, None)), wanted)


@pytest.mark.parametrize("window", [None, 20])
def test_chunking_changes_nothing(ops, window):
    inputs, table = random_inputs(50, 6, 2, 16, 16), [[3, 1, 4, 2]]
    whole = step(ops, new_cache(ops, torch.bfloat16, 2, 16), make_batch(table, [0], [50]), inputs, window)
    cache = new_cache(ops, torch.bfloat16, 2, 16)
    for start, stop in ((0, 17), (17, 18), (18, 49), (49, 50)):
        part = step(ops, cache, make_batch(table, [start], [stop - start]), [x[start:stop] for x in inputs], window)
        assert torch.equal(part, whole[start:stop])


@pytest.mark.parametrize("window", [None, 3, 600])
def test_long_contexts_are_right_whether_or_not_threads_split_them(ops, reference, window):
    inputs, table = random_inputs(1100, 2, 1, 8, 8), torch.randperm(69)[None]
    cache, prompt = ops.new_cache(69, 16, 1, 8), make_batch(table, [0], [1100])
    whole = step(ops, cache, prompt, inputs, window)
    assert_close(whole, step(reference, reference.new_cache(69, 16, 1, 8), prompt, inputs, window))
    for start, stop in ((511, 512), (512, 513), (1022, 1028), (1099, 1100)):
        part = step(ops, cache, make_batch(table, [start], [stop - start]), [x[start:stop] for x in inputs], window)
        assert torch.equal(part, whole[start:stop])


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
@pytest.mark.parametrize("poisoned", [1, 2], ids=["keys", "values"])
def test_nan_reaches_its_request_but_not_the_next_user_of_the_block(ops, dtype, poisoned):
    cache, inputs = new_cache(ops, dtype, 1, 24), random_inputs(16, 1, 1, 24, 24)
    inputs[poisoned][3:] = torch.nan
    assert step(ops, cache, make_batch([[14]], [0], [16]), inputs)[3:].isnan().all()
    assert step(ops, cache, make_batch([[14]], [0], [3]), random_inputs(3, 1, 1, 24, 24)).isfinite().all()


def test_padding_rows_leave_the_cache_alone(ops):
    cache = new_cache(ops, torch.float32, 1, 16)
    batch = replace(make_batch([[0]], [0], [1]), slots=int32([-1]), context_lengths=int32([0]))
    assert (step(ops, cache, batch, random_inputs(1, 2, 1, 16, 16)) == 0).all()
    assert not cache.keys.any() and not cache.values.any()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"slots": int32([240])}, "slot is outside"),
        ({"block_tables": int32([[15]])}, "block is outside"),
        ({"block_tables": int32([[-1]])}, "block is outside"),
        ({"context_lengths": int32([17])}, "context length"),
        ({"query_starts": int32([0, 2])}, "do not fit"),
    ],
)
def test_indices_outside_the_cache_are_errors(ops, damage, message):
    batch = replace(make_batch([[0]], [0], [1]), **damage)
    with pytest.raises(RuntimeError, match=message):
        step(ops, new_cache(ops, torch.float32, 1, 16), batch, random_inputs(1, 1, 1, 16, 16))
