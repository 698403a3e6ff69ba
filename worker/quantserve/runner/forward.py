"""Run one model's forward pass over its caches, from a recorded graph when there is one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from quantserve.models.describe.caches import CacheKind
from quantserve.models.interface import ModelInputs, Observer, Stage
from quantserve.plan.capacity import Capacity
from quantserve.runner.graph_shapes import GraphShapes, Shape
from quantserve.runner.inputs import InputBuffers
from quantserve.runner.last_samples import LastSamples
from quantserve.runner.page_tables import PageTables, StepTables
from quantserve.runner.rows import Rows
from quantserve.runner.upload import upload
from quantserve_kernels.ops import Ops

_MOST_GRAPHS = 512  # of about 100 KB each. Only a CPU has more shapes than that


class ImageRows(NamedTuple):
    rows: Tensor
    embeddings: Tensor


class Pass(NamedTuple):
    """A forward pass whose inputs are written. They are good until the next is prepared."""

    token_ids: Tensor  # on the device, where the caller may still change them
    run: Callable[[], Tensor]  # gives [rows, hidden], good until any model on this rank runs again
    is_graph: bool = False


class _Graph(NamedTuple):
    buffers: InputBuffers
    whole: Pass  # with its padding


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
        last_samples: LastSamples | None = None,
    ) -> None:
        self.model = model
        self._ops = ops
        groups = {kind: capacity.group_of(kind) for kind in model.cache_kinds}
        self._cache = model.new_cache({kind: capacity.cache[group] for kind, group in groups.items()})
        tables = {
            kind: StepTables(page_tables[group], capacity.step_chunks)
            for kind, group in groups.items()
            if not kind.recurrent
        }
        self._new_buffers = partial(InputBuffers, model.cache_kinds, tables, last_samples, device=ops.device)
        self._buffers = self._new_buffers(Shape(capacity.most_rows, capacity.step_chunks, capacity.most_rows))
        self._hidden = ops.empty(capacity.most_rows, model.input_width).zero_() if takes_hidden else None
        self._graph_output: Tensor | None = None
        self._graphs: dict[tuple[Shape, bool], _Graph] = {}  # by shape, and whether any row has an adapter
        self.shapes: GraphShapes | None = None  # if it has graphs
        if graphs:
            is_recurrent = any(kind.recurrent for kind in model.cache_kinds)
            self._capture_at_start(GraphShapes(capacity, ops.device, is_recurrent=is_recurrent), has_adapters)

    @property
    def graph_output(self) -> Tensor:
        """Where every graph leaves its result."""
        assert self._graph_output is not None
        return self._graph_output

    def hidden_input(self, rows: int) -> Tensor:
        """Where the caller puts what the stage before, or the MTP head's target, produced."""
        assert self._hidden is not None
        return self._hidden[:rows]

    def prepare(
        self, rows: Rows, *, images: Callable[[], ImageRows] | None = None, observe: Observer | None = None
    ) -> Pass:
        """`images` is called when the pass runs."""
        exact = Shape(len(rows), len(rows.counts), rows.longest_query)
        shows_image = rows.image_positions is not None
        if self.shapes is not None and not shows_image and not observe and (shape := self.shapes.holding(exact)):
            return self._prepare_graph(rows, shape)

        self._buffers.write(rows, exact)
        inputs = self._buffers.view(exact, is_adapted=rows.adapter_slots is not None)
        if shows_image:
            inputs = replace(inputs, positions=upload(rows.image_positions, torch.int32, self._ops.device))
        if rows.ahead is not None:
            inputs = replace(inputs, ahead=upload(rows.ahead, torch.int32, self._ops.device))
        if rows.token_types is not None:
            inputs = replace(inputs, token_types=upload(rows.token_types, torch.int32, self._ops.device))

        def run() -> Tensor:
            self._buffers.complete(exact)
            if images is None:
                return self._eager(inputs, observe)
            shown = images()
            return self._eager(replace(inputs, image_rows=shown.rows, image_embeddings=shown.embeddings), observe)

        return Pass(inputs.token_ids, run)

    def forget_adapted_steps(self) -> None:
        """The adapters' slots have moved. Each shape is recorded again when it is next met."""
        self._graphs = {(shape, adapted): each for (shape, adapted), each in self._graphs.items() if not adapted}

    def _prepare_graph(self, rows: Rows, shape: Shape) -> Pass:
        key = shape, rows.adapter_slots is not None
        if key not in self._graphs:
            if len(self._graphs) == _MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            self._capture(*key)
        buffers, whole = self._graphs[key] = self._graphs.pop(key)  # so that the least recently used is first
        count = len(rows)
        if shape.is_decode and count > len(rows.counts):
            rows = rows.one_chunk_each()
        buffers.write(rows, shape)
        if count == shape.rows:
            return whole
        return Pass(whole.token_ids[:count], lambda: whole.run()[:count], is_graph=True)

    def _eager(self, inputs: ModelInputs, observe: Observer | None = None) -> Tensor:
        hidden = None if self._hidden is None else self._hidden[: len(inputs.token_ids)]
        return self.model.forward(inputs, self._cache, hidden, observe=observe)

    def _recorded(self, buffers: InputBuffers, shape: Shape, inputs: ModelInputs) -> Tensor:
        """Graphs share one place for their results. It is outside their own memory, so the next graph can read it."""
        buffers.complete(shape)
        hidden = self._eager(inputs)
        if self._graph_output is None:  # on a GPU, in a first run that is not recorded
            size = self._most_graph_rows, hidden.shape[1]
            self._graph_output = torch.empty(size, dtype=hidden.dtype, device=self._ops.device)
        output = self._graph_output[: shape.rows]
        self._ops.copy(output, hidden)
        return output

    def _capture_at_start(self, shapes: GraphShapes, has_adapters: bool) -> None:
        """Largest first, so that the others fit in its memory. A CPU records each shape when it first meets it."""
        self._most_graph_rows = shapes.most_rows
        at_start = shapes.decode[:1]
        if self._ops.device.type != "cpu":
            at_start = sorted(shapes.decode + shapes.mixed, reverse=True)
        kinds = (True, False) if has_adapters else (False,)
        if all(self._capture(shape, is_adapted) for shape in at_start for is_adapted in kinds):
            self.shapes = shapes

    def _capture(self, shape: Shape, is_adapted: bool) -> bool:
        buffers = self._new_buffers(shape)
        buffers.write_padding(shape)  # since recording may run the step
        inputs = buffers.view(shape, is_adapted=is_adapted)
        replay = self._ops.capture(partial(self._recorded, buffers, shape, inputs))
        if replay is not None:
            self._graphs[shape, is_adapted] = _Graph(buffers, Pass(inputs.token_ids, replay, is_graph=True))
        return replay is not None
