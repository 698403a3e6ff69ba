"""Parsing text that is still arriving.

A parser is a generator that reads as if all the text were there. A step that needs more of it yields, and goes on when
more has come. So a parser's result cannot depend on how the text was cut.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import TypeVar

from quantserve.text.stream import undecided_from

T = TypeVar("T")
Step = Generator[None, None, T]
Sink = Callable[[str], object]


class Reader:
    def __init__(self) -> None:
        self.text = ""
        self.position = 0  # a parser may move it back
        self.ended = False

    def peek(self) -> Step[str]:
        """The next character, or "" at the end."""
        while self.position == len(self.text) and not self.ended:
            yield
        return self.text[self.position : self.position + 1]

    def skip(self, characters: str = " \t\r\n") -> Step[None]:
        while (character := (yield from self.peek())) and character in characters:
            self.position += 1

    def accept(self, literal: str) -> Step[bool]:
        """Pass `literal`, if it comes next."""
        while not self.text.startswith(literal, self.position):
            if self.ended or not literal.startswith(self.text[self.position :]):
                return False
            yield
        self.position += len(literal)
        return True

    def accept_words(self, *words: str) -> Step[bool]:
        """Pass all these, each after any white space, or else nothing."""
        start = self.position
        for word in words:
            yield from self.skip()
            if not (yield from self.accept(word)):
                self.position = start
                return False
        return True

    def until(self, marker: str, sink: Sink) -> Step[bool]:
        """Hand over the text before `marker`, and pass it. False if the text ended first."""
        while (found := self.text.find(marker, self.position)) < 0:
            if self.ended:
                self._hand_over(len(self.text), sink)
                return False
            self._hand_over(undecided_from(self.text, marker), sink)
            yield
        self._hand_over(found, sink)
        self.position += len(marker)
        return True

    def read_until(self, marker: str) -> Step[str | None]:
        pieces: list[str] = []
        return "".join(pieces) if (yield from self.until(marker, pieces.append)) else None

    def rest(self, sink: Sink) -> Step[None]:
        while (yield from self.peek()):
            self._hand_over(len(self.text), sink)

    def json_object(self, sink: Sink) -> Step[None]:
        """Hand over the object that comes next, up to the brace that closes it."""
        depth, in_string, escaped = 0, False, False
        while character := (yield from self.peek()):
            self._hand_over(self.position + 1, sink)
            if in_string:
                in_string, escaped = escaped or character != '"', not escaped and character == "\\"
                continue
            in_string = character == '"'
            depth += (character == "{") - (character == "}")
            if depth == 0:
                return

    def _hand_over(self, end: int, sink: Sink) -> None:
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
