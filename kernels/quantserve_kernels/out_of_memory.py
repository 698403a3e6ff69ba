"""Recognize running out of memory, which each library reports in its own way."""

from __future__ import annotations

import re

import torch

_WORDING = re.compile(
    r"out of memory"  # CUDA's runtime (the context, graphs), its driver (Triton's loader), and NCCL quoting either
    r"|_STATUS_ALLOC_FAILED"  # cuBLAS, cuSPARSE and cuSOLVER
    r"|_ALLOCATION_FAILED"  # cuDNN
    r"|Failed to CUDA (host )?c?alloc"  # NCCL
    r"|NVML_SUCCESS == r INTERNAL ASSERT"  # torch on a MIG slice, which fails while it words the usual error
    r"|can't allocate memory"  # torch on a CPU
)


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's own GPU allocator has a type for it. A kernel that wants too much shared memory is not this."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and _WORDING.search(str(error)) is not None
