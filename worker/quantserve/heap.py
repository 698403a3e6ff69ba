"""The heap of a process that serves."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

YOUNG_OBJECTS = 20_000  # before a collection; by default, the messages of every large step would start one

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_LARGEST_BLOCK = 32 << 20  # that malloc comes to keep on its heaps. It then lets twice as much lie free at their ends

_libc = ctypes.CDLL(None)
_is_glibc = hasattr(_libc, "malloc_trim")


def trim_heap() -> None:
    """malloc keeps freed blocks of up to 32 MiB for itself, until it is asked for them."""
    if _is_glibc:
        _libc.malloc_trim(0)


@contextmanager
def shrinking_heaps() -> Iterator[None]:
    """For large work on other threads. Each has its own heap, whose free end `trim_heap` does not reach."""
    _keep_free_at_ends(1 << 20)
    try:
        yield
    finally:
        _keep_free_at_ends(2 * _LARGEST_BLOCK)


def _keep_free_at_ends(size: int) -> None:
    if _is_glibc:
        _libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK)  # malloc stops raising it once either is set
        _libc.mallopt(_M_TRIM_THRESHOLD, size)
