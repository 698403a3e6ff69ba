"""How many drafts pay, from what steps cost and how likely the drafts are to be accepted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from quantserve.engine.work import Work

_WORTHWHILE = 1.08  # times the speed without drafts: costs and chances are only estimates
_LEAST_CHANCE = 0.25  # a row that was timed as free is not quite
_LIKELY_ANSWER = 128  # tokens still to come, for a request that allows more


@dataclass(frozen=True)
class StepCosts:
    """Seconds for a step of so many rows with no context, measured at start."""

    rows: list[int]
    target: list[float]
    draft: list[float]

    def seconds(self, curve: list[float], rows: int) -> float:
        return float(np.interp(rows, self.rows, curve)) * max(1.0, rows / self.rows[-1])

    def row_seconds(self, curve: list[float]) -> float:
        """What a row adds to a step so large that it is bound by arithmetic."""
        if len(self.rows) == 1:
            return curve[0]
        return max(curve[-1] - curve[-2], 0.0) / (self.rows[-1] - self.rows[-2])


@dataclass(frozen=True, kw_only=True)
class Offer:
    """The drafts that one sequence could have."""

    rates: Sequence[float]  # for each, the chance that it is accepted if those before it are
    context: int
    tokens_left: int
    unread: int = 0  # tokens that a draft model must read first


class Pacer:
    """Chooses the draft lengths that give the most tokens a second, which may be none."""

    def __init__(self, costs: StepCosts, work: Work) -> None:
        self._work = work
        self._target = cache(partial(costs.seconds, costs.target))
        self._draft = cache(partial(costs.seconds, costs.draft))
        self._seconds_a_multiply = costs.row_seconds(costs.target) / (work.row + work.sample)
        self._seconds_to_read = costs.row_seconds(costs.draft)

    def could_pay(self, rows: int, drafting: int, longest: int) -> bool:
        """Whether drafts that are all accepted would. A large batch is spared the rest of the reckoning."""
        for length in range(1, longest + 1):
            tokens = rows + drafting * length
            seconds = self._target(tokens) + length * self._draft(drafting)
            if tokens / seconds > _WORTHWHILE * rows / self._target(rows):
                return True
        return False

    def lengths(self, rows: int, offers: Sequence[Offer], spare_rows: int) -> list[int]:
        """How many drafts of each offer to add to a step of `rows` rows. The likeliest are taken first."""
        drafts = sorted(_likely_drafts(offers), key=lambda draft: -draft[0])[:spare_rows]
        if not drafts:
            return [0] * len(offers)
        attention = [self._attention_seconds(offer) for offer in offers]
        beside_rows = sum(attention)
        best_rate = _WORTHWHILE * rows / (self._target(rows) + beside_rows)
        best_count = drafting = passes = 0
        tokens = float(rows)
        for count, (chance, number, length) in enumerate(drafts, 1):
            offer = offers[number]
            tokens += chance
            beside_rows += attention[number]
            passes = max(passes, length)
            if length == 1:
                drafting += 1
                # Catching up is paid for once, and serves the rest of the answer.
                steps_left = min(offer.tokens_left, _LIKELY_ANSWER) / (1 + sum(offer.rates))
                beside_rows += offer.unread * self._seconds_to_read / steps_left
            rate = tokens / (self._target(rows + count) + passes * self._draft(drafting) + beside_rows)
            if rate > best_rate:
                best_rate = rate
                best_count = count
        lengths = [0] * len(offers)
        for _, number, length in drafts[:best_count]:
            lengths[number] = length
        return lengths

    def plain_seconds(self, rows: int) -> float:
        return self._target(rows)

    def probe_seconds(self, rows: int, offer: Offer) -> float:
        """What one draft is expected to lose. A drafter that about breaks even is probed for nothing."""
        saved = offer.rates[0] * self._target(rows) / rows
        checking = self._target(rows + 1) - self._target(rows) + self._attention_seconds(offer)
        return offer.unread * self._seconds_to_read + self._draft(1) + checking - saved

    def _attention_seconds(self, offer: Offer) -> float:
        """Of one row. On a CPU each draft is a chunk of its own, and reads the whole context."""
        work = self._work
        return (work.of_row(offer.context) - work.row + work.of_chunk(offer.context)) * self._seconds_a_multiply


def _likely_drafts(offers: Sequence[Offer]) -> list[tuple[float, int, int]]:
    """Each one's chance of being accepted, its offer's number, and the length of the draft that it ends."""
    drafts = []
    for number, offer in enumerate(offers):
        chance = 1.0
        for length, rate in enumerate(offer.rates, 1):
            chance *= rate
            if chance < _LEAST_CHANCE:
                break
            drafts.append((chance, number, length))
    return drafts
