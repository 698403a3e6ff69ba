"""The reference's weights, which are streamed from the checkpoint a few rows at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from quantserve.checkpoint import Checkpoint
from quantserve.models.describe.tensors import Matrix, Vector
from quantserve.models.run.loader import read_vector, row_chunks, to_dense
from quantserve_kernels.reference.ops import ReferenceOps

_CHUNK_ELEMENTS = 1 << 22


@dataclass(frozen=True, kw_only=True)
class Weights:
    """Reads a weight when it is used, and keeps none."""

    checkpoint: Checkpoint
    device: torch.device

    def vector(self, vector: Vector) -> Tensor:
        return read_vector(self.checkpoint, vector, self.device)

    def embed(self, table: Matrix, input_ids: Tensor) -> Tensor:
        embedded = torch.zeros(len(input_ids), len(table.columns), device=self.device)
        for rows in row_chunks(table, _CHUNK_ELEMENTS):
            wanted = (input_ids >= rows.start) & (input_ids < rows.stop)
            if wanted.any():
                embedded[wanted] = self._rows(table, rows)[input_ids[wanted] - rows.start]
        return embedded

    def linear(self, matrix: Matrix, x: Tensor) -> Tensor:
        stored = matrix.stored
        if len(matrix.column_widths) > 1:
            raise ValueError(f"The reference computes all of {stored.module}, not one rank's shard.")
        rotated = x
        if stored.hadamard_size:
            rotated = ReferenceOps(self.device, torch.float32).hadamard(x, stored.hadamard_size)
        out = x.new_empty(len(x), len(matrix.rows))
        chunks = row_chunks(matrix, _CHUNK_ELEMENTS)
        for rows, outputs in zip(chunks, out.split([len(rows) for rows in chunks], 1), strict=True):
            outputs.copy_(rotated @ self._rows(matrix, rows).T)
        if stored.has_low_rank:
            down, up = stored.load_low_rank(matrix.rows, matrix.columns)
            out += x @ down.to(x).T @ up.to(x).T
        if matrix.bias:
            out += self.vector(matrix.bias)
        return out

    def joined(self, matrices: Sequence[Matrix], x: Tensor) -> Tensor:
        """As `linear`, for a matrix that is stored in pieces."""
        return torch.cat([self.linear(matrix, x) for matrix in matrices], 1)

    def _rows(self, matrix: Matrix, rows: range) -> Tensor:
        return to_dense(matrix.stored.load(rows, matrix.columns), self.device).float()
