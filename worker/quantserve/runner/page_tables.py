"""Each running request's blocks in one paged group, and a step's copy of them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from quantserve.models.describe.caches import blocks_for
from quantserve.plan.capacity import Capacity
from quantserve.runner.upload import upload

_UNWRITTEN = 0


class PageTables:
    """A row for each request index. An entry that its request does not hold is some valid block, and is never read."""

    def __init__(self, capacity: Capacity) -> None:
        self.blocks = np.zeros((capacity.max_requests, blocks_for(capacity.max_model_len)), np.int32)
        self.lengths = [0] * capacity.max_requests
        self.versions = [_UNWRITTEN] * capacity.max_requests  # no two rows, and no two states of one, share a version
        self._clock = itertools.count(_UNWRITTEN + 1)

    def extend(self, index: int, first: int, blocks: Sequence[int]) -> None:
        """Make these the last blocks of a row, from the place `first` on."""
        end = first + len(blocks)
        self.blocks[index, first:end] = blocks
        self.lengths[index] = end
        self.versions[index] = next(self._clock)


class StepTables:
    """A row for each chunk of a step, on the device. Most are as they were in the last step, and are left alone."""

    def __init__(self, source: PageTables, chunks: int, device: torch.device) -> None:
        self.source = source
        self.tensor = torch.zeros(chunks, source.blocks.shape[1], dtype=torch.int32, device=device)
        self._versions = [_UNWRITTEN] * chunks

    def update(self, request_indexes: list[int]) -> None:
        source = self.source
        versions = [source.versions[index] for index in request_indexes]
        if versions == self._versions[: len(versions)]:
            return
        stale = [row for row, version in enumerate(versions) if version != self._versions[row]]
        self._versions[: len(versions)] = versions
        indexes = [request_indexes[row] for row in stale]
        width = max(source.lengths[index] for index in indexes)
        blocks = source.blocks[indexes, :width]
        device = self.tensor.device
        if device.type == "cpu":  # torch would wake its own threads, which then compete with the kernels'
            self.tensor.numpy()[stale, :width] = blocks
        else:
            self.tensor[:, :width].index_copy_(0, upload(stale, torch.int64, device), upload(blocks, None, device))
