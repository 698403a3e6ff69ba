"""How often drafts turn out to be the tokens that the target samples."""

from __future__ import annotations

from dataclasses import dataclass

_PRIOR_WEIGHT = 3.0  # in drafts
_LONG_PRIOR_WEIGHT = 20.0  # so that a bad first request is not taken for the usual
_MEMORY = 0.98  # for each draft that is judged, and for each step that a drafter rests
_LONG_MEMORY = 0.995
_STREAK_MEMORY = 0.7  # for each step
_STREAK_COST = 0.15  # taken from the rate for each wrong draft beyond those expected
_LONG_MATCH = 8  # tokens; longer ones are as good as each other


class Acceptance:
    """The chance that a draft is right if those before it are: a mean in which recent drafts count most."""

    def __init__(self, prior: float) -> None:
        self.rate = prior
        self._weight = _PRIOR_WEIGHT
        self._usual = prior  # the same mean, over much longer
        self._usual_weight = _LONG_PRIOR_WEIGHT

    def record(self, is_right: bool) -> None:
        self._weight = _MEMORY * self._weight + 1
        self.rate += (float(is_right) - self.rate) / self._weight
        self._usual_weight = _LONG_MEMORY * self._usual_weight + 1
        self._usual += (float(is_right) - self._usual) / self._usual_weight

    def age(self) -> None:
        """The older the evidence, the more the next draft counts, and the less a run of bad luck does."""
        self.rate += (1 - _LONG_MEMORY) * (self._usual - self.rate)
        self._weight = max(_MEMORY * self._weight, _PRIOR_WEIGHT)


class Streak:
    """How one request's last few drafts did against the replica's rate. In a hard passage, wrong ones come in runs."""

    def __init__(self) -> None:
        self._shortfall = 0.0

    def record(self, is_right: bool, rate: float) -> None:
        self._shortfall += rate - float(is_right)

    def age(self) -> None:
        self._shortfall *= _STREAK_MEMORY

    def discounted(self, rate: float) -> float:
        """A good streak adds nothing: too few drafts cost less than too many."""
        return max(rate - _STREAK_COST * max(self._shortfall, 0.0), 0.0)


class AcceptanceByMatch:
    """For n-grams. Two tokens that recur are mostly chance, and eight are a passage that is being copied."""

    longest = _LONG_MATCH

    def __init__(self) -> None:
        self._rates = [Acceptance(prior=length / (length + 4)) for length in range(_LONG_MATCH + 1)]

    def after(self, matched: int, count: int) -> list[Acceptance]:
        """For each of `count` drafts: every one that is right makes the match longer."""
        return [self._rates[min(matched + place, _LONG_MATCH)] for place in range(count)]


@dataclass(frozen=True, kw_only=True)
class Guess:
    """Drafts that will be judged by the tokens that come, whether or not a step checked them."""

    start: int  # the first one's position
    tokens: list[int]
    rates: list[Acceptance]  # that each one counts in

    def judge(self, tokens: list[int], streak: Streak) -> bool:
        """Whether none was wrong. Those after a wrong one say nothing."""
        for draft, token, acceptance in zip(self.tokens, tokens[self.start :], self.rates, strict=False):
            streak.record(draft == token, acceptance.rate)
            acceptance.record(draft == token)
            if draft != token:
                return False
        return True
