"""Each running request's blocks in one paged group, and a step's copy of them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from quantserve.models.describe.caches import BLOCK_SIZE, blocks_for
from quantserve.plan.capacity import Capacity
from quantserve.runner.upload import upload_rows


class PageTables:
    """A row for each request index. An entry that its request does not hold is some valid block, and is never read.

    A GPU has a copy. The few entries that a step adds travel with its inputs, and its graph puts them in.
    """

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self.device = device
        self.blocks = np.zeros((capacity.max_requests, blocks_for(capacity.max_model_len)), np.int32)
        self.lengths = [0] * capacity.max_requests
        self.version = 0
        self.spare_cell = self.blocks.size  # which takes the edits that are only padding
        self._width = self.blocks.shape[1]
        self._most_unsent = capacity.most_rows
        self._unsent: list[int] = []  # cells of the flattened table
        self._copy: Tensor | None = None
        if device.type != "cpu":
            self._copy = torch.zeros(self.blocks.size + 1, dtype=torch.int32, device=device)

    def extend(self, index: int, first: int, blocks: Sequence[int]) -> None:
        """Make these the last blocks of a row, from the place `first` on."""
        end = first + len(blocks)
        self.blocks[index, first:end] = blocks
        self.lengths[index] = end
        self.version += 1
        if self._copy is not None:
            self._unsent += range(index * self._width + first, index * self._width + end)

    def slots(self, owners: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Where in the cache each place of each request is."""
        return self.blocks.take(owners * self._width + places // BLOCK_SIZE) * BLOCK_SIZE + places % BLOCK_SIZE

    def send_backlog(self, most: int | None = None) -> None:
        """Edit the copy now, if there are more edits than a pass can carry."""
        if len(self._unsent) > (self._most_unsent if most is None else most):
            cells = np.array(self._unsent, np.int32)
            self._unsent = []
            self.edit_copy(*upload_rows(np.stack([cells, self.blocks.take(cells)]), self.device))

    def take_edits(self, cells: np.ndarray, blocks: np.ndarray) -> None:
        """Write at the start of these what the copy lacks. It must reach `edit_copy` before any other is taken."""
        self.send_backlog(len(cells))
        if count := len(self._unsent):
            cells[:count] = self._unsent
            blocks[:count] = self.blocks.take(cells[:count])
            self._unsent = []

    def edit_copy(self, cells: Tensor, blocks: Tensor) -> None:
        assert self._copy is not None
        self._copy.index_copy_(0, cells.long(), blocks)

    def gather_copy(self, request_indexes: Tensor, out: Tensor) -> None:
        assert self._copy is not None
        torch.index_select(self._copy[:-1].view(self.blocks.shape), 0, request_indexes, out=out)


class StepTables:
    """A row for each chunk of a step, as the kernels read them."""

    def __init__(self, source: PageTables, chunks: int) -> None:
        self.source = source
        self.tensor = torch.zeros(chunks, source.blocks.shape[1], dtype=torch.int32, device=source.device)
        self._gathered: tuple[int, list[int]] | None = None

    def gather_on_cpu(self, request_indexes: np.ndarray) -> None:
        """With numpy: torch would wake its own threads, which then compete with the kernels'."""
        source = self.source
        indexes = request_indexes.tolist()
        if self._gathered != (source.version, indexes):
            self._gathered = source.version, indexes
            width = max(map(source.lengths.__getitem__, indexes))
            self.tensor.numpy()[: len(indexes), :width] = source.blocks[request_indexes, :width]
