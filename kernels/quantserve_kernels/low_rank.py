"""The operands of LoRA, in which each row of a step may take another adapter.

An adapter lies in a slot of one flat pool, and a table says where. So loading another changes only data, and a
recorded step stays valid. A layer's outputs are cut into segments, such as q, k and v, and each becomes

    out + gain * out + up @ (down @ x) + shift
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

PANEL = 16
ABSENT = -1


class Entry(NamedTuple):
    """What one adapter does to one segment. All but the rank are offsets into the pool, or ABSENT."""

    rank: int = 0
    down: int = ABSENT  # panels of [rank, inputs]. Without it, `up` takes the first `rank` inputs as they are
    up: int = ABSENT  # panels of [outputs, rank]
    affine: int = ABSENT  # a gain for each output, and then a shift for each
    lookup: int = ABSENT  # [vocabulary, rank], for an embedding


@dataclass(frozen=True, kw_only=True)
class LowRank:
    """One layer's part of every slot."""

    pool: Tensor  # flat, in the backend's `cache_dtype`
    entries: Tensor  # int64 [slots, segments, the fields of Entry]
    starts: Tensor  # int32 [segments + 1]: each segment's first output, and the layer's width
    widest: int  # of the segments
    most_rank: int  # of any entry that has a `down`


def padded(outputs: int) -> int:
    return outputs + -outputs % PANEL


def to_panels(matrix: Tensor) -> Tensor:
    """[N, K] as flat [N / PANEL, K, PANEL], in which a vector holds one input's weights for PANEL outputs."""
    outputs, inputs = matrix.shape
    whole = torch.nn.functional.pad(matrix, (0, 0, 0, padded(outputs) - outputs))
    return whole.view(-1, PANEL, inputs).transpose(1, 2).flatten()


def from_panels(pool: Tensor, offset: int, outputs: int, inputs: int) -> Tensor:
    panels = pool[offset : offset + padded(outputs) * inputs].view(-1, inputs, PANEL)
    return panels.transpose(1, 2).flatten(0, 1)[:outputs]
