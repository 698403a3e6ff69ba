"""Views of stored tensors. The plan adds up their sizes, and the loader reads the very same views."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, is_dataclass, replace

from quantserve.formats.stored import StoredWeight


def _within(whole: range, part: range) -> range:
    return whole[part.start : part.stop]


@dataclass(frozen=True)
class Vector:
    """Some rows of a small unquantized tensor, which is held in float32."""

    name: str
    shape: tuple[int, ...]  # as stored
    rows: range

    def take(self, rows: range) -> Vector:
        return Vector(self.name, self.shape, _within(self.rows, rows))

    @property
    def nbytes(self) -> int:
        return 4 * len(self.rows) * math.prod(self.shape[1:])


@dataclass(frozen=True)
class Norm:
    weight: Vector
    eps: float
    offset: float = 0.0  # the norm multiplies by weight + offset
    bias: Vector | None = None  # only a LayerNorm has one


@dataclass(frozen=True)
class Matrix:
    """A rectangle of a stored matrix."""

    stored: StoredWeight
    rows: range
    columns: range
    bias: Vector | None = None
    column_widths: tuple[int, ...] = ()  # of every rank's share, when the ranks split the inputs

    def take(self, rows: range) -> Matrix:
        bias = self.bias and self.bias.take(rows)
        return Matrix(self.stored, _within(self.rows, rows), self.columns, bias, self.column_widths)

    def take_inputs(self, shares: Sequence[range], rank: int) -> Matrix:
        """The ranks' outputs will be summed, so only the first adds the bias."""
        bias = self.bias if rank == 0 else None
        return replace(self, columns=shares[rank], bias=bias, column_widths=tuple(map(len, shares)))

    @property
    def nbytes(self) -> int:
        return math.ceil(len(self.rows) * len(self.columns) * self.stored.resident_bits / 8)


def views(spec: object) -> Iterator[Matrix | Vector]:
    """Every view that a description holds, however deep."""
    if isinstance(spec, Vector):
        yield spec
    elif isinstance(spec, Matrix):
        yield spec
        yield from views(spec.bias)
    elif isinstance(spec, tuple) or is_dataclass(spec):
        for child in spec if isinstance(spec, tuple) else vars(spec).values():
            yield from views(child)
