"""Check a plan against the device that a rank was given, and explain what goes wrong there."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from quantserve.errors import OptionError, OutOfMemory
from quantserve.plan import Plan
from quantserve_kernels.ops import Unusable

_FIRST_WITH_BFLOAT16 = (8, 0)


def claim_gpu(device: torch.device) -> None:
    index = device.index or 0
    if index >= torch.cuda.device_count():
        raise OptionError(
            f"This rank needs GPU {index}, but torch {torch.__version__} sees {torch.cuda.device_count()}. "
            "Check the driver and CUDA_VISIBLE_DEVICES, use fewer ranks, or use --device cpu."
        )
    torch.cuda.set_device(device)


def dtype_on(device: torch.device, plan: Plan) -> torch.dtype:
    """The plan's, except that an old GPU has float16 for `--dtype auto`, which takes the same memory."""
    is_old_gpu = device.type == "cuda" and torch.cuda.get_device_capability(device) < _FIRST_WITH_BFLOAT16
    if is_old_gpu and plan.options.dtype == "auto":
        return torch.float16
    return getattr(torch, plan.dtype)


@contextmanager
def advising(doing: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Unusable as error:
        raise OptionError(str(error)) from None
    except (MemoryError, RuntimeError) as error:
        # Torch's CPU allocator raises a plain RuntimeError.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise OutOfMemory(f"Out of memory {doing}. {remedy}.") from error
        raise
