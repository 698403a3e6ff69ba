"""The rows of one forward pass, as arrays on the host."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantserve.engine.step import Chunk, StateSlots


@dataclass(frozen=True, kw_only=True)
class Rows:
    # For each chunk.
    request_indexes: np.ndarray
    counts: np.ndarray
    ends: np.ndarray  # the context's length, this chunk included
    states: Sequence[StateSlots] = ()
    # For each row.
    owners: np.ndarray  # its request's index
    places: np.ndarray  # where it stands in its sequence, and so in the cache
    positions: np.ndarray  # for RoPE: its place, unless there are images; [axes, rows] if it shows one
    token_ids: Sequence[int]

    @classmethod
    def of(cls, chunks: Sequence[Chunk], token_ids: Sequence[int], states: Sequence[StateSlots] = ()) -> Rows:
        indexes = np.array([chunk.request_index for chunk in chunks], np.int32)
        starts = np.array([chunk.start for chunk in chunks], np.int32)
        ends = np.array([chunk.end for chunk in chunks], np.int32)
        counts = ends - starts
        owners = indexes
        places = starts
        if len(token_ids) > len(chunks):
            owners = indexes.repeat(counts)
            first_rows = counts.cumsum() - counts
            places = np.arange(len(token_ids)) + (starts - first_rows).repeat(counts)
        return cls(
            request_indexes=indexes,
            counts=counts,
            ends=ends,
            states=states,
            owners=owners,
            places=places,
            positions=places,
            token_ids=token_ids,
        )

    def __len__(self) -> int:
        return len(self.token_ids)

    def one_chunk_each(self) -> Rows:
        """To attention, a few rows of one sequence are the same as that many sequences with growing contexts."""
        return Rows(
            request_indexes=self.owners,
            counts=np.ones_like(self.owners),
            ends=self.places + 1,
            owners=self.owners,
            places=self.places,
            positions=self.positions,
            token_ids=self.token_ids,
        )
