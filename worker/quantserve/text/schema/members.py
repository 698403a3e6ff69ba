"""Rules for the members of an object: listed ones in their order, then unlisted ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from quantserve.text.lark import GrammarError, Rules


@dataclass(frozen=True)
class Member:
    rule: str  # its key and its value
    is_required: bool


class Members:
    def __init__(self, rules: Rules, listed: Sequence[Member], unlisted: str | None, separator: str) -> None:
        self._rules = rules
        self._listed = listed
        self._unlisted = unlisted
        self._separator = separator
        self._required_before = [0, *accumulate(int(member.is_required) for member in listed)]
        self._runs: dict[tuple[int, int, int, int], str] = {}

    def rule(self, fewest: int, most: int | None) -> str:
        count = len(self._listed)
        if most is not None and most < fewest:
            return self._rules.choice()
        options = self._alone(0, count, fewest, count if most is None else most)
        if self._unlisted is None:
            return self._rules.choice(*options)
        # A grammar cannot keep a key from coming twice, so only one unlisted property is sure to count.
        if fewest > count + 1:
            raise GrammarError(
                f"minProperties {fewest} needs several unlisted keys, which cannot be kept from repeating. "
                "List the properties, or use an array with minItems."
            )
        ranges: list[tuple[int, int, int | None]]  # the fewest and most listed ones, and the room left for others
        if most is None:
            ranges = [(fewest - 1, count, None)]
        else:
            ranges = [(taken, taken, most - taken) for taken in range(max(fewest - 1, 0), min(count + 1, most))]
        for least, greatest, room in ranges:
            tail = self._rules.separated(self._unlisted, self._separator, 1, room)
            for head in self._alone(0, count, least, greatest):
                options.append([*head, self._separator, tail] if head else [tail])
        return self._rules.choice(*options)

    def _alone(self, start: int, end: int, fewest: int, most: int) -> list[list[str]]:
        """The ways to write so many of these listed members. Writing none is one, if that is allowed."""
        required = self._required_before[end] - self._required_before[start]
        options: list[list[str]] = [[]] if fewest <= 0 <= most and not required else []
        fewest, most = max(fewest, required, 1), min(most, end - start)
        if fewest <= most:
            options.append([self._run(start, end, fewest, most)])
        return options

    def _run(self, start: int, end: int, fewest: int, most: int) -> str:
        """One member or more. Halving keeps the rules shallow, and few of them open at each step."""
        if end - start == 1:
            return self._listed[start].rule
        key = (start, end, fewest, most)
        if key not in self._runs:
            middle = (start + end) // 2
            # Up to `fewest`, and from there on only if `most` binds, the first half's count matters to the second.
            exact = middle - start if most < end - start else min(fewest - 1, middle - start)
            if fewest == self._required_before[end] - self._required_before[start] and most == end - start:
                exact = 0
            counts = [(taken, taken, fewest - taken, most - taken) for taken in range(exact + 1)]
            counts.append((exact + 1, middle - start, 0, most))
            options = []
            for least, greatest, still_needed, room in counts:
                for first in self._alone(start, middle, least, greatest):
                    for second in self._alone(middle, end, still_needed, room):
                        options.append([*first, self._separator, *second] if first and second else first + second)
            self._runs[key] = self._rules.choice(*options)
        return self._runs[key]
