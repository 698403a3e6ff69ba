"""The rows of one forward pass, on the host.

They are plain lists. A decode step has few rows, and after a pass over the weights each numpy call runs cold.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantserve.engine.step import Chunk, StateSlots


@dataclass(frozen=True, kw_only=True)
class Rows:
    # For each chunk.
    request_indexes: list[int]
    counts: list[int]
    ends: list[int]  # the context's length, this chunk included
    samples: list[int]
    states: Sequence[StateSlots] = ()
    # For each row.
    owners: list[int]  # its request's index
    places: list[int]  # where it stands in its sequence, and so in the cache
    positions: list[int]  # for RoPE: its place, unless an image or LongRoPE shifts it
    token_ids: list[int]
    image_positions: np.ndarray | None = None  # [axes, rows], in place of `positions` inside a prompt with images
    ahead: np.ndarray | None = None  # see `ModelInputs`
    adapter_slots: list[int] | None = None  # likewise
    token_types: np.ndarray | None = None  # likewise
    sampled: Sequence[int]  # the rows that are sampled, which are the last ones of each chunk

    @classmethod
    def of(cls, chunks: Sequence[Chunk], token_ids: list[int], states: Sequence[StateSlots] = ()) -> Rows:
        indexes = [chunk.request_index for chunk in chunks]
        samples = [chunk.samples for chunk in chunks]
        if len(token_ids) == len(chunks):
            counts = [1] * len(chunks)
            owners = indexes
            places = [chunk.start for chunk in chunks]
        else:
            counts = [chunk.end - chunk.start for chunk in chunks]
            owners = [index for index, count in zip(indexes, counts, strict=True) for _ in range(count)]
            places = [place for chunk in chunks for place in range(chunk.start, chunk.end)]
        return cls(
            request_indexes=indexes,
            counts=counts,
            ends=[chunk.end for chunk in chunks],
            samples=samples,
            states=states,
            owners=owners,
            places=places,
            positions=places,
            token_ids=token_ids,
            sampled=_sampled_rows(counts, samples),
        )

    def __len__(self) -> int:
        return len(self.token_ids)

    def of_sampled(self, column: list[int]) -> list[int]:
        """The sampled rows' values in one of the lists above."""
        if len(self.sampled) == len(self):
            return column
        return [column[row] for row in self.sampled]

    def one_chunk_each(self) -> Rows:
        """To attention, a few rows of one sequence are the same as that many sequences with growing contexts."""
        return replace(
            self,
            request_indexes=self.owners,
            counts=[1] * len(self),
            ends=[place + 1 for place in self.places],
            samples=[0] * len(self),
        )


def _sampled_rows(counts: list[int], samples: list[int]) -> Sequence[int]:
    if counts == samples:
        return range(sum(counts))
    rows: list[int] = []
    end = 0
    for count, sampled in zip(counts, samples, strict=True):
        end += count
        rows += range(end - sampled, end)
    return rows
