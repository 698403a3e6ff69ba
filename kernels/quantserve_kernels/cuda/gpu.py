"""The device that kernels are launched on, and what their tiling needs to know of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import triton

from quantserve_kernels.cuda.toolchain import start_triton
from quantserve_kernels.ops import Unusable

INTERPRETED: bool = triton.knobs.runtime.interpret
_OLDEST = 75


@dataclass(frozen=True)
class Gpu:
    device: torch.device
    name: str
    capability: int  # 90 is sm_90
    processors: int
    shared_bytes: int  # the most that one program may use

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= 80

    @property
    def has_tensor_cores(self) -> bool:
        """As far as Triton uses them: it gives Turing none."""
        return self.capability >= 80

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        """Every kernel starts here, so that checks without a GPU can compile or record it instead."""
        kernel[grid](*args, **constants)

    def empty(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)


def find_gpu(device: torch.device) -> Gpu:
    if INTERPRETED:
        return Gpu(device, "Triton's interpreter", capability=90, processors=2, shared_bytes=227 * 1024)
    if device.type != "cuda" or not torch.cuda.is_available():
        raise Unusable(
            "The Triton kernels need an NVIDIA GPU and a CUDA build of torch. Use --kernels auto, "
            "or set TRITON_INTERPRET=1 to interpret them, very slowly, on the CPU."
        )
    index = torch.cuda.current_device() if device.index is None else device.index
    torch.cuda.set_device(index)  # Triton launches on the current device, wherever the tensors are
    found = torch.cuda.get_device_properties(index)
    capability = 10 * found.major + found.minor
    if capability < _OLDEST:
        # A rank has already seen that torch itself has code for this chip.
        raise Unusable(
            f"{found.name} is sm_{capability}, and the Triton kernels need sm_{_OLDEST} (T4) or later. "
            "Use --kernels reference, or --device cpu."
        )
    shared_bytes = start_triton().utils.get_device_properties(index)["max_shared_mem"]
    return Gpu(torch.device("cuda", index), found.name, capability, found.multi_processor_count, shared_bytes)


# Triton's own versions of these two cost microseconds a call on the host.
def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two_above(n: int) -> int:
    """The smallest power of two that is at least n."""
    return 1 << (n - 1).bit_length()
