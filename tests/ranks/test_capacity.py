import pytest

from quantserve.errors import OutOfMemory
from quantserve.options import make_options
from quantserve.ranks import host
from quantserve.ranks.capacity import Room, fit_capacity, wanted_capacity

GIB, MIB = 2**30, 2**20


def fit(rooms, device="cuda", model_limit=131072, **keywords):
    options = make_options("m", **keywords)
    return fit_capacity(wanted_capacity(options, options.max_model_len or model_limit, device), rooms, options, device)


def test_the_tightest_rank_decides():
    assert fit([Room(40 * GIB, 2 * MIB, 0), Room(30 * GIB, 1 * MIB, 0)]).blocks == 20480


def test_the_context_shrinks_to_the_cache_unless_it_was_asked_for():
    assert fit([Room(2 * GIB, 2 * MIB, 0)]).max_model_len == 16384
    with pytest.raises(OutOfMemory, match=r"16384 tokens.*--gpu-memory-utilization"):
        fit([Room(2 * GIB, 2 * MIB, 0)], max_model_len=32768)


def test_recurrent_state_limits_the_seats():
    capacity = fit([Room(30 * GIB, MIB, 150 * MIB)], speculative_config={"method": "mtp", "num_speculative_tokens": 1})
    assert capacity.seats == 51
    assert capacity.blocks * MIB + capacity.seats * 2 * 150 * MIB <= 30 * GIB


def test_a_cpu_takes_a_modest_share_unless_a_long_context_is_asked_for():
    assert fit([Room(100 * GIB, 4 * MIB, 0)], "cpu").blocks == 1024
    assert fit([Room(100 * GIB, 4 * MIB, 0)], "cpu", max_model_len=65536).blocks == 4096


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "150000 100000", "memory.max": str(GIB), "memory.stat": f"anon {MIB}\nfile {GIB}\nshmem 0"},
        {
            "cpu/cpu.cfs_quota_us": "50000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": str(GIB),
            "memory/memory.stat": f"total_cache {GIB}\ntotal_rss {MIB}",
        },
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limits_are_respected(tmp_path, monkeypatch, files):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.usable_cores(tmp_path) == 1
    assert host.available_memory(tmp_path) == GIB - MIB
