"""A step of a model that embeds or reranks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from quantserve.engine.step import Chunk
from quantserve.models.interface import PooledRows
from quantserve.models.pooling.layer import Pooler
from quantserve.runner.read_back import ReadBack
from quantserve.runner.requests import RequestState


def token_types(chunks: Sequence[Chunk], running: Mapping[int, RequestState], rows: int) -> np.ndarray | None:
    """None unless some prompt is a pair of texts with a type each."""
    types = np.zeros(rows, np.int32)
    end = 0
    for chunk in chunks:
        end += chunk.end - chunk.start
        pooling = running[chunk.request_index].pooling
        if pooling and pooling.second_text is not None:
            types[end - (chunk.end - pooling.second_text) : end] = 1
    return types if types.any() else None


def pool_prompts(
    pooler: Pooler, hidden: Tensor, chunks: Sequence[Chunk], running: Mapping[int, RequestState], read_back: ReadBack
) -> None:
    """Add to the result those that end in this step."""
    ending = {}
    end = 0
    for chunk in chunks:
        end += chunk.end - chunk.start
        request = running[chunk.request_index]
        if request.pooling and chunk.end == request.prompt_length:
            first = max(request.pooling.first_pooled, chunk.start)
            ending[chunk.request_index] = PooledRows(end - (chunk.end - first), end, first)

    def read(pooled: Tensor) -> None:
        read_back.result.pooled = dict(zip(ending, pooled.numpy().copy(), strict=True))

    if ending:
        read_back.add(read, pooler(hidden, list(ending.values())))
