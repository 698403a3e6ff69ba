"""The head, the penalties and the draw as one graph, which follows the layers' graph."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from quantserve.models.interface import Model
from quantserve.runner.forward import Forward
from quantserve.runner.rows import Rows
from quantserve.runner.sampler import Sampler
from quantserve_kernels.ops import LARGEST_TOP, Ops

_MOST_CPU_ROWS = 16  # with more, the calls are a small part of a step, and the logits would take much memory


class _Kind(NamedTuple):
    rows: int
    is_penalized: bool
    is_adapted: bool
    top: int = 0  # how many of the largest logits matter, if not all


class SamplingGraphs:
    """They have the decode graphs' sizes. Greedy rows and drawn ones share a graph."""

    def __init__(self, model: Model, ops: Ops, forward: Forward, sampler: Sampler, *, has_adapters: bool) -> None:
        assert forward.shapes is not None
        self._model = model
        self._ops = ops
        self._forward = forward
        self._sampler = sampler
        self._sizes = [shape.rows for shape in forward.shapes.decode]
        self._inputs = cache(sampler.new_inputs)
        self._on_cpu = ops.device.type == "cpu"
        self._graphs: dict[_Kind, Callable[[], Tensor]] = {}
        if self._on_cpu:  # which records each when it first meets it
            del self._sizes[_MOST_CPU_ROWS:]
            self._keys = torch.zeros(_MOST_CPU_ROWS, dtype=torch.int64)
            return
        adapted = (True, False) if has_adapters else (False,)
        for kind in product(reversed(self._sizes), (True, False), adapted):  # so that the rest fit in the first
            self._capture(_Kind(*kind))

    def prepare(self, rows: Rows) -> Callable[[], Tensor] | None:
        """A function that gives the tokens, once a graph has run the layers. None if the rows need more than this."""
        count = len(rows.sampled)
        if not 0 < count <= self._sizes[-1] or not self._sampler.is_plain(rows):
            return None
        size = self._sizes[bisect_left(self._sizes, count)]
        penalties = self._sampler.penalties
        kind = _Kind(size, penalties.apply_to(rows), rows.adapter_slots is not None)
        if self._on_cpu and count == 1 and (top := self._sampler.candidates(rows)) <= LARGEST_TOP:
            kind = kind._replace(top=top)
        if kind not in self._graphs:
            self._capture(kind)
        replay = self._graphs[kind]
        inputs = self._inputs(size)
        inputs.write(rows, penalties.take_new_tokens(rows) if kind.is_penalized else None)
        if self._on_cpu and self._sampler.draws_any(rows):  # no native kernel hashes them
            self._keys.numpy()[:size] = inputs.noise_keys(self._ops).numpy()
        if count == size:
            return replay
        return lambda: replay()[:count]

    def forget_adapted_steps(self) -> None:
        self._graphs = {kind: graph for kind, graph in self._graphs.items() if not kind.is_adapted}

    def _capture(self, kind: _Kind) -> None:
        sampler = self._sampler
        inputs = self._inputs(kind.rows)
        inputs.write_padding()  # since recording runs it

        def sample() -> Tensor:
            hidden = self._ops.take_rows(self._forward.graph_output, inputs.hidden_rows)
            logits = self._model.logits(hidden, inputs.adapter_slots if kind.is_adapted else None, top=kind.top)
            if kind.is_penalized:
                sampler.penalties.apply(logits, inputs)
            keys = self._keys[: kind.rows] if self._on_cpu else inputs.noise_keys(self._ops)
            return sampler.draw(logits, inputs, inputs.draws(keys, truncates=True))

        replay = self._ops.capture(sample)
        assert replay is not None, "the layers were recorded"
        self._graphs[kind] = replay
