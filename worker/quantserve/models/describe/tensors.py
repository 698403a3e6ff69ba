"""Views of stored tensors. The plan adds up their sizes, and the loader reads the very same views."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, is_dataclass, replace
from itertools import accumulate

from quantserve.checkpoint.tensors import TensorInfo, check_range
from quantserve.formats.stored import StoredWeight
from quantserve.models.describe.rope import RopeSpec


def _within(whole: range, part: range) -> range:
    check_range(part, len(whole))
    return whole[part.start : part.stop]


@dataclass(frozen=True, kw_only=True)
class Vector:
    """Consecutive rows of a small unquantized tensor, which is held in float32."""

    name: str
    shape: tuple[int, ...]  # as stored
    rows: range
    part: TensorInfo | None = None  # of the named tensor, if that holds many vectors; `shape` is then the part's

    def __post_init__(self) -> None:
        check_range(self.rows, self.shape[0])

    def take(self, rows: range) -> Vector:
        return Vector(name=self.name, shape=self.shape, rows=_within(self.rows, rows), part=self.part)

    @property
    def nbytes(self) -> int:
        return 4 * len(self.rows) * math.prod(self.shape[1:])


@dataclass(frozen=True, kw_only=True)
class Matrix:
    """A rectangle of a stored matrix."""

    stored: StoredWeight
    rows: range
    columns: range
    bias: Vector | None = None
    column_widths: tuple[int, ...] = ()  # of every rank's share, when the ranks split the inputs

    def __post_init__(self) -> None:
        check_range(self.rows, self.stored.shape[0])
        check_range(self.columns, self.stored.shape[1])
        if self.bias and len(self.bias.rows) != len(self.rows):
            raise ValueError(f"{self.stored.module} has {len(self.rows)} rows, and its bias {len(self.bias.rows)}.")

    def take(self, rows: range) -> Matrix:
        return Matrix(
            stored=self.stored,
            rows=_within(self.rows, rows),
            columns=self.columns,
            bias=self.bias and self.bias.take(rows),
            column_widths=self.column_widths,
        )

    def take_inputs(self, shares: Sequence[range], rank: int) -> Matrix:
        """The ranks' outputs will be summed, so only the first adds the bias."""
        if self.column_widths:
            raise ValueError(f"The inputs of {self.stored.module} are split already.")
        return replace(
            self,
            columns=_within(self.columns, shares[rank]),
            bias=self.bias if rank == 0 else None,
            column_widths=tuple(map(len, shares)),
        )

    @property
    def nbytes(self) -> int:
        return math.ceil(len(self.rows) * len(self.columns) * self.stored.resident_bits / 8)


@dataclass(frozen=True, kw_only=True)
class Matrices:
    """The same rectangle of many matrices of one shape. Cutting it and sizing it take no longer for their number."""

    whole: tuple[Matrix, ...]
    bits_before: tuple[float, ...]  # for each index, the resident bits a weight of all the matrices before it
    group_size: int  # cutting the inputs at a multiple of this cuts no matrix's group
    act_order: bool  # whether any has it
    held: range  # the indices of those that this view has
    rows: range
    input_shares: tuple[range, ...]
    rank: int = 0  # whose share of the inputs it has

    @classmethod
    def of(cls, matrices: Sequence[Matrix]) -> Matrices:
        return cls(
            whole=tuple(matrices),
            bits_before=tuple(accumulate((matrix.stored.resident_bits for matrix in matrices), initial=0.0)),
            group_size=math.lcm(*{matrix.stored.group_size for matrix in matrices}),
            act_order=any(matrix.stored.act_order for matrix in matrices),
            held=range(len(matrices)),
            rows=range(len(matrices[0].rows)),
            input_shares=(range(len(matrices[0].columns)),),
        )

    def __getitem__(self, index: int) -> Matrix:
        if index not in self.held:
            raise IndexError(f"This view has the matrices {self.held}, not {index}.")
        matrix = self.whole[index].take(self.rows)
        return matrix if len(self.input_shares) == 1 else matrix.take_inputs(self.input_shares, self.rank)

    def __iter__(self) -> Iterator[Matrix]:
        return (self[index] for index in self.held)

    def only(self, held: range) -> Matrices:
        return replace(self, held=_within(self.held, held))

    def take(self, rows: range) -> Matrices:
        return replace(self, rows=_within(self.rows, rows))

    def take_inputs(self, shares: Sequence[range], rank: int) -> Matrices:
        if len(self.input_shares) > 1:
            raise ValueError(f"The inputs of {self.whole[0].stored.module} are split already.")
        return replace(self, input_shares=tuple(shares), rank=rank)

    @property
    def shape(self) -> tuple[int, int]:
        """Of one of them."""
        return len(self.rows), len(self.input_shares[self.rank])

    @property
    def nbytes(self) -> int:
        bits = self.bits_before[self.held.stop] - self.bits_before[self.held.start]
        return math.ceil(math.prod(self.shape) * bits / 8)


@dataclass(frozen=True, kw_only=True)
class Norm:
    """An RMS norm."""

    weight: Vector
    eps: float
    offset: float = 0.0
    factor: float = 1.0  # the norm multiplies by (weight + offset) * factor


@dataclass(frozen=True, kw_only=True)
class LayerNorm:
    weight: Vector
    bias: Vector
    eps: float


def views(spec: object) -> Iterator[Matrix | Matrices | Vector]:
    """Every view that a description holds, however deep."""
    if isinstance(spec, Vector | Matrices):
        yield spec
    elif isinstance(spec, Matrix):
        yield spec
        yield from views(spec.bias)
    elif isinstance(spec, tuple):
        for child in spec:
            yield from views(child)
    elif is_dataclass(spec):
        for child in vars(spec).values():
            if not isinstance(child, RopeSpec):  # long, and in every layer
                yield from views(child)


def matrices_of(spec: object) -> Iterator[Matrix]:
    for view in views(spec):
        if isinstance(view, Matrices):
            yield from view
        elif isinstance(view, Matrix):
            yield view


def bytes_of(spec: object) -> int:
    return sum(view.nbytes for view in views(spec))
