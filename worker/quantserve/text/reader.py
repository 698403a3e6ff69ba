"""Parsing text that is still arriving.

A parser is a generator that reads as if all the text were there. A step that needs more of it yields, and goes on when
more has come. So a parser's result cannot depend on how the text was cut.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from quantserve.text.stream import undecided_from

T = TypeVar("T")
Step = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"[ \t\r\n]*")


class Reader:
    def __init__(self) -> None:
        self.text = ""
        self.position = 0  # a parser may move it back
        self.ended = False
        self.is_cut = False  # a limit or a stop string ended it, and not the model
        self.has_run_out = False  # a step wanted more text than there was; a parser may reset it

    def peek(self) -> Step[str]:
        """The next character, or "" at the end."""
        while self.position == len(self.text) and not self.ended:
            yield
        if self.position == len(self.text):
            self.has_run_out = True
        return self.text[self.position : self.position + 1]

    def take(self, run: re.Pattern[str]) -> Step[str]:
        """All that comes next of one class of characters. `run` is that class with a star."""
        pieces: list[str] = []
        yield from self.hand_over_run(run, pieces.append)
        return "".join(pieces)

    def skip(self) -> Step[str]:
        return (yield from self.take(_SPACE))

    def accept(self, *literals: str) -> Step[str]:
        """Pass the first of these that comes next, and return it."""
        for literal in filter(None, literals):
            while not self.text.startswith(literal, self.position):
                if not literal.startswith(self.text[self.position : self.position + len(literal)]):
                    break
                if self.ended:
                    self.has_run_out = True
                    break
                yield
            else:
                self.position += len(literal)
                return literal
        return ""

    def accept_words(self, *words: str) -> Step[bool]:
        """Pass all these, each after any white space, or else nothing."""
        start = self.position
        for word in words:
            yield from self.skip()
            if not (yield from self.accept(word)):
                self.position = start
                return False
        return True

    def accept_word(self, *choices: str) -> Step[str]:
        """Pass white space and one of these, or else nothing."""
        start = self.position
        yield from self.skip()
        word = yield from self.accept(*choices)
        if not word:
            self.position = start
        return word

    def look_ahead(self, step: Step[T]) -> Step[T]:
        """The result of a step, with nothing passed."""
        start = self.position
        result = yield from step
        self.position = start
        return result

    def is_over(self) -> Step[bool]:
        """Whether only white space is left."""
        start = self.position
        yield from self.skip()
        is_over = self.position == len(self.text)
        self.position = start
        return is_over

    def find(self, markers: Sequence[str], sink: Sink) -> Step[str]:
        """Hand over the text before the first marker, and return that marker. "" if the text ended first."""
        pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        while True:
            decided = len(self.text)
            if not self.ended:
                decided = min((undecided_from(self.text, each, self.position) for each in markers), default=decided)
            found = pattern.search(self.text, self.position)
            if found and found.start() < decided:
                self.hand_over(found.start(), sink)
                return found[0]
            self.hand_over(decided, sink)
            if self.ended:
                self.has_run_out = True
                return ""
            yield

    def read_until(self, marker: str) -> Step[str | None]:
        """The text before `marker`, which is passed too. None if the text ended first."""
        pieces: list[str] = []
        if not (yield from self.find([marker], pieces.append)):
            return None
        self.position += len(marker)
        return "".join(pieces)

    def rest(self, sink: Sink) -> Step[None]:
        while (yield from self.peek()):
            self.hand_over(len(self.text), sink)

    def hand_over_run(self, run: re.Pattern[str], sink: Sink) -> Step[None]:
        while (yield from self.peek()):
            found = run.match(self.text, self.position)
            self.hand_over(found.end() if found else 0, sink)
            if self.position < len(self.text):
                return

    def hand_over(self, end: int, sink: Sink) -> None:
        if end > self.position:
            sink(self.text[self.position : end])
            self.position = end


class Trimmed:
    """A sink that holds back white space until more text follows it."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self.held = ""

    def __call__(self, text: str) -> None:
        if solid := text.rstrip():
            self._sink(self.held + solid)
            self.held = ""
        self.held += text[len(solid) :]
