"""The shapes of step that are recorded as graphs.

A GPU pads a step to the smallest that holds it. On a CPU a padding row costs as much as any other, so each is exact.
"""

from __future__ import annotations

from bisect import bisect_left
from typing import NamedTuple

import torch

from quantserve.plan.capacity import DECODE_GRAPH_ROWS, GRAPH_ROWS, Capacity

_DECODE_ROWS = (1, 2, 4, 8, 16, 24, *range(32, DECODE_GRAPH_ROWS, 16))
# Each is at most a matmul's tile beyond the one before, so that padding adds little work.
_MIXED_ROWS = (4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, *range(512, GRAPH_ROWS, 128))
_MOST_CPU_ROWS = 256  # a larger step takes far longer than its calls do


class Shape(NamedTuple):
    rows: int
    chunks: int
    longest_query: int  # a mixed graph's is all of its rows

    @property
    def is_decode(self) -> bool:
        return self.longest_query == 1


class GraphShapes:
    """A decode graph has a chunk for each row. A mixed graph takes prompts, drafts and decode rows alike."""

    def __init__(self, capacity: Capacity, device: torch.device, *, is_recurrent: bool) -> None:
        most_decode_rows = min(capacity.step_chunks, DECODE_GRAPH_ROWS)
        self._is_exact = device.type == "cpu"
        if self._is_exact:
            decode_rows = list(range(1, most_decode_rows + 1))
            mixed_rows = []
        else:
            decode_rows = _up_to(_DECODE_ROWS, most_decode_rows)
            mixed_rows = _up_to(_MIXED_ROWS, min(capacity.most_rows, GRAPH_ROWS))
        self.decode = [Shape(rows, rows, 1) for rows in decode_rows]
        self.mixed = [Shape(rows, min(rows, capacity.max_requests), rows) for rows in mixed_rows if rows > 1]
        self.most_rows = max(decode_rows + mixed_rows + [_MOST_CPU_ROWS if self._is_exact else 0])

        # So that they need no shapes of their own, drafts get a chunk each, unless a state passes from row to row.
        self._longest_in_decode = 1
        if self._is_exact and not is_recurrent:
            self._longest_in_decode += capacity.draft_tokens

    def holding(self, step: Shape) -> Shape | None:
        if step.longest_query <= self._longest_in_decode and step.rows <= self.decode[-1].rows:
            return self.decode[bisect_left(self.decode, (step.rows,))]
        if self._is_exact and step.rows <= _MOST_CPU_ROWS:
            return Shape(step.rows, step.chunks, step.rows)
        place = bisect_left(self.mixed, (step.rows,))
        if place < len(self.mixed) and step.chunks <= self.mixed[place].chunks:
            return self.mixed[place]
        return None


def _up_to(usual: tuple[int, ...], largest: int) -> list[int]:
    return [*(rows for rows in usual if rows < largest), largest]
