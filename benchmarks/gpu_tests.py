"""One of `make gpu-check`'s test processes. Each takes the next test that no other has claimed.

python -m benchmarks.gpu_tests CLAIMS LAST_START PATH...
"""

import fcntl
import gc
import hashlib
import os
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
import torch

from benchmarks.gpu_check import TEST_AGAIN
from benchmarks.gpu_results import Results

_FIRST = ("test_serve", "graphs", "test_end_to_end")  # they pass through most of the code, and take longest
_ALONE = "large_offsets"  # these take 4 to 13 GB each


def in_order(items):
    """Every test's first case comes before any second case, so that an overrun still leaves no kernel untried."""
    seen = Counter()
    places = {}
    for item in items:
        function = item.nodeid.partition("[")[0]
        urgency = next((place for place, word in enumerate(_FIRST) if word in function), len(_FIRST))
        turn = 0 if urgency == 0 else seen[function]
        places[item] = turn, urgency
        seen[function] += 1
    return sorted(items, key=places.get)


class Taker:
    """A pytest plugin. It records a failure at once: pytest would print it only at the end."""

    def __init__(self, claims, last_start):
        self._claims = claims
        self._last_start = last_start
        self._results = Results()
        self._reports = []

    def pytest_collectreport(self, report):
        if not report.passed:
            self._record(report.nodeid, [report])

    def pytest_runtest_logreport(self, report):
        self._reports.append(report)

    def pytest_runtestloop(self, session):
        self._results.add("collected", count=len(session.items))
        for item in in_order(session.items):
            if time.time() > self._last_start:
                break
            if self._claim(item):
                self._run(item)
        return True

    def _claim(self, item):
        try:
            (self._claims / hashlib.sha256(item.nodeid.encode()).hexdigest()).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def _run(self, item):
        self._results.add("began", name=item.nodeid)
        self._reports.clear()
        with open(self._claims / "alone", "w") as lock:
            if _ALONE in item.nodeid:
                fcntl.flock(lock, fcntl.LOCK_EX)
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
            sys.last_value = sys.last_traceback = sys.last_exc = None  # they hold a failed test's tensors
            fault = _free_gpu()
        self._record(item.nodeid, self._reports, fault)
        if fault:
            os._exit(TEST_AGAIN)

    def _record(self, name, reports, fault=None):
        entry = {"name": name, "outcome": "passed", "seconds": sum(getattr(each, "duration", 0) for each in reports)}
        for report in reports:
            if report.skipped:
                entry |= {"outcome": "skipped", "why": str(getattr(report, "wasxfail", None) or report.longrepr[-1])}
            elif report.failed:
                print(f"\nFAILED {name}\n{report.longreprtext}", *(text for _, text in report.sections), sep="\n")
                errors = [line[1:].strip() for line in report.longreprtext.splitlines() if line.startswith("E ")]
                entry |= {"outcome": "failed", "why": errors[0] if errors else ""}
                break
        if fault and entry["outcome"] != "failed":
            entry |= {"outcome": "failed", "why": fault}
        self._results.add("test", **entry)


def _free_gpu():
    """Returns the fault, if a kernel has left one. No later call in this process can then succeed."""
    if not torch.cuda.is_initialized():
        return None
    try:
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None


def main():
    claims, last_start, *paths = sys.argv[1:]
    flags = ["-qq", "--no-summary", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    status = pytest.main([*flags, *paths], plugins=[Taker(Path(claims), float(last_start))])
    return 0 if status == pytest.ExitCode.TESTS_FAILED else status  # those are recorded


if __name__ == "__main__":
    sys.exit(main())
