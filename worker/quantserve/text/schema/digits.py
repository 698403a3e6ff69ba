"""Lexemes for ranges and multiples of numbers that have no sign, exact at any size."""

from __future__ import annotations

from fractions import Fraction

from quantserve.text.lark import all_of

MAX_ENDINGS = 2000

_FRACTION = r"(\.[0-9]+)?"


def decimal(number: Fraction) -> tuple[str, str]:
    """The digits before and after the point. The number is 0 or more, and has finitely many."""
    places = decimal_places(number)
    digits = str(int(number * 10**places)).zfill(places + 1)
    return digits[: len(digits) - places], digits[len(digits) - places :]


def decimal_places(number: Fraction) -> int:
    places = 0
    while 10**places % number.denominator:
        places += 1
    return places


def between(low: Fraction, high: Fraction, places: int) -> str:
    """The numbers from `low` to `high`, written with up to so many digits after the point."""
    fraction = rf"(\.[0-9]{{1,{places}}})?" if places else ""
    longest = len(decimal(high)[0])
    conditions = [f"/(0|[1-9][0-9]{{0,{longest - 1}}}){fraction}/"]
    if low > 0:
        conditions.append(_at_least(low))
    if high + Fraction(1, 10**places) < 10**longest:
        conditions.append(_at_most(high))
    return all_of(conditions)


def multiples(step: Fraction) -> str | None:
    """The multiples of `step`, if their last digits tell them: so for 5 and 0.01, but not for 3."""
    places = decimal_places(step)
    if step == Fraction(1, 10**places):
        return rf"/[0-9]+(\.[0-9]{{1,{places}}})?/" if places else "/[0-9]+/"
    width = 0
    while 10**width % step:
        width += 1
        if 10**width > MAX_ENDINGS * step:
            return None
    if 10**width > MAX_ENDINGS * step:
        return None
    endings = []
    for index in range(10**width // step):
        whole, fraction = decimal(index * step)
        before = f"([0-9]*{whole.zfill(width)}|{whole})" if width else "[0-9]+"
        endings.append(before + (rf"\.{fraction}0*" if fraction else r"(\.0+)?"))
    return f"/{'|'.join(endings)}/"


def _at_least(bound: Fraction) -> str:
    """Those with more digits, those whose first digit that differs is greater, and those where none differs."""
    whole, fraction = decimal(bound)
    options = [f"[0-9]{{{len(whole) + 1},}}{_FRACTION}"]
    for index, digit in enumerate(whole):
        if digit != "9":
            options.append(f"{whole[:index]}[{int(digit) + 1}-9][0-9]{{{len(whole) - index - 1}}}{_FRACTION}")
    for index, digit in enumerate(fraction):
        if digit != "9":
            options.append(rf"{whole}\.{fraction[:index]}[{int(digit) + 1}-9][0-9]*")
    options.append(rf"{whole}\.{fraction}[0-9]*" if fraction else whole + _FRACTION)
    return f"/{'|'.join(options)}/"


def _at_most(bound: Fraction) -> str:
    """Those with fewer digits, those whose first digit that differs is smaller, and those where none differs."""
    whole, fraction = decimal(bound)
    options = [rf"{whole}(\.0+)?"]
    if len(whole) > 1:
        options.append(f"[0-9]{{1,{len(whole) - 1}}}{_FRACTION}")
    for index, digit in enumerate(whole):
        if digit != "0":
            options.append(f"{whole[:index]}[0-{int(digit) - 1}][0-9]{{{len(whole) - index - 1}}}{_FRACTION}")
    for index, digit in enumerate(fraction):
        if digit != "0":
            options.append(rf"{whole}\.{fraction[:index]}([0-{int(digit) - 1}][0-9]*|{digit}0*)")
    return f"/{'|'.join(options)}/"
