"""Run one model's forward pass over its caches, from a recorded graph when there is one."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from quantserve.models.describe.caches import CacheKind
from quantserve.models.interface import ModelInputs, Observer, Stage
from quantserve.plan.capacity import Capacity
from quantserve.runner.inputs import InputBuffers
from quantserve.runner.page_tables import PageTables
from quantserve.runner.rows import Rows
from quantserve.runner.upload import upload
from quantserve_kernels.ops import Ops

_LARGEST_GRAPH = 256


class ImageRows(NamedTuple):
    rows: Tensor
    embeddings: Tensor


class Pass(NamedTuple):
    """A forward pass whose inputs are written. They are good until the next is prepared."""

    token_ids: Tensor  # on the device, where the caller may still change them
    run: Callable[[], Tensor]  # gives [rows, hidden], good until any model on this rank runs again


def graph_sizes(largest: int, device: torch.device) -> list[int]:
    """A padding row is nearly free on a GPU, and costs as much as any other on a CPU."""
    if device.type == "cpu":
        return list(range(1, largest + 1))
    usual = (1, 2, 4, 8, 16, 24, *range(32, _LARGEST_GRAPH, 16))
    return [*(rows for rows in usual if rows < largest), largest]


class Forward:
    def __init__(
        self,
        model: Stage,
        ops: Ops,
        capacity: Capacity,
        page_tables: Mapping[CacheKind, PageTables],
        *,
        graphs: bool,
        takes_hidden: bool = False,
        has_adapters: bool = False,
    ) -> None:
        self.model = model
        self._ops = ops
        groups = {kind: capacity.group_of(kind) for kind in model.cache_kinds}
        self._cache = model.new_cache({kind: capacity.cache[group] for kind, group in groups.items()})
        tables = {kind: page_tables[group] for kind, group in groups.items() if not kind.recurrent}
        self._buffers = InputBuffers(model.cache_kinds, tables, capacity, ops.device)
        self._hidden = ops.empty(capacity.most_rows, model.input_width).zero_() if takes_hidden else None

        # Decode graphs also check drafts, a chunk for each, unless a state passes from row to row.
        self._longest_in_graph = capacity.draft_tokens + 1
        if any(kind.recurrent for kind in model.cache_kinds):
            self._longest_in_graph = 1
        largest = min(capacity.max_requests * self._longest_in_graph, capacity.step_chunks, _LARGEST_GRAPH)
        self._sizes = graph_sizes(largest, ops.device) if graphs else []
        self._graphs: dict[tuple[int, bool], Pass] = {}  # by size, and whether any row has an adapter
        # Largest first, so that the others fit in its memory. The CPU records each size when it first meets it.
        at_start = self._sizes if ops.device.type == "cuda" else self._sizes[:1]
        kinds = (True, False) if has_adapters else (False,)
        if not all(self._capture(size, is_adapted) for size in reversed(at_start) for is_adapted in kinds):
            self._sizes = []

    def hidden_input(self, rows: int) -> Tensor:
        """Where the caller puts what the stage before, or the MTP head's target, produced."""
        assert self._hidden is not None
        return self._hidden[:rows]

    def prepare(
        self, rows: Rows, *, images: Callable[[], ImageRows] | None = None, observe: Observer | None = None
    ) -> Pass:
        """`images` is called when the pass runs."""
        longest = max(rows.counts)
        shows_image = rows.image_positions is not None
        place = bisect_left(self._sizes, len(rows))
        if place < len(self._sizes) and longest <= self._longest_in_graph and not shows_image and not observe:
            return self._prepare_graph(rows if longest == 1 else rows.one_chunk_each(), self._sizes[place])

        self._buffers.write(rows)
        is_adapted = rows.adapter_slots is not None
        inputs = self._buffers.view(
            rows=len(rows), chunks=len(rows.counts), longest_query=longest, is_adapted=is_adapted
        )
        if shows_image:
            inputs = replace(inputs, positions=upload(rows.image_positions, torch.int32, self._ops.device))
        if rows.ahead is not None:
            inputs = replace(inputs, ahead=upload(rows.ahead, torch.int32, self._ops.device))
        if rows.token_types is not None:
            inputs = replace(inputs, token_types=upload(rows.token_types, torch.int32, self._ops.device))

        def run() -> Tensor:
            if images is None:
                return self._eager(inputs, observe)
            shown = images()
            return self._eager(replace(inputs, image_rows=shown.rows, image_embeddings=shown.embeddings), observe)

        return Pass(inputs.token_ids, run)

    def forget_adapted_steps(self) -> None:
        """The adapters' slots have moved. Each size is recorded again when it is next met."""
        self._graphs = {(size, is_adapted): each for (size, is_adapted), each in self._graphs.items() if not is_adapted}

    def _prepare_graph(self, rows: Rows, size: int) -> Pass:
        key = size, rows.adapter_slots is not None
        if key not in self._graphs:
            self._capture(*key)
        graph = self._graphs[key]
        count = len(rows)
        self._buffers.write(rows, padding=size - count)
        if size == count:
            return graph
        return Pass(graph.token_ids[:count], lambda: graph.run()[:count])

    def _eager(self, inputs: ModelInputs, observe: Observer | None = None) -> Tensor:
        hidden = None if self._hidden is None else self._hidden[: len(inputs.token_ids)]
        return self.model.forward(inputs, self._cache, hidden, observe=observe)

    def _capture(self, size: int, is_adapted: bool) -> bool:
        # Recording may run the step, so it is given padding alone.
        self._buffers.write(replace(Rows.of([], []), adapter_slots=[]), padding=size)
        inputs = self._buffers.view(rows=size, chunks=size, longest_query=1, is_adapted=is_adapted)
        replay = self._ops.capture(lambda: self._eager(inputs))
        if replay is not None:
            self._graphs[size, is_adapted] = Pass(inputs.token_ids, replay)
        return replay is not None
