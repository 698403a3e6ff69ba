"""The leader's side of speculative decoding: which sequences get drafts, and from where."""

from __future__ import annotations

from collections.abc import Mapping

from quantserve.engine.messages import EngineStats
from quantserve.engine.pacer import Pacer, StepCosts
from quantserve.engine.ranks import RankCalls, Ranks
from quantserve.engine.scheduler import Scheduler
from quantserve.engine.sequence import Sequence
from quantserve.engine.step_writer import StepWriter
from quantserve.options import Speculation

_TRIAL_TOKENS = 256  # drafted whatever the costs say, to learn how often drafts are accepted


class Speculator:
    def __init__(
        self, config: Speculation, ranks: Ranks, scheduler: Scheduler, stats: EngineStats, costs: StepCosts
    ) -> None:
        self._config = config
        self._ranks = ranks
        self._capacity = scheduler.capacity
        self._cache = scheduler.cache
        self._stats = stats
        self._pacer = Pacer(costs, config.num_speculative_tokens)

    def propose(self, rows: Mapping[Sequence, int], writer: StepWriter) -> dict[Sequence, list[int]]:
        """Drafts to follow the step's decode rows, so that one pass checks them all. They have room in the cache."""
        decoding = [sequence for sequence in rows if _can_take_drafts(sequence)]
        looks_up = self._config.method == "ngram"
        drafts = {}
        if looks_up:
            drafts = {sequence: self._look_up(sequence) for sequence in decoding}
            decoding = [sequence for sequence in decoding if drafts[sequence]]
        length = self._length(sum(rows.values()), len(decoding))
        if not length:
            return {}
        chosen = [sequence for sequence in decoding if self._reserve(sequence, length)]
        if chosen and not looks_up:
            replies = self._ranks.call(RankCalls.draft, writer.write_for_drafter(chosen), length)
            drafts = dict(zip(chosen, replies[-1], strict=True))
        return {sequence: drafts[sequence][:length] for sequence in chosen}

    def judge(self, drafted: int, accepted: int) -> None:
        self._pacer.judge(drafted, accepted)
        self._stats.drafts += 1
        self._stats.draft_tokens += drafted
        self._stats.accepted_tokens += accepted

    def _look_up(self, sequence: Sequence) -> list[int]:
        config = self._config
        return sequence.ngrams.drafts(
            shortest=config.prompt_lookup_min,
            longest=config.prompt_lookup_max,
            count=config.num_speculative_tokens,
        )

    def _length(self, rows: int, drafting: int) -> int:
        if not drafting:
            return 0
        length = self._config.num_speculative_tokens
        if self._stats.draft_tokens >= _TRIAL_TOKENS:
            length = self._pacer.length(rows, drafting)
        spare_rows = max(self._capacity.step_tokens - rows, 0)  # an image may have overfilled the step
        return min(length, spare_rows // drafting)

    def _reserve(self, sequence: Sequence, drafts: int) -> bool:
        end = len(sequence.tokens) + drafts
        if len(sequence.tokens) <= self._capacity.short_context < end:
            return False
        return end <= self._capacity.max_model_len and self._cache.reserve(sequence, end) == end


def _can_take_drafts(sequence: Sequence) -> bool:
    """Whether it is at its last token, which it sampled since its admission, and wants more than one after it."""
    length = len(sequence.tokens)
    is_decoding = sequence.is_announced and sequence.scheduled == length - 1 and length > sequence.given_length
    return is_decoding and length + 1 < sequence.max_length
