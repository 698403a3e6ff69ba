"""Read views of a checkpoint and hand them to the kernels, a bounded piece at a time."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, groupby

import torch
from torch import Tensor

from quantserve.checkpoint import Checkpoint
from quantserve.collectives import Group
from quantserve.formats import kv_scales
from quantserve.heap import trim_heap
from quantserve.models.adapters.slots import AdapterSlots
from quantserve.models.describe.rope import RopeSpec
from quantserve.models.describe.tensors import Matrices, Matrix, Norm, Vector
from quantserve.models.run.linear import Embedding, GroupedLinear, Hadamard, Linear, PackedEmbedding, Part
from quantserve.models.run.read_ahead import ReadAhead, Readers
from quantserve.models.run.reading import READ_ELEMENTS, read_vector, row_chunks, to_dense
from quantserve.models.run.rope import Rope
from quantserve_kernels.grouped import Member
from quantserve_kernels.host_memory import Recycler
from quantserve_kernels.ops import Declined, Ops, Packed
from quantserve_kernels.reference import ReferenceOps
from quantserve_kernels.weight import Codes, QuantWeight, Weight, can_stack, stack

log = logging.getLogger(__name__)

PART_BYTES = 1 << 27  # packing needs a few copies, so this and READ_ELEMENTS bound the memory of loading


class Loader:
    """On the meta device it reads no matrix, which shows at no cost that a model of any size can be built."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        ops: Ops,
        group: Group,
        *,
        positions: int,
        fp8_cache: bool = False,
        adapters: AdapterSlots | None = None,
    ) -> None:
        """`positions` is the length of the RoPE tables."""
        self.ops = ops
        self.group = group
        self.adapters = adapters or AdapterSlots(ops, (), 0)
        self.declined: list[str] = []  # the reason for each weight that runs on the reference
        self._checkpoint = checkpoint
        self._positions = positions
        self._fp8_cache = fp8_cache
        self._ropes: dict[RopeSpec, Rope] = {}
        self._readers: Readers | None = None
        self._ahead = ReadAhead(None, ())
        self._joins = Recycler()

    def expect(self, matrices: Iterable[Matrix], readers: Readers | None) -> None:
        """Have these read before they are asked for, which should be in about this order."""
        self._readers = readers
        self._ahead = ReadAhead(readers, _pieces(matrices))

    def vector(self, vector: Vector) -> Tensor:
        return read_vector(self._checkpoint, vector, self.ops.device)

    def norm_weight(self, norm: Norm) -> Tensor:
        return (self.vector(norm.weight) + norm.offset) * norm.factor

    def number(self, vector: Vector) -> float:
        return read_vector(self._checkpoint, vector, torch.device("cpu")).item()

    def dense(self, matrix: Matrix) -> Tensor:
        """A small matrix in float32, for a block that rearranges it."""
        return torch.cat([to_dense(weight, self.ops.device).float() for weight in self._read(matrix)])

    def rope(self, spec: RopeSpec) -> Rope:
        """Layers whose specs are equal share one table."""
        if spec not in self._ropes:
            self._ropes[spec] = Rope(spec, self._positions, self.ops)
        return self._ropes[spec]

    def cache_scales(self, attention: str) -> tuple[float, float] | None:
        return (kv_scales(self._checkpoint, attention) or (1.0, 1.0)) if self._fp8_cache else None

    def linear(self, *matrices: Matrix) -> Linear:
        return self._adapted(matrices, self.ops.pack)

    def sensitive_linear(self, *matrices: Matrix) -> Linear:
        return self._adapted(matrices, self.ops.pack_sensitive)

    def exact_linear(self, *matrices: Matrix) -> Linear:
        """Small matrices whose product is taken in float32, whatever their format and the backend."""
        return self._adapted(matrices, lambda weight: self.ops.pack_exact(to_dense(weight, self.ops.device)))

    def grouped_linear(self, *parts: Matrices) -> GroupedLinear:
        """As `linear`, for each index that the views hold."""
        shape = sum(part.shape[0] for part in parts), parts[0].shape[1]
        members = {index: [part[index] for part in parts] for index in parts[0].held}
        outside = self._ahead
        self.expect(chain.from_iterable(members.values()), self._readers)
        ops = self.ops
        try:
            group = ops.pack_group(self._members(members), shape)
        except Declined as reason:
            ops = self._fall_back(parts[0].whole[0].stored.module, str(reason))
            group = ops.pack_group(self._members(members), shape)
        self._ahead = outside
        trim_heap()  # each member's small objects lie between the large ones that were freed, and keep them resident
        return GroupedLinear(ops, group)

    def head(self, matrix: Matrix, tied_to: Embedding | PackedEmbedding | None, *, may_round: bool) -> Linear:
        if isinstance(tied_to, PackedEmbedding):
            bias = self._bias([matrix])
            shared = [replace(part, bias=None if bias is None else bias[part.outputs]) for part in tied_to.parts]
            return Linear(self.ops, len(matrix.rows), [(None, shared)])
        pack = partial(self.ops.pack_head, may_round=may_round)
        if tied_to is None or tied_to.row_scale is not None or matrix.stored.resident_bits < 16:
            return self._linear([matrix], pack)
        # A backend that needs no layout of its own keeps these views, so the table is held once.
        pieces = tied_to.table.split([len(rows) for rows in row_chunks(matrix, PART_BYTES // 2)])
        parts = self._parts(matrix, pieces, self._bias([matrix]), 0, pack)
        return Linear(self.ops, len(matrix.rows), [(None, parts)])

    def embedding(self, matrix: Matrix) -> Embedding | PackedEmbedding:
        # `Ops.embed` reads floats, and int8 with a scale for each row.
        needs_packing = matrix.stored.resident_bits < 8 or matrix.stored.group_size > 1
        if needs_packing and self.ops.embeds_packed:
            parts = self._parts(matrix, self._stacked(self._read(matrix)), None, 0, self.ops.pack_embedding)
            if all(part.ops is self.ops for part in parts):
                return PackedEmbedding(self.ops, self.group, parts, matrix.rows.start)
        return self._unpacked_embedding(matrix)

    def _unpacked_embedding(self, matrix: Matrix) -> Embedding:
        table, scales, filled = None, [], 0
        for weight in self._read(matrix):
            if isinstance(weight, QuantWeight) and _is_int8_by_row(weight):
                rows = (weight.codes ^ 0x80).view(torch.int8)
                scales.append(weight.scales[:, 0].float() * (1 if weight.row_scale is None else weight.row_scale))
            else:
                rows = to_dense(weight, self.ops.device)
                if isinstance(weight, QuantWeight):  # 16 bits, even where activations have 32
                    rows = rows.to(self.ops.cache_dtype)
            if table is None:
                dtype = rows.dtype if rows.itemsize < self.ops.dtype.itemsize else self.ops.dtype
                table = torch.empty(len(matrix.rows), len(matrix.columns), dtype=dtype, device=self.ops.device)
            table[filled : filled + len(rows)] = rows
            filled += len(rows)
        assert table is not None
        row_scale = torch.cat(scales).to(self.ops.device) if scales else None
        return Embedding(self.ops, self.group, table, matrix.rows.start, row_scale)

    def _adapted(self, matrices: Sequence[Matrix], pack: Callable[[Weight], Packed]) -> Linear:
        return replace(self._linear(matrices, pack), adapt=self.adapters.linear(matrices))

    def _linear(self, matrices: Iterable[Matrix], pack: Callable[[Weight], Packed]) -> Linear:
        branches, low_rank, width = [], [], 0
        for size, run in groupby(matrices, lambda matrix: matrix.stored.hadamard_size):
            alike = list(run)
            first = alike[0]
            weights = self._stacked(weight for matrix in alike for weight in self._read(matrix))
            rotate = Hadamard(self.ops, self.group, size, first.columns, first.column_widths) if size else None
            branches.append((rotate, self._parts(first, weights, self._bias(alike), width, pack)))
            for matrix in alike:
                if matrix.stored.has_low_rank:
                    factors = matrix.stored.load_low_rank(matrix.rows, matrix.columns)
                    down, up = (self._parts(matrix, [factor], None, width, self.ops.pack)[0] for factor in factors)
                    low_rank.append((down, up))
                width += len(matrix.rows)
        return Linear(self.ops, width, branches, low_rank)

    def _parts(
        self, of: Matrix, weights: Iterable[Weight], bias: Tensor | None, start: int, pack: Callable[[Weight], Packed]
    ) -> list[Part]:
        parts, done = [], 0
        for weight in weights:
            ops, rows = self.ops, weight.shape[0]
            try:
                packed = pack(weight)
            except Declined as reason:
                ops = self._fall_back(of.stored.module, str(reason))
                packed = ops.pack(weight)
            outputs = slice(start + done, start + done + rows)
            parts.append(Part(ops, packed, outputs, None if bias is None else bias[done : done + rows]))
            done += rows
        return parts

    def _members(self, members: dict[int, list[Matrix]]) -> Iterator[Member[Weight]]:
        for index, matrices in members.items():
            bias, done = self._bias(matrices), 0
            for weight in self._stacked(weight for matrix in matrices for weight in self._read(matrix)):
                outputs = slice(done, done + weight.shape[0])
                yield Member(
                    index=index, first_output=done, weight=weight, bias=None if bias is None else bias[outputs]
                )
                done = outputs.stop

    def _fall_back(self, module: str, reason: str) -> Ops:
        level = logging.DEBUG if reason in self.declined else logging.WARNING
        log.log(level, "%s runs on the slow reference: the %s kernels declined it (%s).", module, self.ops.name, reason)
        self.declined.append(reason)
        return ReferenceOps(self.ops.device, self.ops.dtype)

    def _bias(self, matrices: list[Matrix]) -> Tensor | None:
        if not any(matrix.bias for matrix in matrices):
            return None
        cpu = torch.device("cpu")
        pieces = [read_vector(self._checkpoint, m.bias, cpu) if m.bias else torch.zeros(len(m.rows)) for m in matrices]
        bias = torch.cat(pieces)
        return bias.to(self.ops.device) if bias.any() else None

    def _stacked(self, weights: Iterable[Weight]) -> Iterator[Weight]:
        """Join neighbours that lose nothing by it, up to PART_BYTES: one kernel call then serves them all."""
        waiting: list[Weight] = []
        size = 0
        for weight in weights:
            nbytes = weight.codes.nbytes if isinstance(weight, QuantWeight) else weight.nbytes
            if waiting and (size + nbytes > PART_BYTES or not can_stack(waiting[0], weight)):
                joined, waiting, size = stack(waiting, self._joins), [], 0
                yield joined
            waiting.append(weight)
            size += nbytes
        joined, waiting = stack(waiting, self._joins), []
        yield joined

    def _read(self, matrix: Matrix) -> Iterator[Weight]:
        if self.ops.device.type == "meta":
            yield torch.empty(len(matrix.rows), len(matrix.columns), device="meta")
            return
        for piece in _pieces([matrix]):
            yield self._ahead.read(piece)


def _pieces(matrices: Iterable[Matrix]) -> Iterator[Matrix]:
    for matrix in matrices:
        for rows in row_chunks(matrix, READ_ELEMENTS):
            yield Matrix(stored=matrix.stored, rows=rows, columns=matrix.columns)


def _is_int8_by_row(weight: QuantWeight) -> bool:
    return (weight.kind, weight.bits, weight.scales.shape[1]) == (Codes.INTEGER, 8, 1) and weight.zeros is None
