"""Lay a forward pass's rows out as the tensors that a model reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from quantserve.models.describe.caches import BLOCK_SIZE, CacheKind
from quantserve.models.interface import ModelInputs
from quantserve.plan.capacity import Capacity
from quantserve.runner.graph_shapes import Shape
from quantserve.runner.page_tables import PageTables, StepTables
from quantserve.runner.rows import Rows
from quantserve.runner.upload import Staged
from quantserve_kernels.ops import Batch

_ALIGNMENT = 16  # elements, for vector loads
_NOWHERE = -1


class _Buffer(NamedTuple):
    host: np.ndarray
    device: Tensor  # the same memory, on a CPU

    def write(self, values: list[int], *, length: int, filler: int) -> None:
        count = len(values)
        self.host[:count] = values
        if count < length:
            self.host[count:length] = filler


class _Pages(NamedTuple):
    """One paged group's part of the inputs."""

    slots: _Buffer
    tables: StepTables


class InputBuffers:
    """A pass's indices in buffers that never move, so that graphs can read them."""

    def __init__(
        self,
        kinds: Sequence[CacheKind],
        page_tables: Mapping[CacheKind, PageTables],
        capacity: Capacity,
        device: torch.device,
    ) -> None:
        """`page_tables` has the rank's own table for each paged kind in `kinds`."""
        self._kinds = kinds
        self._is_recurrent = any(kind.recurrent for kind in kinds)

        # The small buffers are rows of one tensor, which a single copy takes to the device.
        longest = max(capacity.most_rows, capacity.step_chunks + 1)
        width = (longest + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
        self._staged = Staged(8 + len(page_tables), width, device)
        buffers = map(_Buffer, self._staged.host, self._staged.device)
        self._token_ids = next(buffers)
        self._positions = next(buffers)
        self._live = next(buffers)
        self._query_starts = next(buffers)
        self._context_lengths = next(buffers)
        self._state_reads = next(buffers)
        self._state_writes = next(buffers)
        self._adapter_slots = next(buffers)
        self._pages = {}
        for kind, source in page_tables.items():
            self._pages[kind] = _Pages(next(buffers), StepTables(source, capacity.step_chunks, device))
        self._no_pages = torch.empty(0, dtype=torch.int32, device=device)

    def view(self, shape: Shape, *, is_adapted: bool = False) -> ModelInputs:
        rows, chunks, longest_query = shape
        batches = {}
        for kind in self._kinds:
            pages = self._pages.get(kind)
            batches[kind] = Batch(
                slots=pages.slots.device[:rows] if pages else self._no_pages,
                block_tables=pages.tables.tensor[:chunks] if pages else self._no_pages,
                query_starts=self._query_starts.device[: chunks + 1],
                context_lengths=self._context_lengths.device[:chunks],
                state_reads=self._state_reads.device[:chunks],
                state_writes=self._state_writes.device[:rows],
                longest_query=longest_query,
            )
        return ModelInputs(
            token_ids=self._token_ids.device[:rows],
            positions=self._positions.device[:rows],
            batches=batches,
            live=self._live.device[:rows],
            adapter_slots=self._adapter_slots.device[:rows] if is_adapted else None,
        )

    def write(self, rows: Rows, shape: Shape) -> None:
        """What pads them to the shape touches no cache. See `Batch`."""
        self._token_ids.write(rows.token_ids, length=shape.rows, filler=0)
        self._positions.write(rows.positions, length=shape.rows, filler=0)
        self._live.host[: len(rows)] = 1
        self._live.host[len(rows) : shape.rows] = 0
        self._context_lengths.write(rows.ends, length=shape.chunks, filler=0)
        if shape.is_decode:
            self._query_starts.host[: shape.chunks + 1] = np.arange(shape.chunks + 1)
        else:
            query_starts = list(accumulate(rows.counts, initial=0))
            self._query_starts.write(query_starts, length=shape.chunks + 1, filler=len(rows))
        if rows.adapter_slots is not None:
            self._adapter_slots.write(rows.adapter_slots, length=shape.rows, filler=_NOWHERE)
        if self._is_recurrent:
            self._write_states(rows, shape)
        for pages in self._pages.values():
            self._write_pages(pages, rows, shape)
        self._staged.send()

    def _write_states(self, rows: Rows, shape: Shape) -> None:
        writes = [_NOWHERE] * len(rows)
        first_row = 0
        for slots, count in zip(rows.states, rows.counts, strict=True):
            for row, slot in slots.writes.items():
                writes[first_row + row] = slot
            first_row += count
        self._state_writes.write(writes, length=shape.rows, filler=_NOWHERE)
        self._state_reads.write([slots.read for slots in rows.states], length=shape.chunks, filler=_NOWHERE)

    def _write_pages(self, pages: _Pages, rows: Rows, shape: Shape) -> None:
        block_at = pages.tables.source.blocks.item
        slots = [
            block_at(owner, place // BLOCK_SIZE) * BLOCK_SIZE + place % BLOCK_SIZE
            for owner, place in zip(rows.owners, rows.places, strict=True)
        ]
        pages.slots.write(slots, length=shape.rows, filler=_NOWHERE)
        pages.tables.update(rows.request_indexes)
