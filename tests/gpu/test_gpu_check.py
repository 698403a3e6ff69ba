"""`make gpu-check` at toy size, so that it does not fail on its first day."""

import os
import subprocess
import sys

import pytest

from benchmarks import gpu_check
from quantserve_kernels.cuda.gpu import INTERPRETED
from tests.support.gpu_inputs import SCHEMES

ABSENT_FROM_A_BARE_BOX = "fastapi grpc hypothesis llguidance PIL pydantic quantserve_kernels.cpu ray transformers"


def run_bare(code, interpret):
    hide = f"import sys; sys.modules.update(dict.fromkeys({ABSENT_FROM_A_BARE_BOX.split()}))\n"
    settings = {"PYTHONPATH": ".:kernels:worker", "TRITON_INTERPRET": str(int(interpret)), "CUDA_VISIBLE_DEVICES": ""}
    settings["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    command = [sys.executable, "-c", hide + code]
    return subprocess.run(command, cwd=gpu_check.ROOT, env=os.environ | settings, capture_output=True, text=True)


@pytest.mark.skipif(not INTERPRETED, reason="on a GPU the benchmarks run at full size instead")
def test_the_benchmarks_run_and_the_tests_import_on_a_bare_box():
    done = run_bare(
        "import pytest; from benchmarks.gpu_check import main\n"
        "sys.exit(main(['--no-tests']) or pytest.main(['tests/gpu', '--collect-only', '-qq']))",
        interpret=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [line[:14].strip() for line in done.stdout.splitlines() if "GB/s" in line]
    assert rows == ["unquantized", "torch int4", *SCHEMES, *["unquantized", "int4"] * 2]


def test_without_a_gpu_the_errors_say_what_to_do():
    done = run_bare(
        "import quantserve; from benchmarks.gpu_check import main\n"
        "assert main([]) == 1\n"
        "try: quantserve.Engine('tests/fixtures/tiny/base', kernels='triton')\n"
        "except quantserve.QuantServeError as error: print(error)",
        interpret=False,
    )
    assert done.returncode == 0, done.stderr
    assert "make gpu-compile" in done.stdout and "TRITON_INTERPRET=1" in done.stdout


def test_a_failed_row_fails_the_table_and_a_late_one_is_left_out(capsys):
    def measure(name):
        return 10**9, [1 / {"base": 1, "quick": 2}[name]]

    outcomes = gpu_check.table("", ["a"], ["base", "broken", "quick"], measure, str, deadline=float("inf"))
    assert outcomes == {"measured": 2, "FAILED": 1}
    assert gpu_check.table("", ["a"], ["late"], measure, str, deadline=0) == {"not run": 1}
    printed = capsys.readouterr().out
    assert "FAILED" in printed and "2 GB/s 2.00x" in printed and "not run" in printed


def test_tests_that_fail_or_overrun_fail_the_check(tmp_path):
    good, bad = tmp_path / "test_good.py", tmp_path / "test_bad.py"
    good.write_text("def test_it(): assert True")
    bad.write_text("def test_it(): assert False")
    assert gpu_check.run_tests([good], 1)
    assert not gpu_check.run_tests([bad, good], 2)
    assert not gpu_check.run_tests([good], 1, seconds=0)
