"""The rows of one forward pass, as arrays on the host."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from quantserve.engine.step import Chunk, StateSlots


def run_of_each(ends: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`range(end - count, end)` for each, one after another."""
    return np.arange(counts.sum()) + (ends - counts.cumsum()).repeat(counts)


@dataclass(frozen=True, kw_only=True)
class Rows:
    # For each chunk.
    request_indexes: np.ndarray
    counts: np.ndarray
    ends: np.ndarray  # the context's length, this chunk included
    samples: np.ndarray
    states: Sequence[StateSlots] = ()
    # For each row.
    owners: np.ndarray  # its request's index
    places: np.ndarray  # where it stands in its sequence, and so in the cache
    positions: np.ndarray  # for RoPE: its place, unless there are images; [axes, rows] if it shows one
    token_ids: np.ndarray

    @classmethod
    def of(cls, chunks: Sequence[Chunk], token_ids: Sequence[int], states: Sequence[StateSlots] = ()) -> Rows:
        indexes = np.array([chunk.request_index for chunk in chunks], np.int32)
        ends = np.array([chunk.end for chunk in chunks], np.int32)
        counts = np.ones_like(ends)
        owners = indexes
        places = ends - 1
        if len(token_ids) > len(chunks):
            counts = np.array([chunk.end - chunk.start for chunk in chunks], np.int32)
            owners = indexes.repeat(counts)
            places = run_of_each(ends, counts)
        return cls(
            request_indexes=indexes,
            counts=counts,
            ends=ends,
            samples=np.array([chunk.samples for chunk in chunks], np.int32),
            states=states,
            owners=owners,
            places=places,
            positions=places,
            token_ids=np.array(token_ids, np.int32),
        )

    @cached_property
    def sampled(self) -> np.ndarray:
        """The rows that are sampled, which are the last ones of each chunk."""
        if self.samples.sum() == len(self):
            return np.arange(len(self))
        return run_of_each(self.counts.cumsum(), self.samples)

    def __len__(self) -> int:
        return len(self.token_ids)

    def one_chunk_each(self) -> Rows:
        """To attention, a few rows of one sequence are the same as that many sequences with growing contexts."""
        return Rows(
            request_indexes=self.owners,
            counts=np.ones_like(self.owners),
            ends=self.places + 1,
            samples=np.zeros_like(self.owners),
            owners=self.owners,
            places=self.places,
            positions=self.positions,
            token_ids=self.token_ids,
        )
