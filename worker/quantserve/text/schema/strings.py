"""The strings that a schema admits."""

from __future__ import annotations

import json

from quantserve.text.lark import GrammarError, Rules, all_of, literal
from quantserve.text.schema import formats
from quantserve.text.schema.keywords import Parts, Schema, size_range, values
from quantserve.text.schema.regexes import Regexes

# Beside a pattern, llguidance may try every length to see whether a string can still be finished.
MAX_COUNTED_LENGTH = 2**17
# What stands for itself between JSON's quotes.
UNESCAPED = r'/[^"\\\x00-\x1f]*/'


class Strings:
    def __init__(self, parts: Parts, regexes: Regexes) -> None:
        self._regexes = regexes
        self._patterns = [regexes.pattern(source) for source in values(parts, "pattern", str)]
        lengths = list(parts)
        for part in parts:
            if name := _format_to_enforce(part, parts):
                self._patterns.append(regexes.pattern(f"^(?:{formats.FORMATS[name]})$"))
            if name in formats.LONGEST:
                lengths.append({"maxLength": formats.LONGEST[name]})
        self.shortest, self.longest = size_range(lengths, "Length")
        self._counted = self.longest  # the longest that the grammar writes
        if self._patterns and self.longest is not None:
            self._counted = min(self.longest, max(MAX_COUNTED_LENGTH, self.shortest))

    @property
    def is_free(self) -> bool:
        return not self._patterns and self.shortest == 0 and self.longest is None

    @property
    def lexeme(self) -> str:
        """The strings themselves, with no quotes and no escapes."""
        longest = "" if self._counted is None else self._counted
        return all_of([f"/(?s:.{{{self.shortest},{longest}}})/", *(pattern.lexeme for pattern in self._patterns)])

    @property
    def longest_run(self) -> int:
        """An upper bound on the characters that can be forced in a row."""
        return max((self.shortest + pattern.longest_run for pattern in self._patterns), default=0)

    def is_empty(self) -> bool:
        if self.longest is not None and self.longest < self.shortest:
            return True
        return bool(self._patterns) and self._regexes.is_empty(self.lexeme)

    def admits(self, text: str) -> bool:
        if len(text) < self.shortest or (self.longest is not None and len(text) > self.longest):
            return False
        return all(self._regexes.matches(pattern.lexeme, text) for pattern in self._patterns)

    def quoted(self, rules: Rules) -> str:
        """The strings as JSON."""
        if self.is_empty():
            return rules.choice()
        schema: dict[str, object] = {"type": "string", "minLength": self.shortest}
        if self._counted is not None:
            schema["maxLength"] = self._counted
        if self._patterns:
            schema["allOf"] = [{"type": "string", "pattern": pattern.regex} for pattern in self._patterns]
        rule = "%json " + json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}})
        if not self._patterns or self._regexes.compiles(rule):
            return rules.subgrammar(rule, self.longest_run)
        # Only %json can match a pattern through escapes. Where it gives up, strings that need none remain.
        unescaped = all_of([self.lexeme, UNESCAPED])
        if self._regexes.is_empty(unescaped):
            raise GrammarError("a pattern is too complex for text with quotes or line breaks in it. Simplify it.")
        quote = literal('"')
        return rules.lexeme(f"{quote} {unescaped} {quote}", self.longest_run)


def _format_to_enforce(part: Schema, parts: Parts) -> str | None:
    for name in values([part], "format", str):
        if name in formats.FORMATS:
            return name
        # zod names formats of its own, and says in a pattern, or an allOf of several, what they mean.
        is_spelled_out = any("pattern" in each for each in parts) and name not in formats.UNSUPPORTED
        if name not in formats.FREE_TEXT and not is_spelled_out:
            raise GrammarError(f"format {name[:80]} is not supported. Put a pattern in its place, or leave it out.")
    return None
