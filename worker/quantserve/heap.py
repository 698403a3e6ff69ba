"""The heap of a process that serves."""

import ctypes

YOUNG_OBJECTS = 20_000  # before a collection; by default, the messages of every large step would start one

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it


def trim_heap() -> None:
    """malloc keeps freed blocks of up to 32 MiB for itself, until it is asked for them."""
    if _malloc_trim is not None:
        _malloc_trim(0)
