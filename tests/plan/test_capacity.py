import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantserve.errors import OutOfMemory
from quantserve.models.describe.caches import FULL, RECURRENT, CacheKind
from quantserve.options import make_options
from quantserve.plan.capacity import CacheCosts, fit_capacity, wanted_capacity
from quantserve.plan.enough_cache import check_capacity

GIB, MIB = 2**30, 2**20
WINDOW = CacheKind(1024)


def fit(*ranks, device="cuda", model_limit=131072, image_tokens=0, **keywords):
    """A rank is its free bytes, and what a block or slot of each kind costs it."""
    options = make_options("m", device=device, **keywords)
    free, costs = [free for free, _ in ranks], [CacheCosts(groups=groups) for _, groups in ranks]
    wanted = wanted_capacity(options, options.max_model_len or model_limit, costs, image_tokens=image_tokens)
    capacity = fit_capacity(wanted, costs, free, options)
    check_capacity(capacity, wanted, free, options)
    return capacity


def test_the_tightest_rank_decides():
    assert fit((40 * GIB, {FULL: 2 * MIB}), (30 * GIB, {FULL: MIB})).cache == {FULL: 20480}


def test_the_context_shrinks_to_the_cache_unless_it_was_asked_for():
    assert fit((2 * GIB, {FULL: 2 * MIB})).max_model_len == 16384
    with pytest.raises(OutOfMemory, match=r"16384 tokens.*--gpu-memory-utilization"):
        fit((2 * GIB, {FULL: 2 * MIB}), max_model_len=32768)


def test_a_budget_beyond_the_free_memory_is_refused():
    with pytest.raises(OutOfMemory, match=r"asks for 3.00 GiB, but a rank has only 2.00 GiB"):
        fit((2 * GIB, {FULL: MIB}), kv_cache_memory_bytes="3Gi")


def test_recurrent_state_limits_the_requests():
    speculation = {"method": "mtp", "num_speculative_tokens": 1}
    assert fit((30 * GIB, {FULL: MIB, RECURRENT: 150 * MIB}), speculative_config=speculation).max_requests == 51


def test_checkpoints_get_only_what_the_context_leaves():
    rank = 10 * GIB, {FULL: MIB, RECURRENT: 128 * MIB}
    capacity = fit(rank, max_num_seqs=2)
    assert (capacity.max_model_len, capacity.cache[RECURRENT]) == (131072, 2 + 7)
    assert fit(rank, max_num_seqs=2, enable_prefix_caching=False).cache[RECURRENT] == 2


def test_a_window_serves_a_context_longer_than_its_cache():
    capacity = fit((128 * MIB, {WINDOW: MIB}), max_model_len=131072)
    assert capacity.cache == {WINDOW: 128}
    assert fit((48 * MIB, {WINDOW: MIB})).max_model_len == 768


def test_a_step_and_a_window_have_room_for_an_image_that_cannot_be_cut():
    options = {"image_tokens": 1120, "max_num_batched_tokens": 64, "max_num_seqs": 8}
    capacity = fit((136 * MIB, {WINDOW: MIB}), **options)
    assert (capacity.most_rows, capacity.max_model_len) == (1120 + 7, 131072)
    assert fit((135 * MIB, {WINDOW: MIB}), **options).max_model_len == 135 * 16


def test_windows_take_as_many_bytes_as_full_attention_and_fewer_if_the_context_needs_the_room():
    rank = 10 * GIB, {FULL: MIB, WINDOW: 4 * MIB}
    assert fit(rank).cache == {FULL: 5120, WINDOW: 1280}
    assert fit(rank, max_model_len=131072).cache == {FULL: 8192, WINDOW: 512}


@pytest.mark.parametrize("groups", [{FULL: 3 * MIB, WINDOW: MIB}, {FULL: MIB, CacheKind(8192): 3 * MIB}])
def test_windows_that_would_save_little_hold_as_many_short_requests_as_full_attention(groups):
    assert set(fit((8 * GIB, groups)).cache.values()) == {2048}


def test_a_cpu_takes_a_modest_share_unless_a_long_context_is_asked_for():
    assert fit((100 * GIB, {FULL: 4 * MIB}), device="cpu").cache == {FULL: 1024}
    assert fit((100 * GIB, {FULL: 4 * MIB}), device="cpu", max_model_len=65536).cache == {FULL: 4096}


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.dictionaries(st.sampled_from([FULL, WINDOW, CacheKind(100), RECURRENT]), st.integers(1, 4 * MIB), min_size=1),
    st.integers(1, 4 * GIB),
    st.integers(1, 256),
)
def test_the_stated_budget_is_never_exceeded(groups, budget, requests):
    try:
        capacity = fit((8 * GIB, groups), device="cpu", kv_cache_memory_bytes=budget, max_num_seqs=requests)
    except OutOfMemory:
        assert budget < 80 * sum(groups.values())
    else:
        assert CacheCosts(groups=groups).of(capacity.cache) <= budget
        assert capacity.cache.get(RECURRENT, requests) >= capacity.max_requests >= 1
