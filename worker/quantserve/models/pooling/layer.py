"""Pool the prompts of a step. Such a step is never recorded, so plain torch may compute it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from quantserve.models.interface import PooledRows
from quantserve.models.pooling.spec import PoolerSpec
from quantserve.models.run.loader import Loader


class Pooler:
    def __init__(self, spec: PoolerSpec, loader: Loader) -> None:
        self._modes = spec.modes
        self._dtype = loader.ops.dtype
        self._dense, self._score, self._against = (
            loader.exact_linear(matrix) if matrix else None for matrix in (spec.dense, spec.score, spec.against)
        )

    def __call__(self, hidden: Tensor, prompts: Sequence[PooledRows]) -> Tensor:
        """float32 [prompts, width]."""
        hidden = hidden.float()
        by_mode = [torch.stack([_pool(mode, hidden, rows) for rows in prompts]) for mode in self._modes]
        pooled = torch.cat(by_mode, 1)
        if self._dense:
            pooled = self._dense(pooled.to(self._dtype), torch.float32).tanh()
        if self._score is None:
            return pooled
        pooled = pooled.to(self._dtype)
        scores = self._score(pooled, torch.float32)
        return scores - self._against(pooled, torch.float32) if self._against else scores


def _pool(mode: str, hidden: Tensor, rows: PooledRows) -> Tensor:
    if mode == "cls":
        return hidden[rows.start]
    if mode == "lasttoken":
        return hidden[rows.end - 1]
    states = hidden[rows.start : rows.end]
    if mode == "max":
        return states.amax(0)
    if mode == "weightedmean":
        weights = torch.arange(len(states), dtype=states.dtype, device=states.device) + (rows.first_position + 1)
        return weights @ states / weights.sum()
    return states.mean(0) if mode == "mean" else states.sum(0) / len(states) ** 0.5
