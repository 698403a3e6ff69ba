"""A replica of one rank, which runs in the leader's own process."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Callable
from typing import Concatenate

import numpy as np
import torch

from quantserve.engine.ranks import Arguments, RankCalls, Reply
from quantserve.engine.step import Step, StepResult
from quantserve.errors import RankFailure
from quantserve.plan import Plan
from quantserve.runner.device import advising
from quantserve.runner.rank import Rank
from quantserve.runner.read_back import Wait


class LocalRanks:
    """Implements `Ranks`."""

    def __init__(self, plan: Plan) -> None:
        self._on_gpu = plan.options.device == "cuda"
        self._rank: Rank | None = Rank(plan, 0, "cuda:0" if self._on_gpu else "cpu")
        self._prepared: Callable[[], Wait] | None = None
        self._launched: deque[Wait] = deque()

    def submit(self, step: Step) -> None:
        """A CPU has no queue: launching a step there is running it. So that is left until its result is asked for."""
        self._launch()
        self._prepared = self._open_rank().prepare(step)
        if self._on_gpu:
            self._launch()

    def result(self) -> StepResult:
        self._launch()
        wait = self._launched.popleft()
        return wait()

    def call(
        self,
        method: Callable[Concatenate[RankCalls, Arguments], Reply],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> list[Reply]:
        rank: RankCalls = self._open_rank()
        with advising(f"in a rank's {method.__name__}"):
            return [getattr(rank, method.__name__)(*arguments, **keywords)]

    def expert_counts(self) -> dict[int, np.ndarray]:
        rank = self._rank
        return rank.expert_counts() if rank else {}

    def begin_serving(self) -> None:
        pass

    def check(self) -> None:
        pass

    def close(self) -> None:
        self._rank = None
        if self._on_gpu:
            gc.collect()
            torch.cuda.empty_cache()

    def _launch(self) -> None:
        launch = self._prepared
        self._prepared = None
        if launch is not None:
            self._launched.append(launch())

    def _open_rank(self) -> Rank:
        if (rank := self._rank) is None:
            raise RankFailure("The engine has been shut down.")
        return rank
