"""The reference's weights under adapters, by PEFT's own formulas. One pass over the base serves several adapters."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from quantserve.checkpoint import TensorInfo
from quantserve.models.adapters.spec import AdapterSpec, Change
from quantserve.models.adapters.targets import EMBEDDING, HEAD, key_of, key_of_view
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.tensors import Matrix, Vector
from quantserve.models.reference_weights import Weights
from quantserve.models.run.reading import READ_ELEMENTS, row_chunks


@dataclass(frozen=True, kw_only=True)
class AdaptedWeights(Weights):
    stage: ModelSpec
    adapters: Sequence[AdapterSpec]  # of each prompt
    lengths: list[int]  # of the prompts

    def vector(self, vector: Vector) -> Tensor:
        """For a norm that an adapter replaces, a weight for each row."""
        base = super().vector(vector)
        key = key_of(vector.name.removesuffix(".weight"))
        if not any(key in adapter.changes for adapter in self.adapters):
            return base
        weights = base.repeat(sum(self.lengths), 1)
        for rows, adapter, change in self._changes(key):
            weights[rows] = self._read(adapter, change.weight)
        return weights

    def embed(self, table: Matrix, input_ids: Tensor) -> Tensor:
        embedded = super().embed(table, input_ids)
        for rows, adapter, change in self._changes(EMBEDDING if table is self.stage.embedding else ""):
            ids = input_ids[rows]
            if change.weight:
                embedded[rows] = self._read(adapter, change.weight)[ids]
            if change.rank:
                embedded[rows] += change.scale * self._read(adapter, change.a).T[ids] @ self._read(adapter, change.b).T
        return embedded

    def linear(self, matrix: Matrix, x: Tensor) -> Tensor:
        out = super().linear(matrix, x)
        for rows, adapter, change in self._changes(HEAD if matrix is self.stage.head else key_of_view(matrix)):
            out[rows] = self._adapted(matrix, adapter, change, x[rows], out[rows])
        return out

    def _adapted(self, matrix: Matrix, adapter: AdapterSpec, change: Change, x: Tensor, base_out: Tensor) -> Tensor:
        bias = super().vector(matrix.bias) if matrix.bias else 0
        result = x @ self._read(adapter, change.weight, matrix.rows).T if change.weight else base_out - bias
        if change.rank:
            result += change.scale * x @ self._read(adapter, change.a).T @ self._read(adapter, change.b, matrix.rows).T
        if change.magnitude:
            lengths = [self._row_lengths(matrix, rows, adapter, change) for rows in row_chunks(matrix, READ_ELEMENTS)]
            result *= self._read(adapter, change.magnitude, matrix.rows) / torch.cat(lengths)
        if change.b_bias:
            result += change.scale * self._read(adapter, change.b_bias, matrix.rows)
        return result + (self._read(adapter, change.bias, matrix.rows) if change.bias else bias)

    def _row_lengths(self, matrix: Matrix, rows: range, adapter: AdapterSpec, change: Change) -> Tensor:
        weight = self._read(adapter, change.weight, rows) if change.weight else self._rows(matrix, rows)
        return (weight + change.scale * self._read(adapter, change.b, rows) @ self._read(adapter, change.a)).norm(dim=1)

    def _changes(self, key: str) -> Iterator[tuple[slice, AdapterSpec, Change]]:
        end = 0
        for adapter, length in zip(self.adapters, self.lengths, strict=True):
            end += length
            if key in adapter.changes:
                yield slice(end - length, end), adapter, adapter.changes[key]

    def _read(self, adapter: AdapterSpec, tensor: TensorInfo | None, rows: range | None = None) -> Tensor:
        assert tensor is not None
        return adapter.checkpoint.read(tensor, rows).to(self.device, torch.float32)
