"""A replica of one rank, which runs in the leader's own process."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from quantserve.engine.step import StepResult, Work
from quantserve.errors import RankFailure
from quantserve.plan import Plan
from quantserve.ranks.rank import Rank


class LocalRanks:
    def __init__(self, plan: Plan, device: str) -> None:
        self._on_gpu = device == "cuda"
        self._rank: Rank | None = Rank(plan, 0, "cuda:0" if self._on_gpu else device)
        self._launched: deque[Callable[[], StepResult]] = deque()

    def submit(self, step: list[Work]) -> None:
        self._launched.append(self.call("launch", step)[0])

    def result(self) -> StepResult:
        return self._launched.popleft()()

    def call(self, method: str, *arguments: Any) -> list[Any]:
        if (rank := self._rank) is None:
            raise RankFailure("The engine has been shut down.")
        return [getattr(rank, method)(*arguments)]

    def check(self) -> None:
        pass

    def close(self) -> None:
        self._rank = None
        if self._on_gpu:
            gc.collect()
            torch.cuda.empty_cache()
