import pytest

from quantserve.runner import host

GIB, MIB = 2**30, 2**20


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
