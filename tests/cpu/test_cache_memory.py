"""A cache takes memory as it is used or touched, and until then is counted as promised."""

import ctypes
import mmap
import platform
import threading

import pytest
import torch

from quantserve.runner import cache_toucher
from quantserve_kernels.cpu import NativeOps
from quantserve_kernels.cpu.cache_memory import CacheMemory, promised_bytes

SIZE = (5 << 20) + mmap.PAGESIZE
RELEASE = tuple(int(part) for part in platform.release().split(".")[:2] if part.isdigit())

pytestmark = pytest.mark.skipif(platform.system() != "Linux" or RELEASE < (5, 14), reason="needs Linux 5.14")


def resident_bytes(tensor):
    pages = ctypes.create_string_buffer(tensor.nbytes // mmap.PAGESIZE)
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes), pages) == 0
    return sum(page & 1 for page in pages.raw) * mmap.PAGESIZE


def test_touching_makes_the_rest_resident_and_changes_no_byte():
    memory = CacheMemory()
    cache = memory.take(SIZE)
    cache[12345] = 7
    assert resident_bytes(cache) == mmap.PAGESIZE
    assert promised_bytes() >= memory.untouched_bytes == SIZE
    while memory.touch_next():
        pass
    assert (resident_bytes(cache), memory.untouched_bytes) == (SIZE, 0)
    assert cache[12345] == cache.sum() == 7


def test_a_freed_cache_is_neither_promised_nor_touched():
    memory = CacheMemory()
    memory.take(SIZE)
    assert memory.untouched_bytes == 0
    assert not memory.touch_next()


def test_the_background_thread_finishes_even_while_a_step_runs(monkeypatch):
    monkeypatch.setattr(cache_toucher, "_PAUSE_SECONDS", 0.001)
    ops = NativeOps(torch.float16, 1)
    cache = ops.new_cache(64, 16, 4, 64)
    toucher = cache_toucher.CacheToucher(ops)
    before = set(threading.enumerate())
    with toucher:
        assert not toucher.is_idle
        toucher.start()
        for thread in set(threading.enumerate()) - before:
            thread.join()
    assert resident_bytes(cache.keys) == cache.keys.nbytes
