"""Asks llguidance about a lexeme. Its matching takes linear time, which Python's `re` does not promise.

It is imported on first use: the chat template needs the tool formats, and the engine runs where llguidance is missing.
"""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

from quantserve.text.lark import NO_FORCING, GrammarError, failure
from quantserve.text.schema.patterns import Pattern

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_REGEXES = 4096

_FUEL = 5_000_000  # a tenth of what a step of an answer gets, so that what passes here has room there
_HEADER = f"{NO_FORCING}\nstart: TEXT\nTEXT: "


class Regexes:
    """One for each request: a cache that requests shared would tell one of them, by its speed, what another sent."""

    def __init__(self) -> None:
        self._matchers: dict[str, LLMatcher | None] = {}
        self.pattern = cache(Pattern)
        self.compiles = cache(_compiles)

    def is_empty(self, lexeme: str) -> bool:
        return self._matcher(lexeme) is None

    def matches(self, lexeme: str, text: str) -> bool:
        start = self._matcher(lexeme)
        if start is None:
            return False
        matcher = start.deep_copy()
        raw = list(b"=" + text.encode(errors="surrogatepass"))
        return matcher.try_consume_tokens(raw) == len(raw) and matcher.is_accepting()

    def _matcher(self, lexeme: str) -> LLMatcher | None:
        if lexeme not in self._matchers:
            if len(self._matchers) == MAX_REGEXES:
                raise GrammarError(f"it has over {MAX_REGEXES:,} different patterns, formats and lengths. Use fewer.")
            self._matchers[lexeme] = _compile(lexeme)
        return self._matchers[lexeme]


def _compiles(rule: str) -> bool:
    return not _start(f"start: {rule}").is_error()


def _compile(lexeme: str) -> LLMatcher | None:
    """None if nothing matches."""
    matcher = _start(f'{_HEADER}"=" ({lexeme})')  # a lexeme may not match the empty text, hence the sign before it
    matcher.compute_bitmask()
    if not matcher.is_error():
        return matcher
    if matcher.get_error().startswith("NoExtension"):
        return None
    cause = failure(matcher.get_error())
    raise GrammarError(f"a string's pattern, format or length is beyond llguidance ({cause}). Simplify it.")


def _start(grammar: str) -> LLMatcher:
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(
        initial_lexer_fuel=_FUEL, step_lexer_fuel=_FUEL, max_lexer_states=2**22, verbose_errors=False
    )
    return LLMatcher(_bytes(), grammar, log_level=0, limits=limits)


@cache
def _bytes() -> LLTokenizer:
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
