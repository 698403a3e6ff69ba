"""Child processes take a call, may die of it, and never outlive their parent."""

import operator
import os
import signal
import subprocess
import sys
import tracemalloc

import psutil
import pytest

from quantserve.api.children import ChildDied, in_child
from tests.support.scripted import eventually

# It waits in the child, which has told the test its id.
BUSY_PARENT = """
from quantserve.api.children import in_child
in_child(exec, "import os, time; print(os.getpid(), flush=True); time.sleep(600)")
"""


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_child_is_kept_after_an_error_whose_traceback_comes_back():
    child = in_child(os.getpid)
    with pytest.raises(ZeroDivisionError) as caught:
        in_child(operator.truediv, 1, 0)
    assert "Traceback" in caught.value.__notes__[0]
    assert in_child(os.getpid) == child != os.getpid()


def test_a_child_that_dies_fails_only_the_call_that_it_had():
    with pytest.raises(ChildDied):
        in_child(signal.raise_signal, signal.SIGKILL)
    idle = in_child(os.getpid)
    os.kill(idle, signal.SIGKILL)
    os.waitid(os.P_PID, idle, os.WEXITED | os.WNOWAIT)
    assert in_child(os.getpid) != idle


def test_large_bytes_are_not_copied_on_their_way():
    sent = bytes(8 << 20)
    tracemalloc.start()
    try:
        received = in_child(bytes, sent)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert received == sent
    assert peak < 1.5 * len(sent)


def test_a_busy_child_ends_with_a_parent_that_is_killed():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", BUSY_PARENT], stdout=subprocess.PIPE, env=environment) as parent:
        child = int(parent.stdout.readline())
        parent.kill()
    eventually(lambda: has_ended(child))
