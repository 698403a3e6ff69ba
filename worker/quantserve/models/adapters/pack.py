"""Turn an adapter's change of one module into what the kernels read, for one rank's share of that module."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from quantserve.checkpoint import Checkpoint, TensorInfo
from quantserve.errors import CheckpointError
from quantserve.models.adapters.peft_config import MERGE
from quantserve.models.adapters.spec import AdapterSpec, Change
from quantserve.models.adapters.targets import EMBEDDING
from quantserve.models.describe.tensors import Matrix, Norm
from quantserve.models.run.reading import READ_ELEMENTS, read_vector, row_chunks, to_dense
from quantserve_kernels.low_rank import padded, to_panels

_CPU = torch.device("cpu")
_LARGEST_GAIN = torch.finfo(torch.float16).max


@dataclass(frozen=True)
class Segment:
    """Consecutive outputs of a layer that come from one module."""

    key: str
    views: Sequence[Matrix] | Norm

    @property
    def outputs(self) -> int:
        if isinstance(self.views, Norm):
            return len(self.views.weight.rows)
        if self.key == EMBEDDING:
            return len(self.views[0].columns)
        return sum(len(matrix.rows) for matrix in self.views)

    def elements(self, change: Change) -> int:
        """The most that `AdapterPacker.pack` gives for it."""
        outputs = padded(self.outputs)
        if isinstance(self.views, Norm):
            return 2 * outputs
        first = self.views[0]
        if self.key == EMBEDDING:
            rank = self.outputs if change.weight else change.rank
            return padded(first.stored.shape[0] * rank) + outputs * rank + 2 * outputs
        inputs = len(first.columns)
        if change.weight:
            return outputs * max(inputs, change.rank) + padded(change.rank) * inputs + 2 * outputs
        return outputs * change.rank + padded(change.rank) * inputs + 2 * outputs


@dataclass(frozen=True, kw_only=True)
class Packed:
    """Flat tensors, under the names of `low_rank.Entry`."""

    rank: int = 0
    tensors: dict[str, Tensor]


class AdapterPacker:
    def __init__(self, adapter: AdapterSpec, base: Checkpoint) -> None:
        self._adapter = adapter
        self._base = base
        # These take a pass over the base's weights, so they are kept for the next load.
        self._dora_factors: dict[tuple[str, range], Tensor] = {}

    def pack(self, segment: Segment) -> Packed:
        change = self._adapter.changes[segment.key]
        if isinstance(segment.views, Norm):
            return self._norm(segment.key, segment.views, change)
        if segment.key == EMBEDDING:
            return self._embedding(segment.views[0], change)
        return self._linear(segment.key, segment.views, change)

    def _norm(self, key: str, norm: Norm, change: Change) -> Packed:
        """The base's norm runs as ever, and its output is rescaled."""
        old = read_vector(self._base, norm.weight, _CPU) + norm.offset
        new = self._read(change.weight) + norm.offset
        gain = torch.where(old == new, 0, new / old - 1)
        if ((gain.abs() > _LARGEST_GAIN) & (old.abs() < 1 / _LARGEST_GAIN**0.5)).any():
            message = f"It replaces {key}, where the base has weights of nearly zero. {MERGE}"
            raise CheckpointError.of("unsupported_adapter", message)
        return Packed(tensors={"affine": torch.cat([gain, torch.zeros_like(gain)])})

    def _embedding(self, table: Matrix, change: Change) -> Packed:
        width = len(table.columns)
        if not self._replaces(table, change):
            if not change.rank:
                return Packed(tensors={})
            up = to_panels(change.scale * self._read(change.b))
            return Packed(rank=change.rank, tensors={"lookup": self._read(change.a).T.flatten(), "up": up})
        lookup = self._read(change.weight)
        if change.rank:
            lookup = lookup.addmm(self._read(change.a).T, self._read(change.b).T, alpha=change.scale)
        affine = torch.cat([torch.full((width,), -1.0), torch.zeros(width)])
        return Packed(
            rank=width, tensors={"lookup": lookup.flatten(), "up": to_panels(torch.eye(width)), "affine": affine}
        )

    def _linear(self, key: str, matrices: Sequence[Matrix], change: Change) -> Packed:
        first = matrices[0]
        factor = torch.cat([self._dora_factor(key, matrix, change) for matrix in matrices])
        base_bias, bias = (torch.cat(parts) for parts in zip(*(self._biases(m, change) for m in matrices), strict=True))
        if self._replaces(first, change):
            weight = torch.cat([self._merged(matrix, matrix.rows, change) for matrix in matrices])
            up = to_panels(factor[:, None] * weight[:, first.columns.start : first.columns.stop])
            affine = torch.cat([torch.full_like(bias, -1.0), bias])
            return Packed(rank=len(first.columns), tensors={"up": up, "affine": affine})

        tensors = {}
        if change.rank:
            up = torch.cat([self._read(change.b, matrix.rows) for matrix in matrices])
            tensors["down"] = to_panels(self._read(change.a)[:, first.columns.start : first.columns.stop])
            tensors["up"] = to_panels(change.scale * factor[:, None] * up)
        # DoRA scales the product alone, but the base's kernel has added its bias by then.
        affine = torch.cat([factor - 1, bias - factor * base_bias])
        if affine.any():
            tensors["affine"] = affine
        return Packed(rank=change.rank, tensors=tensors)

    def _biases(self, matrix: Matrix, change: Change) -> tuple[Tensor, Tensor]:
        """The base's and the adapter's. Where ranks split the inputs, the first adds them."""
        base = read_vector(self._base, matrix.bias, _CPU) if matrix.bias else torch.zeros(len(matrix.rows))
        if matrix.columns.start:
            return base, base
        bias = self._read(change.bias, matrix.rows) if change.bias else base
        if change.b_bias:
            bias = bias + change.scale * self._read(change.b_bias, matrix.rows)
        return base, bias

    def _dora_factor(self, key: str, matrix: Matrix, change: Change) -> Tensor:
        if change.magnitude is None:
            return torch.ones(len(matrix.rows))
        if (key, matrix.rows) not in self._dora_factors:
            lengths = [self._merged(matrix, rows, change).norm(dim=1) for rows in row_chunks(matrix, READ_ELEMENTS)]
            self._dora_factors[key, matrix.rows] = self._read(change.magnitude, matrix.rows) / torch.cat(lengths)
        return self._dora_factors[key, matrix.rows]

    def _merged(self, matrix: Matrix, rows: range, change: Change) -> Tensor:
        """Whole rows, whatever columns this rank has."""
        weight = self._read(change.weight, rows) if change.weight else self._base_rows(matrix, rows)
        if not change.rank:
            return weight
        return weight.addmm(self._read(change.b, rows), self._read(change.a), alpha=change.scale)

    def _replaces(self, matrix: Matrix, change: Change) -> bool:
        """PEFT also saves an embedding or a head that it left as it was, which would cost a second product."""
        if change.weight is None:
            return False
        whole = Matrix(stored=matrix.stored, rows=range(matrix.stored.shape[0]), columns=range(matrix.stored.shape[1]))
        chunks = row_chunks(whole, READ_ELEMENTS)
        return not all(torch.equal(self._read(change.weight, rows), self._base_rows(matrix, rows)) for rows in chunks)

    def _base_rows(self, matrix: Matrix, rows: range) -> Tensor:
        return to_dense(matrix.stored.load(rows, range(matrix.stored.shape[1])), _CPU).float()

    def _read(self, tensor: TensorInfo | None, rows: range | None = None) -> Tensor:
        assert tensor is not None
        return self._adapter.checkpoint.read(tensor, rows).float()
