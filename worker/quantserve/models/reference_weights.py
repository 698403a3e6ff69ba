"""The reference's weights, which are streamed from the checkpoint a few rows at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from quantserve.checkpoint import Checkpoint
from quantserve.models.describe.tensors import Matrix, Vector
from quantserve.models.run.read_ahead import Readers
from quantserve.models.run.reading import read_vector, row_chunks, to_dense
from quantserve_kernels.reference.ops import ReferenceOps

_CHUNK_ELEMENTS = 1 << 22
_GPU_CHUNK_ELEMENTS = 1 << 25  # there a chunk costs launches, not cache misses
_LARGE_ELEMENTS = 1 << 18  # oneDNN compiles a kernel for each shape, which a smaller matrix does not repay
_HAS_FAST_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


@dataclass(frozen=True, kw_only=True)
class Weights:
    """Reads a weight when it is used, and keeps none."""

    checkpoint: Checkpoint
    device: torch.device
    readers: Readers | None = None  # each reads some of a matrix's rows, and on a CPU multiplies them too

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
        elements = len(matrix.rows) * len(matrix.columns)
        readers = self.readers if elements >= 2 * _LARGE_ELEMENTS else None
        most = _CHUNK_ELEMENTS if self.device.type == "cpu" else _GPU_CHUNK_ELEMENTS
        chunks = row_chunks(matrix, min(elements // readers.count, most) if readers else most)
        if readers and self.device.type != "cpu":
            products: Iterator[Tensor] = (matmul(rotated, part) for part in self._read_by(readers, matrix, chunks))
        else:
            apply = readers.executor.map if readers else map
            products = apply(lambda rows: matmul(rotated, self._rows(matrix, rows)), chunks)
        for product, outputs in zip(products, out.split([len(rows) for rows in chunks], 1), strict=True):
            outputs.copy_(product)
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
        return to_dense(matrix.stored.load_onto(rows, matrix.columns, self.device), self.device).float()

    def _read_by(self, readers: Readers, matrix: Matrix, chunks: list[range]) -> Iterator[Tensor]:
        """A GPU holds a chunk for each reader at once. They do not multiply, since cuBLAS keeps memory for each."""

        def read(rows: range) -> Tensor:
            if self.device.index is not None:
                torch.cuda.set_device(self.device)  # or a new thread would open a context on GPU 0
            return self._rows(matrix, rows)

        for first in range(0, len(chunks), readers.count):
            yield from readers.executor.map(read, chunks[first : first + readers.count])


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """In float32. Torch's usual library leaves AVX-512 unused on AMD's processors, and takes twice as long."""
    is_large = len(x) > 0 and weight.numel() >= _LARGE_ELEMENTS
    if is_large and x.is_cpu and _HAS_FAST_ONEDNN:
        return torch.nn.functional.linear(x.contiguous().to_mkldnn(), weight.contiguous()).to_dense()
    return x @ weight.T
