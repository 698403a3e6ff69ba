"""Passes on JSON as it arrives. Valid JSON stays as it is written, and the slips that have one meaning are mended.

Those are Python's quotes and words, bare keys, a comma before a bracket, raw line breaks and unknown escapes in a
string, and brackets that are still open at the end of a call. Anything else is passed on, and stays invalid.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from quantserve.text.reader import Reader, Sink, Step
from quantserve.text.tools.bare_values import PYTHON_WORDS

_CLOSERS = {"{": "}", "[": "]"}
_WORD = re.compile(r"[\w.+-]*")
_HEX = re.compile(r"[0-9a-fA-F]*")
_PLAIN = re.compile(r"""[^"'\\\x00-\x1f]*""")


class LooseJson:
    def __init__(self, reader: Reader, sink: Sink, boundaries: Sequence[str]) -> None:
        """`boundaries` are the marks that end a call."""
        self._reader = reader
        self._sink = sink
        self._boundaries = boundaries
        self._open: list[str] = []  # the brackets that would close it
        self._previous = ":"  # the latest token's first character
        self._is_sound = True

    def read(self) -> Step[bool]:
        """One value. False if it breaks off."""
        reader = self._reader
        yield from reader.skip()
        while True:
            start = reader.position
            space = yield from reader.skip()
            if (yield from reader.look_ahead(reader.accept(*self._boundaries))):
                reader.position = start
                return self._close_all()
            self._sink(space)
            if not (yield from self._read_token()):
                return False
            if not self._open:
                return True

    def read_scalar(self, *, is_key: bool, wants_value: bool) -> Step[bool | None]:
        """A key, a string or a word. False if it breaks off, and None if none comes next."""
        character = yield from self._reader.peek()
        if character == '"' or (character == "'" and wants_value):
            return (yield from self._read_string(is_key=is_key))
        if word := (yield from self._reader.take(_WORD)):
            self._sink(f'"{word}"' if is_key else PYTHON_WORDS.get(word, word))
            return True
        return None

    def pass_punctuation(self, character: str) -> Step[None]:
        yield from ()
        self._sink(character)

    def _close_all(self) -> bool:
        is_whole = self._is_sound and self._previous not in ",:"
        if is_whole:
            self._sink("".join(reversed(self._open)))
        return is_whole

    def _read_token(self) -> Step[bool]:
        reader = self._reader
        character = yield from reader.peek()
        if not character:
            return False
        wants_value = self._previous in "{[,:"
        is_key = self._previous in "{," and self._open[-1:] == ["}"]
        self._previous = character
        if wants_value == (character in ",:"):
            self._is_sound = self._is_sound and character in "}]"
        is_whole = yield from self.read_scalar(is_key=is_key, wants_value=wants_value)
        if is_whole is not None:
            return is_whole
        reader.position += 1
        if character == "," and (yield from reader.look_ahead(reader.accept_word("}", "]"))):
            return True
        yield from self.pass_punctuation(character)
        if character in _CLOSERS:
            self._open.append(_CLOSERS[character])
        elif character in "}]" and self._open:
            self._is_sound = self._open.pop() == character and self._is_sound
        return True

    def _read_string(self, *, is_key: bool) -> Step[bool]:
        reader = self._reader
        quote = yield from reader.accept('"', "'")
        self._sink('"')
        while True:
            yield from reader.hand_over_run(_PLAIN, self._sink)
            character = yield from reader.peek()
            if not character:
                return False
            reader.position += 1
            if character == quote:
                self._sink('"')
                return True
            if character == "\\":
                self._sink((yield from self._read_escape(is_key=is_key)))
            else:
                self._sink(json.dumps(character)[1:-1])

    def _read_escape(self, *, is_key: bool) -> Step[str]:
        """An unknown one keeps its backslash, as in a regular expression or a Windows path."""
        reader = self._reader
        if letter := (yield from reader.accept(*'"\\/bfnrt')):
            return "\\" + letter
        if (yield from reader.accept("'")):
            return "'"
        if is_key and (yield from reader.accept("_")):  # Mixtral escapes underscores as Markdown does
            return "_"
        if (yield from reader.accept("u")):
            digits = yield from reader.take(_HEX)
            return ("\\u" if len(digits) >= 4 else "\\\\u") + digits
        return "\\\\"


def read_json(reader: Reader, boundaries: Sequence[str]) -> Step[str | None]:
    """The mended text of the value that comes next, unless it breaks off."""
    pieces: list[str] = []
    is_whole = yield from LooseJson(reader, pieces.append, boundaries).read()
    return "".join(pieces) if is_whole else None
