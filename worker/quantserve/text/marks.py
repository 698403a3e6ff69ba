"""Keeps the marks that a chat template writes apart from the same text in a request.

Before rendering, each bracket that could begin or end a mark is swapped for a stand-in. So a mark in the rendered text
is the template's own, however the template joins, trims or cuts the request's strings. Encoding swaps them back.
"""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from quantserve.text.tokenizer import Token, Tokenizer

# A stand-in is two rare letters, which `repr`, `tojson`, `trim` and `lower` all leave alone.
_LEAD = "\u4db5"
_FIRST_CODE = 0x3400
# Templates look these keys up, so they must stay as they are.
_STRUCTURE = {"type", "text", "id", "function", "name", "description", "arguments", "parameters", "properties"}


class Marks:
    def __init__(self, tokenizer: Tokenizer, names: Collection[str], kept: Mapping[str, Collection[str]]) -> None:
        """A name is a token, or a text that takes several. `kept` has, by role, what its messages may write."""
        self._tokenizer = tokenizer
        self._ids = {name: tokenizer.added[name] for name in names if name in tokenizer.added}
        self._mark_ids = frozenset(self._ids.values())
        self._any_mark = any_of(names)
        self._any_tag = any_of(name for name in names if name not in self._ids)
        self._kept = {role: any_of(texts) for role, texts in kept.items()}

        brackets = sorted({edge for name in names for edge in (name[0], name[-1]) if _is_bracket(edge)})
        originals = [_LEAD, "", *brackets]
        self._stand_ins = {text: _LEAD + chr(_FIRST_CODE + code) for code, text in enumerate(originals)}
        # The lead comes back last, or it could join what follows it. A template may write either as ASCII JSON.
        plain = {stand_in: text for text, stand_in in reversed(self._stand_ins.items())}
        self._originals = {_as_ascii_json(key): _as_ascii_json(text) for key, text in plain.items()} | plain
        # These get an empty stand-in after their first character.
        self._unbracketed = any_of([_as_ascii_json(_LEAD), *(name for name in names if not _is_bracket(name[0]))])
        # A template that writes '<' + key + '>' would make a mark of these.
        self._middles = {name[start:-end] for name in names for start in (1, 2) for end in (1, 2)}

    def escape_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        kept = self._kept.get(message["role"])
        escaped = dict(message)
        for key, value in message.items():
            if kept and key in ("content", "reasoning_content") and isinstance(value, str):
                pieces = kept.split(value)
                pieces[::2] = map(self._escape_text, pieces[::2])
                escaped[key] = "".join(pieces)
            elif key != "role":
                escaped[key] = self._escape_entry(key, value)
        return escaped

    def escape(self, value: Any) -> Any:
        """Any JSON value, with no string left in it that is or could become a mark."""
        if isinstance(value, str):
            return self._escape_text(value)
        if isinstance(value, Mapping):
            return {self._escape_name(key): self._escape_entry(key, item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return value

    def unescape(self, text: str) -> str:
        for stand_in, original in self._originals.items():
            text = text.replace(stand_in, original)
        return text

    def encode(self, rendered: str) -> list[int]:
        """The tokenizer's own ids, except that no escaped text gives those of a mark."""
        pieces = self._any_mark.split(rendered)  # texts and marks, in turn
        pieces[::2] = map(self.unescape, pieces[::2])
        if not any(map(self._any_tag.search, pieces[::2])):
            ids, spans = self._tokenizer.encode_with_spans("".join(pieces))
            written = {position for start, end in _spans_of(pieces)[1::2] for position in range(start, end)}
            marks = (span for token, span in zip(ids, spans, strict=True) if token in self._mark_ids)
            if not any(written.isdisjoint(range(start, end)) for start, end in marks):
                return ids
        return self._encode_apart(pieces)

    def _encode_apart(self, pieces: list[str]) -> list[int]:
        """Somebody typed a mark. The template's own go by their aliases, so the encoder finds no other."""
        aliases, encode = self._aliased
        pieces[1::2] = (aliases.get(name, name) for name in pieces[1::2])
        text = "".join(pieces)
        in_typed_tag: set[int] = set()
        for start, end in _spans_of(pieces)[::2]:
            for tag in self._any_tag.finditer(text, start, end):
                in_typed_tag.update(range(*tag.span()))

        ids = []
        for token in encode(text):
            is_in_tag = token.start in in_typed_tag or token.end - 1 in in_typed_tag
            # Some vocabularies also hold their marks as ordinary pieces.
            if not token.is_added and (is_in_tag or token.id in self._mark_ids):
                ids += self._tokenizer.spell_out(token.id)
            else:
                ids.append(token.id)
        return ids

    @cached_property
    def _aliased(self) -> tuple[dict[str, str], Callable[[str], Iterator[Token]]]:
        """Names for the marks that nobody can guess, and an encoder that knows the marks by those alone."""
        secret = f"{secrets.randbelow(10**30):030}"
        aliases = {name: f"{secret}{token:08}" for name, token in self._ids.items()}
        return aliases, self._tokenizer.renaming_encoder(aliases)

    def _escape_entry(self, key: str, value: Any) -> Any:
        if key == "name" and isinstance(value, str):
            return self._escape_name(value)
        if key == "required" and isinstance(value, list):  # templates look for a schema's keys in it
            return [self._escape_entry("name", item) for item in value]
        return self.escape(value)

    def _escape_name(self, name: str) -> str:
        if name in self._middles and name not in _STRUCTURE:
            return self._escape_text(name) + self._stand_ins[""]  # last, since templates sort keys
        return self._escape_text(name)

    def _escape_text(self, text: str) -> str:
        for original, stand_in in self._stand_ins.items():
            if original:
                text = text.replace(original, stand_in)
        return self._unbracketed.sub(lambda found: found[0][0] + self._stand_ins[""] + found[0][1:], text)


def any_of(names: Iterable[str]) -> re.Pattern[str]:
    """Finds the longest name at a place. `split` keeps what it finds."""
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile("(" + ("|".join(map(re.escape, longest_first)) or r"\A(?!)") + ")")


def _spans_of(pieces: list[str]) -> list[tuple[int, int]]:
    return list(pairwise(accumulate(map(len, pieces), initial=0)))


def _is_bracket(character: str) -> bool:
    """Words and white space mean something to templates, and `tojson` must see quotes and backslashes."""
    return not (character.isalnum() or character.isspace() or character in '_"\\')


def _as_ascii_json(text: str) -> str:
    return json.dumps(text)[1:-1]
