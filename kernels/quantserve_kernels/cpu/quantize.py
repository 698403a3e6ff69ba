"""Make 4-bit codes while weights load: round floats to them, or unpack them from a checkpoint's bytes."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from quantserve_kernels.cpu.processor import Call, Processor

GROUP = 32


def quantize_int4(values: Tensor, processor: Processor | None = None) -> tuple[Tensor, Tensor]:
    """From bfloat16 [groups, 32] to codes of that shape and scales [groups, 1]. By default, on the calling thread."""
    if values.dtype != torch.bfloat16 or values.shape[1:] != (GROUP,) or not values.is_cpu:
        raise ValueError(f"Only bfloat16 groups of {GROUP} on the CPU are quantized natively.")
    codes = torch.empty_like(values, dtype=torch.uint8, memory_format=torch.contiguous_format)
    scales = values.new_empty(len(values), 1, dtype=torch.float32)
    (processor or Processor(1)).call(Call("quantize_int4", (values.contiguous(), codes, scales, len(values))))
    return codes, scales.bfloat16()


def unpack_nibbles(packed: Tensor, processor: Processor | None = None) -> Tensor:
    """From bytes [..., n] to codes [..., 2n], the low nibble first. By default, on the calling thread."""
    if packed.dtype != torch.uint8 or not packed.is_cpu:
        raise ValueError("Only bytes on the CPU are unpacked natively.")
    # numpy asks for huge pages, which fault less.
    codes = torch.from_numpy(np.empty((*packed.shape[:-1], 2 * packed.shape[-1]), np.uint8))
    (processor or Processor(1)).call(Call("unpack_nibbles", (packed.contiguous(), codes, packed.numel())))
    return codes
