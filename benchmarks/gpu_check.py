"""Test the GPU path on this machine, then time it at real models' sizes. Needs no network and no install.

make gpu-check ARGS="--only speed"

Every job is a process of its own, so a fault spoils one CUDA context and a hang costs one job.
"""

import argparse
import contextlib
import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.gpu_results import FOLDER_VARIABLE, Results

ROOT = Path(__file__).parents[1]
PACKAGES = [ROOT, ROOT / "kernels", ROOT / "proto", ROOT / "worker"]
# The most telling first.
MODELS = [("8B", "bf16"), ("8B", "int4"), ("30B-A3B", "int4"), ("30B-A3B", "bf16")]
MODELS += [("8B", "nvfp4"), ("8B", "nf4"), ("8B", "fp8")]
TEST_AGAIN = 75  # a test process's exit status once a fault has spoilt its context

_TESTS_SHARE = 0.4  # of the time, before anything is timed. Tests also get what timing leaves
_GRACE_SHARE = 0.05  # for a test that has begun
_JOB_SHARE = 0.25  # the most for one timed job
_PROCESS_BYTES = 6 * 2**30  # of GPU memory for each process, on average


class Check:
    def __init__(self, results, scratch, seconds):
        self.results = results
        self._scratch = scratch
        self._seconds = seconds
        self._end = time.time() + seconds
        self._running = set()
        self._writing = threading.Lock()
        self._environment = os.environ | {
            FOLDER_VARIABLE: str(results.folder),
            "PYTHONPATH": os.pathsep.join(map(str, [scratch / "site", *PACKAGES, *_inherited_path()])),
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "HF_HUB_OFFLINE": "1",
            "XDG_CACHE_HOME": str(scratch / "cache"),  # kernels are chosen afresh; Triton's own cache is kept
        }
        (scratch / "claims").mkdir()

    def run(self, name, arguments, until, **variables):
        """A module of ours, whose output goes to the log line by line. Returns its status, or None if time ran out."""
        seconds = min(until, self._end) - time.time()
        if seconds <= 0:
            return None
        process = subprocess.Popen(
            [sys.executable, "-m", *map(str, arguments)],
            cwd=ROOT,
            env=self._environment | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self._running.add(process)
        copier = threading.Thread(target=self.results.copy_to_log, args=(name, process.stdout), daemon=True)
        copier.start()
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGABRT)  # so that the log shows where it stood
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)
            return None
        finally:
            _kill_group(process)
            self._running.discard(process)
            copier.join(1)
            with self._writing:
                self.results.write_report()

    def stop(self):
        self._end = 0
        for process in list(self._running):
            _kill_group(process)

    def measure(self, *arguments):
        name = " ".join(arguments)
        print(f"{self._end - time.time():4.0f} s left: {name}", flush=True)
        status = self.run(name, ["benchmarks.gpu_measure", *arguments], time.time() + self._seconds * _JOB_SHARE)
        if status:
            self.results.add("job", name=name, outcome="failed", why=self.results.end_of_log(name))
        elif status is None:
            self.results.add("job", name=name, outcome="out of time")
        return status == 0

    def test(self, paths, processes, share, beside=()):
        """`beside` are other jobs, which get a third of the processes until they are done."""
        last_start = min(time.time() + self._seconds * share, self._end - self._seconds * _GRACE_SHARE)
        until = last_start + self._seconds * _GRACE_SHARE
        print(f"{self._end - time.time():4.0f} s left: {processes} processes test and compile", flush=True)

        def take_tests(number):
            arguments = ["benchmarks.gpu_tests", self._scratch / "claims", last_start, *paths]
            name, status = f"tests {number}", TEST_AGAIN
            while status == TEST_AGAIN and time.time() < last_start:
                before = self.results.count("began")
                status = self.run(name, arguments, until, OMP_NUM_THREADS="1")
                if status not in (0, None, TEST_AGAIN):
                    self.results.add("job", name=name, outcome="failed", why=self.results.end_of_log(name))
                    if status < 0 and self.results.count("began") > before:  # a test crashed it
                        status = TEST_AGAIN

        jobs = [partial(take_tests, number) for number in range(processes if paths else 0)]
        at = processes - processes // 3
        jobs[at:at] = [partial(job, until) for job in beside]
        with ThreadPoolExecutor(processes) as pool:
            try:
                for job in [pool.submit(job) for job in jobs]:
                    job.result()
            except BaseException:
                self.stop()
                raise

    def compile_for(self, model, format, until):
        """Fills Triton's cache while the cores are free. What it times on a busy GPU is thrown away."""
        arguments = ["benchmarks.gpu_measure", "compile", model, format]
        cache = str(self._scratch / f"cache-{model}-{format}")
        self.run(f"compile {model} {format}", arguments, until, XDG_CACHE_HOME=cache, OMP_NUM_THREADS="1")


def _inherited_path():
    return [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]


def _kill_group(process):
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def run_all(check, options):
    if not check.measure("machine"):
        return
    [machine] = check.results.of_kind("machine")
    processes = max(1, min(len(os.sched_getaffinity(0)), machine["memory"] // _PROCESS_BYTES))
    paths = options.tests if options.only != "speed" else []
    if options.only == "tests":
        check.test(paths, processes, 1)
        return
    check.test(paths, processes, _TESTS_SHARE, [partial(check.compile_for, *model) for model in MODELS])
    for model in MODELS:
        check.measure("model", *model)
    if check.results.unstarted_tests():
        check.test(paths, processes, 1)
    check.measure("products")
    check.measure("experts")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tests", nargs="*", default=["tests/gpu"], help="test files or folders (tests/gpu)")
    parser.add_argument("--only", choices=("tests", "speed"), help="give all the time to one part")
    parser.add_argument("--seconds", type=float, default=570, help="when to stop, whatever is left (570)")
    parser.add_argument("--out", type=Path, default=os.environ.get("OUT") or ROOT / "build/gpu-check")
    parser.add_argument("--wheels", type=Path, default=ROOT / ".cache/wheels", help="wheels to use for this run")
    options = parser.parse_args(arguments)

    results = Results.start(options.out.resolve())
    print(f"Results go to {results.folder} as they come.", flush=True)
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
        check = Check(results, Path(scratch), options.seconds)
        for wheel in options.wheels.glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(Path(scratch, "site"))
        try:
            run_all(check, options)
        finally:
            check.stop()
            print(f"\n{results.write_report()}", flush=True)
    return results.exit_status()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the jobs end with us
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a job that overruns is aborted
    sys.exit(main())
