"""The numbers that a schema admits.

Clients read a number with a point as a float. So it must keep its bounds after rounding too: 0.99999999999999999 is
less than 1, but reads as 1.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from quantserve.text.lark import GrammarError, Rules, all_of, either, literal
from quantserve.text.schema import digits
from quantserve.text.schema.keywords import Parts, invalid, is_number

MAX_DIGITS = 1000  # of an integer
MAX_DIVISOR = 100_000  # llguidance keeps a state for each remainder

_LARGEST_INTEGER = 10**MAX_DIGITS - 1
_LARGEST_EXPONENT = 308
_LARGEST_FLOAT = Fraction(10**_LARGEST_EXPONENT)
_PLACES = 30  # after the point, beyond those that the bounds have
_ANY_FINITE = r"/-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?/"
_MAX_LISTED = 1000
_EXACT_IN_A_FLOAT = 10**15
_LARGEST_IN_LLGUIDANCE = 2**63 - 1024  # the last float that an int64 holds


@dataclass(frozen=True)
class _Floor:
    """A lower bound. An upper bound is a lower bound of the negated number."""

    value: int | float
    is_exclusive: bool

    def admits(self, number: int | float) -> bool:
        return number > self.value if self.is_exclusive else number >= self.value

    def first_integer(self) -> int:
        # 1e23 is one number as written and another as a float.
        value = max(_as_written(self.value), Fraction(self.value))
        return math.floor(value) + 1 if self.is_exclusive else math.ceil(value)

    def first_float(self) -> Fraction:
        if abs(self.value) > _LARGEST_FLOAT:
            return Fraction(self.value)
        first = float(self.value)
        if not self.admits(first):
            first = math.nextafter(first, math.inf)
        if abs(self.value) >= 2**53:  # written without a point, it is read as an integer and not rounded
            return max(_as_written(first), Fraction(self.first_integer()))
        return _as_written(first)


class Numbers:
    def __init__(self, parts: Parts) -> None:
        self._floors = list(_floors(parts, "minimum", "exclusiveMinimum", 1))
        self._ceilings = list(_floors(parts, "maximum", "exclusiveMaximum", -1))
        self._step = _step(parts)

    def admits(self, number: int | float) -> bool:
        if isinstance(number, float) and not math.isfinite(number):
            return False
        return (
            all(floor.admits(number) for floor in self._floors)
            and all(ceiling.admits(-number) for ceiling in self._ceilings)
            and (self._step is None or _as_written(number) % self._step == 0)
        )

    def is_empty(self) -> bool:
        ranges = [self._integer_range(), self._float_range()] if self._step is None else [self._multiples_range()]
        return all(low > high for low, high in ranges)

    def rule(self, rules: Rules, closer: str = "") -> str:
        """The numbers, each followed by `closer`."""
        if self.is_empty():
            return rules.choice()
        after = literal(closer) if closer else ""
        if lexeme := self._lexeme():
            return rules.lexeme(f"{lexeme} {after}")
        return rules.choice([rules.subgrammar(self._by_remainders()), after])

    def _integer_range(self) -> tuple[Fraction, Fraction]:
        low = max([-_LARGEST_INTEGER, *(floor.first_integer() for floor in self._floors)])
        high = -max([-_LARGEST_INTEGER, *(ceiling.first_integer() for ceiling in self._ceilings)])
        return Fraction(low), Fraction(high)

    def _float_range(self) -> tuple[Fraction, Fraction]:
        low = max([-_LARGEST_FLOAT, *(floor.first_float() for floor in self._floors)])
        high = -max([-_LARGEST_FLOAT, *(ceiling.first_float() for ceiling in self._ceilings)])
        return low, high

    def _multiples_range(self) -> tuple[Fraction, Fraction]:
        assert self._step is not None
        low, high = self._integer_range() if self._step.denominator == 1 else self._float_range()
        return _inward(low, high, self._step)

    def _lexeme(self) -> str | None:
        """None for multiples that only their remainder tells."""
        if self._step is None:
            options = [*_signed(*self._integer_range(), 0), *self._decimals(), *self._scientific()]
            if not self._floors and not self._ceilings:
                options.append(_ANY_FINITE)
            return either(options)
        low, high = self._multiples_range()
        places = digits.decimal_places(self._step)
        if endings := digits.multiples(self._step):
            # With no bound, the last multiple is 99...95, which takes a megabyte to tell from 99...99.
            low, high = (low, high) if places else self._integer_range()
            return either(_signed(low, high, places, endings))
        count = (high - low) // self._step + 1
        if count > _MAX_LISTED:
            return None
        texts = [_spell(low + index * self._step) for index in range(count)]
        if places:  # or a model that means 3.0 is led on to 3.3
            texts += [f"{text}.0" for text in texts if "." not in text and abs(int(text)) < _EXACT_IN_A_FLOAT]
        return either([literal(text) for text in texts])

    def _decimals(self) -> list[str]:
        stated = [_as_written(bound.value) for bound in self._floors + self._ceilings]
        places = _PLACES + max(map(digits.decimal_places, stated), default=0)
        return _signed(*_inward(*self._float_range(), Fraction(1, 10**places)), places)

    def _scientific(self) -> Iterator[str]:
        """As in 1.5e-7, for each power of ten whose whole decade is in range."""
        for sign, low, high in _sides(*self._float_range()):
            if high == 0:
                continue
            first = -_decade(1 / low) if low else -_LARGEST_EXPONENT
            last = _decade(high) - 1
            for exponent_sign, least, most in _sides(Fraction(max(first, -_LARGEST_EXPONENT)), Fraction(last)):
                mantissa = rf"/{sign}[1-9](\.[0-9]{{1,{_PLACES}}})?[eE]{exponent_sign or '[+]?'}0?/"
                yield f"{mantissa} {digits.between(least, most, 0)}"

    def _by_remainders(self) -> str:
        """llguidance's own rule for multiples, with bounds that it holds exactly."""
        assert self._step is not None
        step = self._step
        scale = 10 ** digits.decimal_places(step)
        largest = Fraction(_LARGEST_IN_LLGUIDANCE) if scale == 1 else Fraction(_EXACT_IN_A_FLOAT, scale)
        low, high = self._multiples_range()
        is_unbounded = not self._floors and not self._ceilings
        low, high = _inward(max(low, -largest), min(high, largest), step)
        if step * scale > MAX_DIVISOR or high - low < _MAX_LISTED * step:
            raise GrammarError(
                f"multipleOf {_spell(step)[:80]} has too many digits for its range. "
                f"Set a minimum and a maximum with at most {_MAX_LISTED:,} multiples between them."
            )
        schema: dict[str, Any] = {"type": "integer" if scale == 1 else "number", "multipleOf": float(step)}
        if not is_unbounded or scale > 1:
            schema["minimum"] = _float_from(low)
            schema["maximum"] = -_float_from(-high)
        return "%json " + json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}})


