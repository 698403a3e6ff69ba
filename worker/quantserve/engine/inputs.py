"""Lay a step's works out as the tensors that a model reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantserve.engine.blocks import BLOCK_SIZE, blocks_for
from quantserve.engine.messages import Image
from quantserve.engine.step import Capacity, Work
from quantserve.models.interface import ModelInputs
from quantserve_kernels.ops import Batch


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copy to the device without waiting for the work that is queued on it."""
    host = torch.as_tensor(values, dtype=dtype)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.to(device)


def image_positions(images: Sequence[Image], start: int, count: int) -> np.ndarray:
    """[3, count] rotary positions (time, height, width). An image takes up only its longer side."""
    index = np.arange(start, start + count)
    positions = np.stack([index] * 3)
    for image in images:
        offset = index - image.start
        inside = (offset >= 0) & (offset < image.length)
        row, column = np.divmod(offset[inside], image.grid[1])
        positions[:, inside] += np.stack([0 * row, row, column]) - offset[inside]
        positions[:, offset >= image.length] -= image.length - max(image.grid)
    return positions


class InputBuffers:
    """All of a step's indices in one buffer that never moves, so that graphs can read it."""

    def __init__(self, capacity: Capacity, sequences: int, device: torch.device) -> None:
        self._device = device
        self._slots_per_seat = capacity.draft_tokens + 1
        self._table_width = blocks_for(capacity.max_model_len)
        # Rounded up so that each array is aligned for vector loads.
        lengths = [-(-n // 16) * 16 for n in [max(capacity.step_tokens, sequences)] * 4 + [sequences + 1] * 3]
        self._tables_start = sum(lengths)
        lengths.append(sequences * self._table_width)
        self._host = torch.zeros(sum(lengths), dtype=torch.int32)
        self._resident = self._host.to(device)
        self._arrays = [part.numpy() for part in self._host.split(lengths)]
        self._tensors = self._resident.split(lengths)
        self._tables = self._arrays.pop().reshape(sequences, self._table_width)
        self._written: list[list[int]] = [[] for _ in range(sequences)]

    def view(self, rows: int, sequences: int, longest_query: int) -> ModelInputs:
        tokens, positions, slots, state_writes, starts, lengths, state_reads, tables = self._tensors
        batch = Batch(
            slots=slots[:rows],
            query_starts=starts[: sequences + 1],
            context_lengths=lengths[:sequences],
            block_tables=tables.view(-1, self._table_width)[:sequences],
            state_reads=state_reads[:sequences],
            state_writes=state_writes[:rows],
            longest_query=longest_query,
        )
        return ModelInputs(token_ids=tokens[:rows], positions=positions[:rows], batches=defaultdict(lambda: batch))

    def write(self, works: Sequence[Work], padding: int = 0) -> None:
        """A token that is still being sampled is written as `-1 - seat`."""
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        state_writes: list[int] = []
        starts, lengths, state_reads = [0], [], []
        for index, work in enumerate(works):
            start, blocks, first_slot = work.start, work.blocks, work.seat * self._slots_per_seat
            end = start + (len(work.tokens) or 1)
            tokens += work.tokens or (-1 - work.seat,)
            positions += (
                image_positions(work.images, start, end - start)[0].tolist() if work.images else range(start, end)
            )
            if end - start == 1:
                slots.append(blocks[start // BLOCK_SIZE] * BLOCK_SIZE + start % BLOCK_SIZE)
                state_writes.append(first_slot + work.new_state)
            else:
                slots += [blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in range(start, end)]
                # The state after each sampled row is kept, since any of them may be the last one accepted.
                kept = work.samples or 1
                state_writes += [-1] * (end - start - kept) + [first_slot + work.new_state + n for n in range(kept)]
            starts.append(len(tokens))
            lengths.append(end)
            state_reads.append(first_slot + work.state if start else -1)
            if blocks != self._written[index]:  # comparing lists is far quicker than converting one
                self._tables[index, : len(blocks)] = self._written[index] = list(blocks)
        starts += range(len(tokens) + 1, len(tokens) + padding + 1)
        for values, filler in (
            (tokens, 0),
            (positions, 0),
            (slots, -1),
            (state_writes, -1),
            (lengths, 0),
            (state_reads, -1),
        ):
            values += [filler] * padding
        columns = tokens, positions, slots, state_writes, starts, lengths, state_reads
        for array, values in zip(self._arrays, columns, strict=True):
            array[: len(values)] = values
        if self._device.type == "cuda":
            # Pinning makes a copy, so the next step can be written before this one has been sent.
            head = slice(self._tables_start)
            self._resident[head].copy_(self._host[head].pin_memory(), non_blocking=True)
            if works:
                used = slice(len(works)), slice(max(len(work.blocks) for work in works))
                tables = torch.from_numpy(self._tables[used].copy()).pin_memory()
                self._tensors[-1].view(-1, self._table_width)[used].copy_(tables, non_blocking=True)
