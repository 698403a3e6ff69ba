"""Lay a forward pass's rows out as the tensors that a model reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from quantserve.models.describe.caches import CacheKind
from quantserve.models.interface import ModelInputs
from quantserve.runner.graph_shapes import Shape
from quantserve.runner.last_samples import LastSamples
from quantserve.runner.page_tables import StepTables
from quantserve.runner.rows import NOWHERE, Rows
from quantserve.runner.upload import Column, Staged
from quantserve_kernels.ops import Batch

_ALIGNMENT = 16  # elements, for vector loads


class _Pages(NamedTuple):
    """One paged group's part of the inputs."""

    tables: StepTables
    slots: Column
    edited_cells: Column
    edited_blocks: Column


class InputBuffers:
    """A pass's indices in buffers that never move, so that a graph can read them. One copy takes all to the device."""

    def __init__(
        self,
        kinds: Sequence[CacheKind],
        tables: Mapping[CacheKind, StepTables],
        last_samples: LastSamples | None,
        largest: Shape,
        device: torch.device,
    ) -> None:
        """`tables` has one for each paged kind in `kinds`."""
        self._kinds = kinds
        self._last_samples = last_samples
        self._is_recurrent = any(kind.recurrent for kind in kinds)
        self._on_cpu = device.type == "cpu"

        longest = max(largest.rows, largest.chunks + 1)
        width = (longest + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
        staged = self._staged = Staged(10 + 3 * len(tables), width, device)
        # What pads a pass touches no cache. See `Batch`.
        self._token_ids = staged.column(padding=0)
        self._positions = staged.column(padding=0)
        self._owners = staged.column(padding=0)
        self._live = staged.column(padding=0)
        self._adapter_slots = staged.column(padding=NOWHERE)
        self._state_writes = staged.column(padding=NOWHERE)
        self._request_indexes = staged.column(padding=0)
        self._query_starts = staged.column(padding=np.arange(width))  # a decode step's
        self._context_lengths = staged.column(padding=0)
        self._state_reads = staged.column(padding=NOWHERE)
        self._pages = {
            kind: _Pages(
                tables=own,
                slots=staged.column(padding=NOWHERE),
                edited_cells=staged.column(padding=own.source.spare_cell),
                edited_blocks=staged.column(padding=0),
            )
            for kind, own in tables.items()
        }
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

    def write_padding(self, shape: Shape) -> None:
        self._staged.clear()
        if not shape.is_decode:
            self._query_starts.host[:] = 0
        self._staged.send()

    def write(self, rows: Rows, shape: Shape) -> None:
        """The pass must begin with `complete`."""
        count = len(rows.token_ids)
        chunks = len(rows.ends)
        self._staged.clear()
        self._token_ids.host[:count] = rows.token_ids
        self._positions.host[:count] = rows.positions
        self._live.host[:count] = 1
        self._context_lengths.host[:chunks] = rows.ends
        if not shape.is_decode:
            self._query_starts.host[1 : chunks + 1] = rows.counts.cumsum()
            self._query_starts.host[chunks + 1 :] = count
        if rows.adapter_slots is not None:
            self._adapter_slots.host[:count] = rows.adapter_slots
        if self._is_recurrent:
            self._state_writes.host[:count] = rows.state_writes
            self._state_reads.host[:chunks] = rows.state_reads
        if self._last_samples is not None:
            self._owners.host[:count] = rows.owners
        self._write_pages(rows)
        self._staged.send()
        if self._on_cpu:
            self._fill_in_tokens()

    def complete(self, shape: Shape) -> None:
        """The part of writing that a GPU does itself, in its graph."""
        if self._on_cpu:
            return
        self._fill_in_tokens()
        for tables, _, cells, blocks in self._pages.values():
            tables.source.edit_copy(cells.device, blocks.device)
            tables.source.gather_copy(self._request_indexes.device[: shape.chunks], tables.tensor[: shape.chunks])

    def _write_pages(self, rows: Rows) -> None:
        if not self._on_cpu:
            self._request_indexes.host[: len(rows.ends)] = rows.request_indexes
        for tables, slots, cells, blocks in self._pages.values():
            slots.host[: len(rows.places)] = tables.source.slots(rows.owners, rows.places)
            if self._on_cpu:
                tables.gather_on_cpu(rows.request_indexes)
            else:
                tables.source.take_edits(cells.host, blocks.host)

    def _fill_in_tokens(self) -> None:
        if self._last_samples is not None:
            self._last_samples.fill_in(self._owners.device, self._token_ids.device)
