"""What verifying adapters frees on other threads goes back to the system."""

import platform
import subprocess
import sys

import pytest

# In a process of its own, whose heaps have no history.
PROGRAM = """
import threading
import psutil
from quantserve.heap import shrinking_heaps, trim_heap

def resident():
    return psutil.Process().memory_info().rss >> 20

blocks = [None] * 12

def work():
    for index in range(len(blocks)):
        blocks[index] = b"x" * (4 << 20)

bytearray(31 << 20)  # as loading does, this makes malloc keep such blocks
before = resident()
with shrinking_heaps():
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    held = resident()
    blocks.clear()
trim_heap()
print(held - before, resident() - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="measures glibc's heap")
def test_the_end_of_a_threads_heap_is_returned():
    held, kept = map(int, subprocess.check_output([sys.executable, "-c", PROGRAM]).split())
    assert held > 40
    assert kept < 10
