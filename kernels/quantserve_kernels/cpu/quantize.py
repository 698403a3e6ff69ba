"""Round weights to 4 bits while they load (csrc/kernels/quantize_int4.h)."""

from __future__ import annotations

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
