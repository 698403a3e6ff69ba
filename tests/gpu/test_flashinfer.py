"""The choice of FlashInfer for decoding. Its kernel needs a GPU, so elsewhere the reference stands in for it."""

from dataclasses import replace

import pytest

from quantserve_kernels.cuda import TritonOps, decode_selection
from quantserve_kernels.cuda.decode_selection import DecodeSelector
from quantserve_kernels.ops import KVCache
from tests.support.gpu_checks import assert_near, strided
from tests.support.gpu_inputs import PAGE, make_batch


@pytest.fixture
def start(ops, reference, monkeypatch):
    """Gives ops, and the batch sizes of the stand-in's calls from then on. `slowdown` takes the contexts' lengths."""
    for name, value in {"BEYOND_CACHE": 2**14, "_WORKSPACE_BYTES": 16, "_USUAL": 40, "_LONG": 90, "_SHORT": 9}.items():
        monkeypatch.setattr(decode_selection, name, value)

    def start(slowdown, fault=None):
        calls = []

        def xqa(*, query, kv_cache, block_tables, seq_lens, bmm1_scale, out, kv_layout, **unused):
            assert query.is_contiguous() and kv_layout == "HND"
            calls.append(len(query))
            if fault == "reads whole pages":
                seq_lens = (seq_lens + PAGE - 1) // PAGE * PAGE
            batch = make_batch([(1, 1)] * len(query), ops.device)
            batch = replace(batch, block_tables=block_tables, context_lengths=seq_lens)
            result = reference.attention(query, KVCache(*kv_cache, 1, 16, PAGE), batch, bmm1_scale).view(out.shape)
            out.copy_(result * (1.05 if fault == "wrong in a batch" and len(query) > 2 else 1))
            if fault == "has no compiler":
                raise RuntimeError("Could not find nvcc")

        def timer(device, calls):
            is_theirs = calls[0].func == fresh.decode_selector.attend
            return slowdown(calls[0].args[2].context_lengths.tolist()) if is_theirs else 1

        fresh = TritonOps(ops.device, ops.dtype, replace(ops.gpu, capability=90))
        fresh.decode_selector._timer, fresh.decode_selector._xqa = timer, xqa
        fresh.expect_attention(2, 1, 16, PAGE)
        fresh.decode_selector.measure(4)
        calls.clear()
        return fresh, calls

    return start


def assert_attends(ops, reference, sequences, heads=2, dim=16, **extras):
    batch = make_batch(sequences, ops.device)
    cache, q = ops.new_cache(batch.block_tables.numel(), PAGE, 1, dim), strided(ops, len(batch.slots), heads, dim)
    cache.keys.normal_(), cache.values.normal_()
    is_real = batch.slots >= 0
    found, expected = (each.attention(q, cache, batch, dim**-0.5, **extras) for each in (ops, reference))
    assert_near(found[is_real], expected[is_real])
    assert found.isfinite().all()


def test_it_takes_only_plain_decode_steps_of_the_sizes_where_it_wins(start, reference):
    """For one stream it is barely faster. For two, one long context slows it."""
    ops, calls = start(lambda lengths: {1: 0.95, 2: 0.5 if len(set(lengths)) == 1 else 2, 4: 0.5}[len(lengths)])
    three = [(1, 20), (1, 5), (1, 0)]
    assert_attends(ops, reference, three)
    for sequences in three[:1], three[:2], [(2, 20), (1, 5), (0, 0)]:
        assert_attends(ops, reference, sequences)
    assert_attends(ops, reference, three, window=3)
    assert_attends(ops, reference, three, heads=1)
    assert calls == [3]


@pytest.mark.parametrize("fault", ["wrong in a batch", "reads whole pages", "has no compiler"])
def test_a_failure_drops_it_for_every_size(start, reference, caplog, fault):
    ops, calls = start(lambda lengths: 0.5, fault)
    assert_attends(ops, reference, [(1, 20)])
    assert not calls and "Dropped kernel 'flashinfer'" in caplog.text


@pytest.mark.gpu
def test_the_real_kernel_passes_its_check(ops, reference, caplog):
    pytest.importorskip("flashinfer", reason="needs the gpu-libraries extra")
    if ops.gpu.capability < 90:
        pytest.skip("XQA needs sm_90 or later")
    times = iter([1, 2] * 100)
    ops.decode_selector = DecodeSelector(ops.gpu, ops.dtype, ops.guard, lambda device, calls: next(times))
    ops.expect_attention(4, 1, 128, PAGE)
    ops.decode_selector.measure(256)
    assert "Dropped" not in caplog.text
    assert_attends(ops, reference, [(1, 9000), (1, 17), (1, 0)], heads=4, dim=128)
