"""Read views of a checkpoint as tensors."""

from __future__ import annotations

import torch
from torch import Tensor

from quantserve.checkpoint import Checkpoint
from quantserve.models.describe.tensors import Matrix, Vector
from quantserve_kernels.weight import QuantWeight, Weight

READ_ELEMENTS = 1 << 23  # at once. Decoding needs several floats for each


def row_chunks(matrix: Matrix, elements: int) -> list[range]:
    """The matrix's rows in runs of about `elements` weights, each a whole number of kernel tiles."""
    step = max(elements // len(matrix.columns) // 128, 1) * 128
    return [matrix.rows[start : start + step] for start in range(0, len(matrix.rows), step)]


def read_vector(checkpoint: Checkpoint, vector: Vector, device: torch.device) -> Tensor:
    stored = vector.part or checkpoint.tensors[vector.name]
    if tuple(stored.shape) != vector.shape:
        raise ValueError(f"{vector.name} is not stored with the shape {list(vector.shape)}.")
    return checkpoint.read(stored, vector.rows).to(device, torch.float32)


def to_dense(weight: Weight, device: torch.device) -> Tensor:
    return weight.to(device).dequantize() if isinstance(weight, QuantWeight) else weight.to(device)
