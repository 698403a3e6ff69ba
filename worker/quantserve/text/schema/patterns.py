"""A schema's `pattern`, which is JavaScript's and may match anywhere, in the dialect of llguidance, which is Rust's."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property

from quantserve.text.lark import ANY_BYTES, ANY_TEXT, GrammarError, either

MAX_OPERATORS = 2000  # the time for a mask can grow with their square

_ESCAPE = r"\\[pPxu]\{[^}/\n]*\}|\\."
_POSIX_CLASS = r"\[:\^?[a-z]+:\]"
_ANY_CHARACTER = r"\[\^\](?![^\[]*\])"  # JavaScript's [^], unlike Python's [^]]
_CLASS = rf"\[\^?+\]?+(?:{_POSIX_CLASS}|\\.|[^\]\\])*+(?:\]|\\?$)"
_TOKEN = re.compile(rf"{_ESCAPE}|{_ANY_CHARACTER}|{_CLASS}|\(\?[=!]|\(\?[a-z]*:|\(\?P?<\w+>|\{{[0-9,]+\}}|.", re.DOTALL)
_CLASS_TOKEN = re.compile(rf"{_ESCAPE}|{_POSIX_CLASS}|.", re.DOTALL)
_COUNT = re.compile(r"\{([0-9]{1,10})")
_FLAGS = re.compile(r"\(\?[a-zA-Z]+\)")

# Validators disagree on these classes, and an answer should pass them all.
# So what a class admits is what all of them put in it, and what it forbids is what any of them does.
_IN_ALL = {"d": "0-9", "w": "0-9A-Za-z_", "s": r"\t-\r\p{Z}"}
_IN_ANY = {"d": r"\p{Nd}", "w": r"\p{L}\p{M}\p{N}\p{Pc}", "s": r"\t-\r\p{Z}\x1c-\x1f\x85\uFEFF"}
_ANYWHERE = {"/": r"\x2F", r"\/": r"\x2F", "\n": r"\n", "\\\n": r"\n", "\r": r"\r", r"\<": "<", r"\>": ">"}
_OUTSIDE_CLASS = {r"\A": "^", r"\z": "$", r"\Z": "$", "[^]": "(?s:.)", r"\0": r"\x00"}
_OUTSIDE_CLASS |= dict.fromkeys([r"[\s\S]", r"[\S\s]"], "(?s:.)")
_INSIDE_CLASS = {"[": r"\[", "]": r"\]", "&": r"\&", "~": r"\~", r"\b": r"\x08", r"\0": r"\x00"}
_LOOKAHEADS = ("(?=", "(?!")


class Pattern:
    def __init__(self, source: str) -> None:
        self._source = source
        flags = _FLAGS.match(source)
        self._flags = flags[0] if flags else ""
        self._tokens = [self._translate(token) for token in _TOKEN.findall(source.removeprefix(self._flags))]
        if sum(token[0] in "?*+{(" for token in self._tokens) > MAX_OPERATORS:
            raise GrammarError(f"a pattern has over {MAX_OPERATORS:,} groups and repetitions. Shorten it.")

    @cached_property
    def regex(self) -> str:
        return self._flags + "".join(self._tokens)

    @cached_property
    def lexeme(self) -> str:
        """All the texts in which it finds a match."""
        return self._search(self._tokens)

    @cached_property
    def longest_run(self) -> int:
        """An upper bound on the characters that it can force in a row."""
        return self._run(self._tokens)

    def _run(self, tokens: list[str]) -> int:
        runs = [0]
        for item in self._items(tokens):
            if count := _COUNT.match(item[0]):
                runs[-1] *= max(int(count[1]), 1)
            else:
                runs.append(self._run(item[1:-1]) if len(item) > 1 else 1)
        return sum(runs)

    def _search(self, tokens: list[str]) -> str:
        options = []
        for option in self._alternatives(tokens):
            first = next(self._items(option), [])
            if first == option and len(option) > 1 and option[0] in ("(", "(?:"):
                options.append(self._search(option[1:-1]))
            elif option[:1] == ["^"]:
                options.append(self._from_start(option[1:]))
            else:
                before = "" if "^" in option else ANY_TEXT
                options.append(f"{before} {self._up_to_end(option)}")
        return either(options)

    def _from_start(self, tokens: list[str]) -> str:
        """llguidance has no look-ahead, but one at the start is the same as a second pattern."""
        conditions = []
        position = 0
        for item in self._items(tokens):
            if item[0] not in _LOOKAHEADS:
                break
            ahead = either([self._up_to_end(option) for option in self._alternatives(item[1:-1])])
            conditions.append(ahead if item[0] == "(?=" else f"~{ahead}")
            position += len(item)
        return " & ".join([f"({self._up_to_end(tokens[position:])})", *conditions])

    def _up_to_end(self, tokens: list[str]) -> str:
        items = list(self._items(tokens))
        if "$" not in tokens:
            return f"/{self._flags}(?:{''.join(tokens)})/ {ANY_BYTES}"
        if items[-1][0] in ("(", "(?:"):  # as in a(/|$), where only some of the options end the text
            head = "".join(tokens[: -len(items[-1])])
            tails = [self._up_to_end(option) for option in self._alternatives(items[-1][1:-1])]
            if "$" not in tokens[: -len(items[-1])] and "^" not in items[-1]:
                return f"/{self._flags}(?:{head})/ {either(tails)}"
        return f"/{self._flags}(?:{''.join(tokens)})/"

    def _alternatives(self, tokens: list[str]) -> list[list[str]]:
        options: list[list[str]] = [[]]
        for item in self._items(tokens):
            if item == ["|"]:
                options.append([])
            else:
                options[-1] += item
        return options

    def _items(self, tokens: list[str]) -> Iterator[list[str]]:
        """Single tokens, and whole groups."""
        depth = start = 0
        for end, token in enumerate(tokens, 1):
            if token.startswith("(") and not token.endswith(")"):
                depth += 1
            elif token == ")":
                depth -= 1
            if depth < 0:
                break
            if depth == 0:
                yield tokens[start:end]
                start = end
        if depth:
            raise GrammarError(f"the pattern {self._source[:80]} has a parenthesis without its partner.")

    def _translate(self, token: str) -> str:
        if token in _OUTSIDE_CLASS:
            return _OUTSIDE_CLASS[token]
        if token == "." and "s" not in self._flags and "(?s" not in self._source:
            return r"[^\n\r\u2028\u2029]"
        if token == "\\" or (token.startswith("[") and not token.endswith("]")):
            raise GrammarError(f"the pattern {self._source[:80]} ends in the middle of an escape or a class.")
        if token.startswith("["):
            return self._translate_class(token)
        return self._translate_escape(token, is_negated=False)

    def _translate_class(self, token: str) -> str:
        opening = "[^" if token.startswith("[^") else "["
        members: list[str] = []
        for member in _CLASS_TOKEN.findall(token[len(opening) : -1]):
            if member == "-" and members[-1:] == ["-"]:
                members.append(r"\-")  # in Rust, two of them subtract
            else:
                members.append(_INSIDE_CLASS.get(member) or self._translate_escape(member, is_negated=opening == "[^"))
        return f"{opening}{''.join(members)}]"

    def _translate_escape(self, token: str, *, is_negated: bool) -> str:
        letter = token[1:].lower()
        if not token.startswith("\\") or letter not in _IN_ALL:
            return _ANYWHERE.get(token, token)
        is_complement = token[1].isupper()
        is_forbidden = is_complement != is_negated
        is_paired = rf"\{letter}" in self._source and rf"\{letter.upper()}" in self._source
        # A pair such as [\w\W] means any character, so no letter or digit may fall between the two.
        table = _IN_ANY if is_forbidden and (letter == "s" or not is_paired) else _IN_ALL
        return f"[^{table[letter]}]" if is_complement else f"[{table[letter]}]"
