"""The KV cache's memory. Touching gigabytes takes seconds, which a start does not wait for.

A step touches the small pages that it writes. Huge ones would not do: each head's blocks lie together, so the first
request would touch nearly all of them. `touch_next` later brings in the rest, and moves it to huge pages.
"""

from __future__ import annotations

import ctypes
import mmap
import sys
import weakref
from collections import deque

from torch import Tensor

from quantserve_kernels.host_memory import HUGE_PAGE, as_tensor, huge_pages

# Linux's numbers. None of these changes what the memory holds, so a step may write it meanwhile.
_HUGEPAGE = 14
_POPULATE_WRITE = 23  # since 5.14
_COLLAPSE = 25  # since 6.1

_madvise = ctypes.CDLL(None).madvise  # `mmap.madvise` would hold the interpreter lock
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

_Page = tuple[weakref.ref[mmap.mmap], int, int]  # its mapping, address and size


class CacheMemory:
    def __init__(self) -> None:
        self._untouched: deque[_Page] = deque()
        _in_process.add(self)

    def take(self, size: int) -> Tensor:
        """Zeroed bytes."""
        memory = huge_pages(size, huge=False)
        tensor = as_tensor(memory)
        assert isinstance(memory.obj, mmap.mmap)
        mapping = weakref.ref(memory.obj)
        for start in range(0, size, HUGE_PAGE):
            self._untouched.append((mapping, tensor.data_ptr() + start, min(HUGE_PAGE, size - start)))
        return tensor

    def touch_next(self) -> bool:
        """Make one huge page resident. False when none is left."""
        while self._untouched and sys.platform == "linux":
            mapping, address, size = self._untouched.popleft()
            if (held := mapping()) is not None:
                # What an older kernel refuses is left to be touched by its first use.
                for advice in (_HUGEPAGE, _COLLAPSE, _POPULATE_WRITE):
                    _madvise(address, size, advice)
                del held  # until here, it kept the address from being given to something else
                return True
        return False

    @property
    def untouched_bytes(self) -> int:
        return sum(size for mapping, _, size in self._untouched.copy() if mapping() is not None)


_in_process: weakref.WeakSet[CacheMemory] = weakref.WeakSet()


def promised_bytes() -> int:
    """What this process's caches will still take, which the system counts as free."""
    return sum(memory.untouched_bytes for memory in list(_in_process))
