"""The leader's side of speculative decoding: when to draft, how far, and from where."""

from __future__ import annotations

from array import array
from dataclasses import dataclass

import numpy as np

from quantserve.engine.messages import EngineStats
from quantserve.engine.scheduler import Scheduler, Step
from quantserve.engine.sequence import Sequence
from quantserve.engine.step import Ranks, Work
from quantserve.options import Speculation

_TRIAL_TOKENS = 256  # drafted whatever the costs say, to learn how often drafts are accepted
_PRIOR_ACCEPTANCE = 0.75
_MEMORY = 0.985  # per draft judged
_RECOVERY = 0.002  # per step without drafts, towards the prior: a model that backed off tries again
_WORTHWHILE = 1.08


@dataclass(frozen=True)
class StepCosts:
    """Seconds for a step of so many rows, measured at start."""

    rows: list[int]
    target: list[float]
    draft: list[float]

    def seconds(self, curve: list[float], rows: int) -> float:
        return float(np.interp(rows, self.rows, curve)) * max(1.0, rows / self.rows[-1])


class Pacer:
    """Chooses the draft length that gives the most tokens a second, which may be none."""

    def __init__(self, costs: StepCosts, longest: int) -> None:
        self._costs = costs
        self._longest = longest
        self.acceptance = _PRIOR_ACCEPTANCE

    def judge(self, drafted: int, accepted: int) -> None:
        # Drafts after the first rejected one were never put to the test.
        for hit in [1] * accepted + [0] * (accepted < drafted):
            self.acceptance = _MEMORY * self.acceptance + (1 - _MEMORY) * hit

    def length(self, rows: int, drafting: int) -> int:
        """For a step of `rows` rows, `drafting` of which could be followed by drafts."""
        costs = self._costs
        best, best_rate = 0, _WORTHWHILE * rows / costs.seconds(costs.target, rows)
        draft_seconds = costs.seconds(costs.draft, drafting)
        tokens = float(rows)
        for length in range(1, self._longest + 1):
            tokens += drafting * self.acceptance**length
            rate = tokens / (costs.seconds(costs.target, rows + drafting * length) + length * draft_seconds)
            if rate > best_rate:
                best, best_rate = length, rate
        if not best:
            self.acceptance += _RECOVERY * max(0.0, _PRIOR_ACCEPTANCE - self.acceptance)
        return best


def look_up(tokens: list[int], shortest: int, longest: int, count: int) -> list[int]:
    """What followed the latest earlier occurrence of the longest ending that has one."""
    packed = array("i", tokens)
    text, width = packed.tobytes(), packed.itemsize
    for size in range(min(longest, len(tokens) - 1), shortest - 1, -1):
        ending, end = text[-size * width :], len(text) - width
        while (at := text.rfind(ending, 0, end)) >= 0:
            if at % width == 0:
                return tokens[at // width + size :][:count]
            end = at + len(ending) - 1
    return []


class Speculator:
    def __init__(
        self,
        config: Speculation,
        ranks: Ranks,
        scheduler: Scheduler,
        stats: EngineStats,
        costs: StepCosts,
    ) -> None:
        self._config = config
        self._ranks = ranks
        self._scheduler = scheduler
        self._stats = stats
        self._pacer = Pacer(costs, config.num_speculative_tokens)

    def add_drafts(self, step: Step) -> None:
        """Append drafts to the step's decode rows, so that one pass checks them all."""
        config = self._config
        rows = sum(work.rows for _, work in step)
        decoding = [(s, work) for s, work in step if work.samples and work.rows == 1 and work.start >= s.prompt_length]
        found: dict[Sequence, list[int]] = {}
        if config.method == "ngram":
            sizes = config.prompt_lookup_min, config.prompt_lookup_max, config.num_speculative_tokens
            found = {sequence: look_up(sequence.tokens, *sizes) for sequence, _ in decoding}
            decoding = [(sequence, work) for sequence, work in decoding if found[sequence]]
        if not decoding:
            return
        on_trial = self._stats.draft_tokens < _TRIAL_TOKENS
        length = config.num_speculative_tokens if on_trial else self._pacer.length(rows, len(decoding))
        length = min(length, (self._scheduler.capacity.step_tokens - rows) // len(decoding))
        chosen = [(sequence, work) for sequence, work in decoding if length and self._make_room(sequence, length)]
        if chosen and config.method != "ngram":
            found = self._ask_ranks(chosen, length)
        for sequence, work in chosen:
            drafts = found[sequence][:length]
            work.tokens += drafts
            work.samples += len(drafts)
            work.blocks = sequence.blocks
            sequence.scheduled += len(drafts)

    def judge(self, drafted: int, accepted: int) -> None:
        self._pacer.judge(drafted, accepted)
        self._stats.drafts += 1
        self._stats.draft_tokens += drafted
        self._stats.accepted_tokens += accepted

    def _make_room(self, sequence: Sequence, drafts: int) -> bool:
        end = sequence.scheduled + drafts
        fits = end <= self._scheduler.capacity.max_model_len and sequence.scheduled + 1 < sequence.max_length
        return fits and self._scheduler.reserve(sequence, end)

    def _ask_ranks(self, chosen: Step, length: int) -> dict[Sequence, list[int]]:
        works = []
        for sequence, work in chosen:
            # A draft model reads all that came since it last ran; the MTP head has seen every step.
            start = sequence.drafted if self._config.method == "draft_model" else work.start
            works.append(Work(work.seat, sequence.tokens[start:], start, sequence.blocks, work.sampling, 1))
            sequence.drafted = len(sequence.tokens)
        drafts = self._ranks.call("draft", works, length)[-1]
        return {sequence: tokens for (sequence, _), tokens in zip(chosen, drafts, strict=True)}
