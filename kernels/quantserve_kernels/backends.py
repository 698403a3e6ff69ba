"""Choose the backend for a device."""

from __future__ import annotations

import logging

import torch

from quantserve_kernels.ops import Ops, Unusable

log = logging.getLogger(__name__)


def create_ops(
    kernels: str, device: torch.device, dtype: torch.dtype, threads: int, *, fixed_point: bool = False
) -> Ops:
    """`kernels` is auto, reference or triton. A backend may compute in a wider type than `dtype`.

    With `fixed_point`, the native kernels may keep a float16 cache as int16.
    """
    if kernels == "triton" or (kernels == "auto" and device.type == "cuda"):
        try:
            from quantserve_kernels.cuda import TritonOps
        except ModuleNotFoundError as error:
            raise Unusable(f"The Triton kernels need {error.name}. Install it, or use --kernels reference.") from None
        return TritonOps(device, dtype)
    if kernels == "auto":
        try:
            from quantserve_kernels.cpu import NativeOps
        except ImportError as error:
            log.warning("The native kernels are not built (%s), so this will be slow. Reinstall quantserve.", error)
        else:
            return NativeOps(dtype, threads, fixed_point=fixed_point)
    from quantserve_kernels.reference import ReferenceOps

    return ReferenceOps(device, dtype)
