"""Run one model over a step's works, from a recorded graph when there is one."""

from __future__ import annotations

import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantserve.engine.inputs import InputBuffers, image_positions, upload
from quantserve.engine.step import Capacity, Work
from quantserve.models.interface import ModelInputs
from quantserve_kernels.ops import Ops

_LARGEST_GRAPH = 256


def graph_sizes(largest: int, device: torch.device) -> list[int]:
    """A padding row is nearly free on a GPU, and costs as much as any other on a CPU."""
    if device.type == "cpu":
        return list(range(1, largest + 1))
    return [rows for rows in (1, 2, 4, 8, 16, 24, *range(32, _LARGEST_GRAPH, 16)) if rows < largest] + [largest]


class Forward:
    def __init__(
        self,
        model: Any,
        ops: Ops,
        capacity: Capacity,
        *,
        graphs: bool,
        recurrent: bool = False,
        takes_hidden: bool = False,
    ) -> None:
        self.model = model
        self.kernel_seconds = 0.0  # of the last run
        self._ops = ops
        slots = capacity.seats * (capacity.draft_tokens + 1)
        self._cache = model.new_cache(
            {kind: slots if kind.recurrent else capacity.blocks for kind in model.cache_kinds}
        )
        self._hidden = ops.empty(capacity.step_tokens, model.hidden_size).zero_() if takes_hidden else None
        self._images: dict[bytes, Tensor] = {}

        # To attention, a few rows of one sequence are the same as that many one-row sequences with
        # growing contexts. So decode graphs also check drafts, unless a state passes from row to row.
        self._longest_in_graph = 1 if recurrent else capacity.draft_tokens + 1
        largest = min(capacity.seats * self._longest_in_graph, capacity.step_tokens, _LARGEST_GRAPH)
        self._sizes = graph_sizes(largest, ops.device) if graphs else []
        self._graphs: dict[int, tuple[Tensor, Callable[[], Tensor]]] = {}
        self._buffers = InputBuffers(capacity, max(capacity.step_sequences, largest), ops.device)
        # Largest first, so that the others fit in its memory. The CPU records each size when it first meets it.
        for rows in reversed(self._sizes if ops.device.type == "cuda" else self._sizes[:1]):
            if not self._capture(rows):
                self._sizes = []
                break

    def hidden_input(self, rows: int) -> Tensor:
        """Where the caller puts what the stage before, or the MTP head's target, produced."""
        assert self._hidden is not None
        return self._hidden[:rows]

    def run(
        self,
        works: Sequence[Work],
        last_samples: Tensor | None = None,
        *,
        tokens: Tensor | None = None,
        observe: Callable[[int, Tensor], None] | None = None,
    ) -> Tensor:
        """Hidden states [rows, hidden], good until the next run of any model on this rank.

        Works without tokens take theirs from `last_samples`, by seat. `tokens` replaces all of the works' own.
        """
        counts = [len(work.tokens) or 1 for work in works]
        rows, longest = sum(counts), max(counts)
        shows_image = any(image.pixels is not None for work in works if work.images for image in work.images)
        place = bisect_left(self._sizes, rows)
        replay = None
        if place < len(self._sizes) and longest <= self._longest_in_graph and not shows_image and not observe:
            size = self._sizes[place]
            if size not in self._graphs:
                self._capture(size)
            token_ids, replay = self._graphs[size]
            self._buffers.write(works if longest == 1 else _one_row_each(works), padding=size - rows)
        else:
            self._buffers.write(works)
            inputs = self._buffers.view(rows, len(works), longest)
            token_ids = inputs.token_ids
        if tokens is not None:
            token_ids[:rows] = tokens
        elif last_samples is not None and not all(work.tokens for work in works):
            seats = (-1 - token_ids).clamp(min=0)
            token_ids.copy_(torch.where(token_ids < 0, last_samples.index_select(0, seats), token_ids))

        began = time.perf_counter()
        if replay is not None:
            hidden = replay()[:rows]
        else:
            hidden = self._eager(self._with_images(inputs, works) if shows_image else inputs, observe)
        self.kernel_seconds = time.perf_counter() - began
        return hidden

    def _eager(self, inputs: ModelInputs, observe: Callable[[int, Tensor], None] | None = None) -> Tensor:
        hidden = None if self._hidden is None else self._hidden[: len(inputs.token_ids)]
        return self.model.forward(inputs, self._cache, hidden, observe=observe)

    def _capture(self, rows: int) -> bool:
        # Recording may run the step, so it is given padding alone.
        self._buffers.write([], padding=rows)
        inputs = self._buffers.view(rows, rows, 1)
        if replay := self._ops.capture(lambda: self._eager(inputs)):
            self._graphs[rows] = inputs.token_ids, replay
        return replay is not None

    def _with_images(self, inputs: ModelInputs, works: Sequence[Work]) -> ModelInputs:
        device = self._ops.device
        positions = np.concatenate([image_positions(work.images, work.start, work.rows) for work in works], 1)
        inputs = replace(inputs, positions=upload(positions, torch.int32, device))
        if self._hidden is not None:
            return inputs
        # An image that spans several chunks is encoded once.
        earlier, self._images = self._images, {}
        rows: list[int] = []
        embeddings = []
        first_row = 0
        for work in works:
            for image in work.images:
                if image.pixels is None:
                    continue
                encoded = self._images.get(image.digest, earlier.get(image.digest))
                if encoded is None:
                    encoded = self.model.encode_image(image.pixels)
                self._images[image.digest] = encoded
                start, end = max(image.start, work.start), min(image.start + image.length, work.start + work.rows)
                rows += range(first_row + start - work.start, first_row + end - work.start)
                embeddings.append(encoded[start - image.start : end - image.start])
            first_row += work.rows
        return replace(inputs, image_rows=upload(rows, torch.int64, device), image_embeddings=torch.cat(embeddings))


def _one_row_each(works: Sequence[Work]) -> list[Work]:
    return [
        Work(work.seat, work.tokens[row : row + 1], work.start + row, work.blocks, work.sampling, 1, images=work.images)
        for work in works
        for row in range(work.rows)
    ]
