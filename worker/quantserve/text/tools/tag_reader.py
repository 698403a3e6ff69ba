"""Finds where each key and value of a tagged call ends.

Models leave tags out, and a bare string may quote one. So what follows a tag tells which it is.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from quantserve.text.reader import Reader, Sink, Step
from quantserve.text.tools.bare_values import BareValues
from quantserve.text.tools.tags import Tags, words_of

_STRAYS = (",", ";")  # between two arguments
_LOOSE_KEY = re.compile(r"[^<>\n]*")


class TagReader:
    def __init__(
        self,
        reader: Reader,
        tags: Tags,
        values: BareValues,
        *,
        closers: Sequence[str],
        openers: Sequence[str],
        is_exact: bool,
    ) -> None:
        """`closers` end a call, the innermost first, and `openers` begin the next."""
        self._reader = reader
        self._tags = tags
        self._values = values
        self._closers = closers
        self._openers = openers
        self._is_exact = is_exact
        self._key_openers = [words_of(each) for each in (tags.key_opener, *tags.other_key_openers)]
        self._value_closer = words_of(tags.value_closer)
        self._keys: set[str] = set()

    def read_key(self) -> Step[str | None]:
        """Up to where its value begins. None, with no key passed, if none comes next."""
        reader = self._reader
        while (yield from reader.accept_words(*self._value_closer)) or (yield from reader.accept_word(*_STRAYS)):
            pass
        start = reader.position
        key = yield from (self._read_exact_key() if self._is_exact else self._read_loose_key())
        if key is None:
            reader.position = start
            return None
        yield from reader.accept_word(self._tags.value_opener)
        yield from reader.accept(self._tags.padding)
        self._keys.add(key)
        return key

    def read_value(self, sink: Sink, *, may_nest: bool) -> Step[bool]:
        """False if the text ends first."""
        reader = self._reader
        value = _Value(sink, is_json=may_nest and (yield from reader.peek()) in ("[", "{"))
        while (yield from reader.find(["<"], value.add)):
            start = reader.position
            if (yield from self._accept_closer(value)):
                if not self._tags.padding:
                    value.keep_line_break()
                return True
            reader.position = start
            if not self._is_exact and (yield from reader.look_ahead(self._was_left_open(value))):
                return True
            reader.hand_over(start + 1, value.add)
        return False

    def is_at_end_of_call(self) -> Step[bool]:
        reader = self._reader
        if (yield from reader.look_ahead(reader.accept_word(*self._closers, *self._openers))):
            return True
        return (yield from reader.is_over()) and not reader.is_cut

    def _read_exact_key(self) -> Step[str | None]:
        if not (yield from self._reader.accept_words(self._tags.key_opener)):
            return None
        return (yield from self._reader.read_until(self._tags.key_closer))

    def _read_loose_key(self) -> Step[str | None]:
        reader = self._reader
        if not (yield from self._accept_key_opener()):
            return None
        yield from reader.skip()
        key = yield from reader.take(_LOOSE_KEY)
        if not (yield from reader.peek()):
            return None
        yield from reader.accept_words(*words_of(self._tags.key_closer))
        return key if self._values.is_listed(key) else key.strip().strip("\"'")

    def _accept_key_opener(self) -> Step[bool]:
        for words in self._key_openers:
            if (yield from self._reader.accept_words(*words)):
                return True
        return False

    def _accept_closer(self, value: _Value) -> Step[bool]:
        reader = self._reader
        if not (yield from reader.accept_words(*([self._tags.value_closer] if self._is_exact else self._value_closer))):
            return False
        if value.is_in_json_string:  # which holds no raw line break
            return value.ends_line or (yield from reader.peek()) == "\n"
        if self._is_exact or (value.ends_line and self._tags.padding):
            return True
        return (yield from reader.look_ahead(self._more_of_the_call_follows()))

    def _more_of_the_call_follows(self) -> Step[bool]:
        reader = self._reader
        yield from reader.accept_word(*_STRAYS)
        if (yield from self._accept_key_opener()) or (yield from reader.accept_words(*self._value_closer)):
            return True
        return bool((yield from reader.accept_word(*self._closers, *self._openers))) or (yield from reader.is_over())

    def _was_left_open(self, value: _Value) -> Step[bool]:
        reader = self._reader
        if value.is_in_json_string and not value.ends_line:
            return False
        start = reader.position
        if (key := (yield from self._read_loose_key())) is not None:
            return key not in self._keys and (value.ends_line or self._values.is_listed(key))
        reader.position = start
        closer = yield from reader.accept(*self._closers)
        if not closer:
            return False
        outer = self._closers[self._closers.index(closer) + 1 :]
        if (yield from reader.accept_word(*outer, *self._openers)):
            return True
        return (yield from reader.is_over()) and not reader.is_cut


class _Value:
    """Passes a value's text on. Its last line break may belong to the next tag, so each waits until more follows."""

    def __init__(self, sink: Sink, *, is_json: bool) -> None:
        self._sink = sink
        self._is_json = is_json
        self._is_escaped = False
        self.is_in_json_string = False
        self.ends_line = False

    def add(self, text: str) -> None:
        self.keep_line_break()
        self.ends_line = text.endswith("\n")
        self._sink(text.removesuffix("\n"))
        if self._is_json:
            for character in text:
                if character == '"' and not self._is_escaped:
                    self.is_in_json_string = not self.is_in_json_string
                self._is_escaped = character == "\\" and not self._is_escaped

    def keep_line_break(self) -> None:
        if self.ends_line:
            self._sink("\n")
