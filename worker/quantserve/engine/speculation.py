"""The leader's side of speculative decoding: which sequences get drafts, and from where.

N-grams cost nothing until a step checks them, so all are looked up and judged, and only the likely ones are checked.
A model's drafts must be paid for to be judged. While they do not pay, it is probed out of a small share of the time.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from quantserve.engine.acceptance import Acceptance, AcceptanceByMatch, Guess
from quantserve.engine.messages import EngineStats
from quantserve.engine.pacer import Offer, Pacer, StepCosts
from quantserve.engine.ranks import RankCalls, Ranks
from quantserve.engine.scheduler import Scheduler
from quantserve.engine.sequence import Sequence
from quantserve.engine.step_writer import StepWriter
from quantserve.options import Speculation

TRIAL_TOKENS = 16  # drafted whatever the costs say, so that verification covers drafts on any machine
_PRIOR_ACCEPTANCE = 0.7  # of a model's drafts
_PROBING_SHARE = 0.005  # of the time of steps without drafts
_NOTICEABLE_SHARE = 0.01  # of the time that a request has left
_RELUCTANCE = 20  # times as rarely, a probe is made that its request would notice


class Speculator:
    def __init__(
        self, config: Speculation, ranks: Ranks, scheduler: Scheduler, stats: EngineStats, costs: StepCosts
    ) -> None:
        self._config = config
        self._longest = config.num_speculative_tokens
        self._ranks = ranks
        self._capacity = scheduler.capacity
        self._cache = scheduler.cache
        self._stats = stats
        self._pacer = Pacer(costs, scheduler.work)
        self._by_match = AcceptanceByMatch()
        self._acceptance = Acceptance(_PRIOR_ACCEPTANCE)
        self._probing_seconds = 0.0  # saved up since the last wrong draft

    def propose(
        self, rows: Mapping[Sequence, int], writer: StepWriter, before_waiting: Callable[[], None]
    ) -> dict[Sequence, list[int]]:
        """Drafts to follow the step's decode rows, so that one pass checks them all. They have room in the cache."""
        decoding = [sequence for sequence in rows if _can_take_drafts(sequence)]
        row_count = sum(rows.values())
        self._judge_guesses(decoding)
        if not decoding or not (self._is_on_trial or self._pacer.could_pay(row_count, len(decoding), self._longest)):
            return {}
        if self._config.method == "ngram":
            return self._look_up(decoding, row_count)
        lengths = self._model_lengths(decoding, row_count)
        if not lengths:
            return {}
        before_waiting()
        return self._draft(lengths, writer)

    def count(self, drafted: int, accepted: int) -> None:
        self._stats.drafts += 1
        self._stats.draft_tokens += drafted
        self._stats.accepted_tokens += accepted

    @property
    def _is_on_trial(self) -> bool:
        return self._stats.draft_tokens < TRIAL_TOKENS

    def _judge_guesses(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            sequence.streak.age()
            if sequence.guess is not None and not sequence.guess.judge(sequence.tokens, sequence.streak):
                self._probing_seconds = 0.0
            sequence.guess = None

    def _look_up(self, decoding: list[Sequence], rows: int) -> dict[Sequence, list[int]]:
        offers = {}
        drafts = {}
        for sequence in decoding:
            match = sequence.ngrams.find(
                shortest=self._config.prompt_lookup_min, longest=self._config.prompt_lookup_max
            )
            if match is None:
                continue
            # One more than a step checks, since it samples one more.
            found = sequence.tokens[match : match + self._longest + 1]
            rates = self._by_match.after(sequence.ngrams.matched(match, most=self._by_match.longest), len(found))
            sequence.guess = Guess(start=len(sequence.tokens), tokens=found, rates=rates)
            offers[sequence] = _offer(sequence, [each.rate for each in rates[: self._longest]])
            drafts[sequence] = found
        lengths = self._reserved(self._lengths(offers, rows))
        return {sequence: drafts[sequence][:length] for sequence, length in lengths.items()}

    def _model_lengths(self, decoding: list[Sequence], rows: int) -> dict[Sequence, int]:
        offers = {}
        for sequence in decoding:
            rates = [sequence.streak.discounted(self._acceptance.rate)] * self._longest
            offers[sequence] = _offer(sequence, rates, self._unread(sequence))
        lengths = self._lengths(offers, rows) or self._probe(offers, rows)
        # One call drafts for all, and writes as many guesses to the cache for each.
        passes = max(lengths.values(), default=0)
        return {sequence: lengths[sequence] for sequence in self._reserved(dict.fromkeys(lengths, passes))}

    def _unread(self, sequence: Sequence) -> int:
        """Beyond the last step's tokens. An MTP head reads along with the target."""
        if self._config.method == "mtp":
            return 0
        return max(len(sequence.tokens) - sequence.drafter_length - self._longest - 1, 0)

    def _lengths(self, offers: Mapping[Sequence, Offer], rows: int) -> dict[Sequence, int]:
        spare_rows = self._spare_rows(rows)
        if self._is_on_trial:
            lengths = [min(len(offer.rates), spare_rows // len(offers)) for offer in offers.values()]
        else:
            lengths = self._pacer.lengths(rows, list(offers.values()), spare_rows)
        return {sequence: length for sequence, length in zip(offers, lengths, strict=True) if length}

    def _probe(self, offers: Mapping[Sequence, Offer], rows: int) -> dict[Sequence, int]:
        """One draft, once it has been saved up for. It is repeated until one is wrong, or drafts pay again."""
        self._acceptance.age()
        step_seconds = self._pacer.plain_seconds(rows)
        self._probing_seconds += _PROBING_SHARE * step_seconds
        cheapest = min(offers, key=lambda sequence: offers[sequence].unread)
        price = self._pacer.probe_seconds(rows, offers[cheapest])
        if price > _NOTICEABLE_SHARE * offers[cheapest].tokens_left * step_seconds:
            price *= _RELUCTANCE
        if self._probing_seconds < price:
            return {}
        perfect = [replace(offer, rates=[1.0] * self._longest) for offer in offers.values()]
        if not any(self._pacer.lengths(rows, perfect, self._spare_rows(rows))):
            return {}
        return {cheapest: 1}

    def _draft(self, lengths: Mapping[Sequence, int], writer: StepWriter) -> dict[Sequence, list[int]]:
        replies = self._ranks.call(RankCalls.draft, writer.write_for_drafter(list(lengths)), max(lengths.values()))
        drafts = {}
        for (sequence, length), found in zip(lengths.items(), replies[-1], strict=True):
            sequence.drafter_length = len(sequence.tokens)
            sequence.guess = Guess(start=len(sequence.tokens), tokens=found, rates=[self._acceptance] * len(found))
            drafts[sequence] = found[:length]
        return drafts

    def _spare_rows(self, rows: int) -> int:
        return max(self._capacity.step_tokens - rows, 0)  # an image may have overfilled the step

    def _reserved(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, int]:
        return {sequence: length for sequence, length in lengths.items() if self._reserve(sequence, length)}

    def _reserve(self, sequence: Sequence, drafts: int) -> bool:
        end = len(sequence.tokens) + drafts
        if len(sequence.tokens) <= self._capacity.short_context < end:
            return False
        return end <= self._capacity.max_model_len and self._cache.reserve(sequence, end) == end


def _offer(sequence: Sequence, rates: list[float], unread: int = 0) -> Offer:
    length = len(sequence.tokens)
    return Offer(rates=rates, context=length, tokens_left=sequence.max_length - length, unread=unread)


def _can_take_drafts(sequence: Sequence) -> bool:
    """Whether it is at its last token, which it sampled since its admission, and wants more than one after it."""
    length = len(sequence.tokens)
    is_decoding = sequence.is_announced and sequence.scheduled == length - 1 and length > sequence.given_length
    return is_decoding and length + 1 < sequence.max_length
