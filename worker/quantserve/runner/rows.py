"""The rows of one forward pass, as columns on the host."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from quantserve.engine.step import Chunk, Decodes, StateSlots

NOWHERE = -1


@dataclass(slots=True, kw_only=True)
class Rows:
    """Columns may share their memory, so none is written to."""

    # For each chunk. Each of a step's `decodes` is one, and they come first.
    request_indexes: np.ndarray
    counts: np.ndarray
    ends: np.ndarray  # the context's length, this chunk included
    samples: np.ndarray
    state_reads: np.ndarray  # if the model is recurrent; see `Batch`
    # For each row.
    owners: np.ndarray  # its request's index
    places: np.ndarray  # where it stands in its sequence, and so in the cache
    positions: np.ndarray  # for RoPE: its place, unless an image or LongRoPE shifts it
    token_ids: np.ndarray
    state_writes: np.ndarray  # likewise
    image_positions: np.ndarray | None = None  # [axes, rows], in place of `positions` inside a prompt with images
    ahead: np.ndarray | None = None  # see `ModelInputs`
    adapter_slots: np.ndarray | None = None  # likewise
    token_types: np.ndarray | None = None  # likewise

    sampled: np.ndarray  # the rows that are sampled, which are the last ones of each chunk
    decodes: int = 0
    longest_query: int = 1
    has_drafts: bool = False

    @classmethod
    def of(
        cls,
        chunks: Sequence[Chunk],
        token_ids: list[int],
        states: Sequence[StateSlots] = (),
        decodes: Decodes | None = None,
    ) -> Rows:
        """`token_ids` and `states` are the chunks'."""
        if decodes is None:
            return _of_chunks(chunks, token_ids, states)
        if not chunks:
            return _of_decodes(decodes)
        return _joined(_of_decodes(decodes), _of_chunks(chunks, token_ids, states))

    def __len__(self) -> int:
        return len(self.token_ids)

    def has_any(self, request_indexes: Set[int]) -> bool:
        return bool(request_indexes) and not request_indexes.isdisjoint(self.request_indexes.tolist())

    def of_sampled(self, column: np.ndarray) -> np.ndarray:
        """The sampled rows' values in one of the columns."""
        if len(self.sampled) == len(column):
            return column
        return column[self.sampled]

    def one_chunk_each(self) -> Rows:
        """To attention, a few rows of one sequence are the same as that many sequences with growing contexts."""
        ones, _ = _ones_and_range(len(self))
        return replace(self, request_indexes=self.owners, counts=ones, ends=self.places + 1, longest_query=1)


@cache
def _ones_and_range(count: int) -> tuple[np.ndarray, np.ndarray]:
    return np.ones(count, np.int64), np.arange(count)


def _of_decodes(decodes: Decodes) -> Rows:
    indexes, places, token_ids, state_slots = decodes
    ones, every_row = _ones_and_range(len(indexes))
    return Rows(
        request_indexes=indexes,
        counts=ones,
        ends=places + ones,
        samples=ones,
        state_reads=state_slots,
        owners=indexes,
        places=places,
        positions=places,
        token_ids=token_ids,
        state_writes=state_slots,
        sampled=every_row,
        decodes=len(indexes),
    )


def _of_chunks(chunks: Sequence[Chunk], token_ids: list[int], states: Sequence[StateSlots]) -> Rows:
    """From lists: a step may have few rows, and after a pass over the weights each kind of numpy call runs cold."""
    indexes = [chunk.request_index for chunk in chunks]
    counts = [chunk.end - chunk.start for chunk in chunks]
    samples = [chunk.samples for chunk in chunks]
    if len(token_ids) == len(chunks):
        owners = indexes
        places = [chunk.start for chunk in chunks]
    else:
        owners = [index for index, count in zip(indexes, counts, strict=True) for _ in range(count)]
        places = [place for chunk in chunks for place in range(chunk.start, chunk.end)]
    reads = [slots.read for slots in states] or [NOWHERE] * len(chunks)
    by_chunk = np.array([indexes, counts, [chunk.end for chunk in chunks], samples, reads], np.int64)
    by_row = np.array([owners, places, token_ids, _state_writes(states, counts)], np.int64)
    return Rows(
        request_indexes=by_chunk[0],
        counts=by_chunk[1],
        ends=by_chunk[2],
        samples=by_chunk[3],
        state_reads=by_chunk[4],
        owners=by_row[0],
        places=by_row[1],
        positions=by_row[1],
        token_ids=by_row[2],
        state_writes=by_row[3],
        sampled=_sampled_rows(counts, samples),
        longest_query=max(counts, default=1),
        has_drafts=max(samples, default=0) > 1,
    )


def _state_writes(states: Sequence[StateSlots], counts: list[int]) -> list[int]:
    writes = [NOWHERE] * sum(counts)
    first_row = 0
    for slots, count in zip(states, counts, strict=False):  # there are none unless the model is recurrent
        for row, slot in slots.writes.items():
            writes[first_row + row] = slot
        first_row += count
    return writes


def _sampled_rows(counts: list[int], samples: list[int]) -> np.ndarray:
    if counts == samples:
        return np.arange(sum(counts))
    rows: list[int] = []
    end = 0
    for count, sampled in zip(counts, samples, strict=True):
        end += count
        rows += range(end - sampled, end)
    return np.array(rows, np.int64)


def _joined(decodes: Rows, chunks: Rows) -> Rows:
    places = np.concatenate([decodes.places, chunks.places])
    return Rows(
        request_indexes=np.concatenate([decodes.request_indexes, chunks.request_indexes]),
        counts=np.concatenate([decodes.counts, chunks.counts]),
        ends=np.concatenate([decodes.ends, chunks.ends]),
        samples=np.concatenate([decodes.samples, chunks.samples]),
        state_reads=np.concatenate([decodes.state_reads, chunks.state_reads]),
        owners=np.concatenate([decodes.owners, chunks.owners]),
        places=places,
        positions=places,
        token_ids=np.concatenate([decodes.token_ids, chunks.token_ids]),
        state_writes=np.concatenate([decodes.state_writes, chunks.state_writes]),
        sampled=np.concatenate([decodes.sampled, chunks.sampled + len(decodes)]),
        decodes=len(decodes),
        longest_query=chunks.longest_query,
        has_drafts=chunks.has_drafts,
    )
