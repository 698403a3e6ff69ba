"""Memory on huge pages. Streaming weights through small pages would miss the TLB every 4 KB."""

from __future__ import annotations

import contextlib
import mmap
import threading
import weakref
from collections import deque

import torch
from torch import Tensor

CACHE_LINE = 64
HUGE_PAGE = 2 << 20
_SLAB = 256 << 20  # the end of each is wasted, by up to a huge page
_LARGEST_IN_SLAB = 32 << 20
_SMALLEST_RECYCLED = 128 << 10
_LARGEST_RECYCLED = 128 << 20
_MOST_IDLE = 192 << 20


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def huge_pages(size: int, *, huge: bool = True) -> memoryview:
    """Zeroed bytes, which take up no memory until they are touched. Without `huge` they only start on a huge page."""
    pages = mmap.mmap(-1, round_up(size, HUGE_PAGE) + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # not every system has them
        pages.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    start = -as_tensor(memoryview(pages)).data_ptr() % HUGE_PAGE
    return memoryview(pages)[start : start + size]


def as_tensor(memory: memoryview, dtype: torch.dtype = torch.uint8) -> Tensor:
    return torch.frombuffer(memory, dtype=dtype)


class Slabs:
    """Long-lived tensors, side by side so that small ones share huge pages. A slab goes with its last tensor."""

    def __init__(self) -> None:
        self._rest = memoryview(b"")
        self._lock = threading.Lock()

    def take(self, size: int) -> Tensor:
        """Zeroed bytes."""
        size = max(size, 1)
        if size > _LARGEST_IN_SLAB:
            return as_tensor(huge_pages(size))
        with self._lock:
            if size > len(self._rest):
                self._rest = huge_pages(_SLAB)
            taken, self._rest = self._rest[:size], self._rest[round_up(size, CACHE_LINE) :]
        return as_tensor(taken)


class Recycler:
    """Short-lived tensors. malloc would give large ones back to the system, and each would be faulted in anew."""

    def __init__(self) -> None:
        self._idle: list[memoryview] = []  # oldest first
        self._returned: deque[memoryview] = deque()  # a finalizer may run anywhere, so it takes no lock
        self._lock = threading.Lock()

    def take(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        size = rows * columns * dtype.itemsize
        if size < _SMALLEST_RECYCLED:
            return torch.empty(rows, columns, dtype=dtype)
        if size > _LARGEST_RECYCLED:
            return as_tensor(huge_pages(size), dtype).view(rows, columns)
        block = self._block(max(HUGE_PAGE, 1 << (size - 1).bit_length()))
        lent = block[:size]  # the tensor and its views keep this object alive
        weakref.finalize(lent, self._returned.append, block).atexit = False
        return as_tensor(lent, dtype).view(rows, columns)

    def _block(self, size: int) -> memoryview:
        with self._lock:
            while self._returned:
                self._idle.append(self._returned.popleft())
            for index in reversed(range(len(self._idle))):
                if len(self._idle[index]) == size:
                    return self._idle.pop(index)
            while sum(map(len, self._idle)) + size > _MOST_IDLE and self._idle:
                del self._idle[0]
        return huge_pages(size)
