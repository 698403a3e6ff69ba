"""RoPE's positions, for the sequences in which they are not the tokens' places."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quantserve.engine.step import Chunk
from quantserve.runner.requests import RequestTable
from quantserve.runner.rows import Rows


def with_positions(rows: Rows, chunks: Sequence[Chunk], requests: RequestTable) -> Rows:
    """LongRoPE shifts a whole sequence. Images shift all that follows them, and their own rows have several axes."""
    positions = rows.places + requests.shifts[rows.owners]
    on_axes = None
    first_row = rows.decodes
    for index, start, end, _, _ in chunks:
        request = requests.running[index]
        if request.positions is not None and start < request.prompt_length:
            own = request.positions[:, start:end] + request.position_offset
            if on_axes is None:
                on_axes = np.tile(positions, (len(own), 1))
            on_axes[:, first_row : first_row + own.shape[1]] = own
        first_row += end - start
    return replace(rows, positions=positions, image_positions=on_axes)
