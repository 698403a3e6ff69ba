"""Has replicas score the gate's texts, in the background, since that may take minutes."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import aiohttp

from quantserve_operator.decision.actions import ScoreTexts
from quantserve_operator.decision.gate import SCORING_FAILED
from quantserve_operator.leaders import ScoringError, fetch_bits
from quantserve_operator.model import Key
from quantserve_operator.status import Cause, Score
from quantserve_operator.texts import LEAD_IN

_RETRY_SECONDS = 3
_QUIET_RETRIES = 2
_SMALLEST_FIGURE = 1e-6  # a baseline is divided by


@dataclass
class _Scoring:
    order: ScoreTexts
    task: asyncio.Task[None] | None = None
    result: Score | Cause | None = None  # a cause stands until the passage that failed is scored


class Scorer:
    def __init__(self, http: aiohttp.ClientSession, port: int, wake: Callable[[Key], None]) -> None:
        self._http = http
        self._port = port
        self._wake = wake
        self._scorings: dict[Key, list[_Scoring]] = {}

    async def run(self) -> None:
        """Ends every scoring when it is cancelled."""
        try:
            await asyncio.Future()
        finally:
            for key in list(self._scorings):
                self.keep(key, [])

    def results(self, key: Key) -> dict[str, Score | Cause]:
        return {each.order.revision: each.result for each in self._scorings.get(key, []) if each.result}

    def keep(self, key: Key, orders: Sequence[ScoreTexts]) -> None:
        """Starts those of a model's scorings that are new, and ends those that are no longer asked for."""
        kept = []
        for scoring in self._scorings.pop(key, []):
            if scoring.order in orders:
                kept.append(scoring)
            elif scoring.task:
                scoring.task.cancel()
        for order in orders:
            if all(scoring.order != order for scoring in kept):
                scoring = _Scoring(order)
                scoring.task = asyncio.create_task(self._score(key, scoring))
                kept.append(scoring)
        if kept:
            self._scorings[key] = kept

    async def _score(self, key: Key, scoring: _Scoring) -> None:
        """One passage at a time, so that the users of a serving replica hardly notice."""
        texts = scoring.order.texts
        lead_in = await self._bits(key, scoring, LEAD_IN)
        bits = 0.0
        for passage in texts.passages:
            bits += await self._bits(key, scoring, LEAD_IN + passage) - lead_in
        figure = max(_SMALLEST_FIGURE, bits / sum(len(passage.encode()) for passage in texts.passages))
        scoring.result = Score(texts=texts.digest, bits_per_byte=f"{figure:.5g}")
        self._wake(key)

    async def _bits(self, key: Key, scoring: _Scoring, prompt: str) -> float:
        order = scoring.order
        for retries in itertools.count():
            try:
                bits = await fetch_bits(
                    self._http, order.host, self._port, key=order.api_key, model=key.name, prompt=prompt
                )
                break
            except ScoringError as error:
                if retries >= _QUIET_RETRIES:
                    scoring.result = Cause(reason=SCORING_FAILED, message=str(error))
                    self._wake(key)
            await asyncio.sleep(_RETRY_SECONDS * min(retries + 1, 20))
        scoring.result = None
        return bits