def wants_integer(parts: Parts) -> bool:
    """Of a shape that is a number."""
    types = [part["type"] for part in parts if "type" in part]
    return any("number" not in (stated if isinstance(stated, list) else [stated]) for stated in types)


def _floors(parts: Parts, inclusive: str, exclusive: str, sign: int) -> Iterator[_Floor]:
    for part in parts:
        flag = part.get(exclusive)  # in draft 4 it is a boolean that qualifies the other
        if inclusive in part:
            yield _Floor(sign * _number(inclusive, part[inclusive]), is_exclusive=flag is True)
        if exclusive in part and not isinstance(flag, bool):
            yield _Floor(sign * _number(exclusive, flag), is_exclusive=True)


def _step(parts: Parts) -> Fraction | None:
    """The least common multiple of all that the number must be a multiple of."""
    steps = [Fraction(1)] if wants_integer(parts) else []
    for part in parts:
        if "multipleOf" in part:
            if _number("multipleOf", part["multipleOf"]) <= 0:
                raise invalid("multipleOf", part["multipleOf"], "more than 0")
            steps.append(_as_written(part["multipleOf"]))
    if not steps:
        return None
    step = Fraction(math.lcm(*(each.numerator for each in steps)), math.gcd(*(each.denominator for each in steps)))
    if step > _LARGEST_INTEGER:
        raise GrammarError(f"multipleOf asks for numbers of over {MAX_DIGITS:,} digits. Lower it.")
    return step


def _number(keyword: str, value: Any) -> int | float:
    if not is_number(value) or not abs(value) <= _LARGEST_INTEGER:
        raise invalid(keyword, value, f"a finite number of up to {MAX_DIGITS:,} digits")
    return value


def _as_written(number: int | float) -> Fraction:
    return Fraction(repr(number)) if isinstance(number, float) else Fraction(number)


def _float_from(low: Fraction) -> float:
    """The first float that is not written as less than `low`."""
    nearest = float(low)
    is_less = _as_written(nearest) < low or (low.denominator == 1 and nearest < low)
    return math.nextafter(nearest, math.inf) if is_less else nearest


def _inward(low: Fraction, high: Fraction, step: Fraction) -> tuple[Fraction, Fraction]:
    return math.ceil(low / step) * step, math.floor(high / step) * step


def _decade(number: Fraction) -> int:
    """The greatest n for which 10^n is at most `number`."""
    power = len(str(number.numerator)) - len(str(number.denominator))
    return power if Fraction(10) ** power <= number else power - 1


def _sides(low: Fraction, high: Fraction) -> Iterator[tuple[str, Fraction, Fraction]]:
    """A range as a sign and a range without one, on each side of zero that it reaches."""
    if low <= high and high >= 0:
        yield "", max(low, Fraction(0)), high
    if low <= high and low < 0:
        yield "-", max(-high, Fraction(0)), -low


def _signed(low: Fraction, high: Fraction, places: int, *conditions: str) -> list[str]:
    options = []
    for sign, least, most in _sides(low, high):
        unsigned = all_of([digits.between(least, most, places), *conditions])
        options.append(f"{literal(sign)} {unsigned}" if sign else unsigned)
    return options


def _spell(number: Fraction) -> str:
    whole, fraction = digits.decimal(abs(number))
    sign = "-" if number < 0 else ""
    return f"{sign}{whole}.{fraction}" if fraction else sign + whole
