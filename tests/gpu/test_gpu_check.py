"""`make gpu-check` at toy size, so that it does not fail on its first day."""

import os
import subprocess
import sys

import pytest

from benchmarks import gpu_check
from benchmarks.gpu_results import Results
from quantserve_kernels.cuda.gpu import INTERPRETED
from tests.support.gpu_inputs import SCHEMES

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="on a GPU the check itself runs instead")

ABSENT_FROM_A_BARE_BOX = "fastapi grpc hypothesis llguidance pydantic quantserve_kernels.cpu ray"
TESTS = """
import os, pytest

@pytest.mark.parametrize("case", [1, 2])
def test_passes(case): pass
def test_fails(): assert 1 + 1 == 3
def test_crashes(): os.kill(os.getpid(), 9)
def test_skips(): pytest.skip("needs two")
"""


@pytest.fixture
def results(tmp_path):
    return Results.start(tmp_path / "out")


def run_bare(code, results, interpret):
    hide = f"import sys; sys.modules.update(dict.fromkeys({ABSENT_FROM_A_BARE_BOX.split()}))\n"
    settings = {"PYTHONPATH": ".:kernels:proto:worker", "TRITON_INTERPRET": str(int(interpret))}
    settings |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", gpu_check.FOLDER_VARIABLE: str(results.folder)}
    command = [sys.executable, "-c", hide + code]
    return subprocess.run(command, cwd=gpu_check.ROOT, env=os.environ | settings, capture_output=True, text=True)


def test_the_benchmarks_run_and_the_tests_import_on_a_bare_box(results):
    done = run_bare(
        "import pytest; from benchmarks.gpu_measure import main\n"
        "for job in 'machine', 'model 8B bf16', 'model 30B-A3B int4', 'products', 'experts': main(*job.split())\n"
        # Only the server needs the wheels.
        "sys.exit(pytest.main(['tests/gpu', '--ignore=tests/gpu/test_serve.py', '--collect-only', '-qq']))",
        results,
        interpret=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [entry["row"] for entry in results.of_kind("speed")]
    assert rows[:4] == ["bf16", "bf16", "int4", "int4"] and rows[-2:] == ["bf16", "int4"]
    assert set(rows[4:-2]) == {"bf16", "torch int4", *SCHEMES}
    [problem] = results.of_kind("job")
    assert "gpu_wheels.txt" in problem["why"]


def test_without_a_gpu_it_says_so_and_stops(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    assert gpu_check.main(["--out", str(tmp_path)]) == 1
    assert "make gpu-compile" in capsys.readouterr().out
    assert "make gpu-compile" in (tmp_path / "report.txt").read_text()


def test_each_test_runs_once_with_first_cases_first_and_a_crash_costs_only_itself(results, tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    gpu_check.Check(results, tmp_path, 600).test([tmp_path / "test_some.py"], 1, 1)
    began = [entry["name"].partition("::test_")[2] for entry in results.of_kind("began")]
    assert began == ["passes[1]", "fails", "crashes", "skips", "passes[2]"]
    report = (results.folder / "report.txt").read_text()
    assert "2 passed, 1 failed, 1 did not finish, 1 skipped" in report and "assert (1 + 1) == 3" in report
    assert "def test_fails" in (results.folder / "log.txt").read_text()


def test_a_job_that_overruns_is_ended_and_what_it_said_is_kept(results, tmp_path, monkeypatch):
    started = []

    def wait_until_it_has_spoken(process, seconds):
        started.append(process)
        while "so far" not in (results.folder / "log.txt").read_text():
            assert process.poll() is None
        raise subprocess.TimeoutExpired("job", seconds)

    check = gpu_check.Check(results, tmp_path, 600)
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "slow.py").write_text("import time; print('so far'); time.sleep(600)")
    with monkeypatch.context() as patch:
        patch.setattr(subprocess.Popen, "wait", wait_until_it_has_spoken)
        assert check.run("slow", ["slow"], float("inf")) is None
    assert started[0].wait(60) < 0
    assert (results.folder / "log.txt").read_text().startswith("[slow] so far")


def test_the_report_compares_with_bf16_and_the_memory_and_the_status_tells_failed_from_left_out(results):
    results.add("machine", text="A GPU", bandwidth=2e12)
    results.add_speed("8B", "bf16", "decode", 0.010, 16e9)
    results.add_speed("8B", "int4", "decode", 0.004, 4e9)
    assert "4.00 ms  2.50x  50%" in results.write_report()
    assert results.exit_status() == 0
    results.add("collected", count=1)
    assert results.exit_status() == 2
    results.add("job", name="experts", outcome="failed")
    assert results.exit_status() == 1
