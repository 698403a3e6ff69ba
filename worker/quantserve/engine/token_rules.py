"""Rules on single tokens: allowed_token_ids, bad_words, min_tokens and thinking_token_budget.

A set of tokens is an integer here, with bit t for token t, so that its bytes are a constraint's mask.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from quantserve.engine.constraints import Constraint
from quantserve.errors import InvalidRequest

_OPENING_TOKENS = 3  # a thought opens an answer, perhaps after white space


def token_set(tokens: Collection[int]) -> int:
    flags = np.zeros(max(tokens, default=0) + 1, np.bool_)
    flags[list(tokens)] = True
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


@dataclass(frozen=True, kw_only=True)
class ThinkingBudget:
    tokens: int
    opener: tuple[int, ...]  # empty if the prompt has opened the thought
    closer: int


@dataclass(frozen=True, kw_only=True)
class TokenRules:
    allowed: int
    banned_after: Mapping[tuple[int, ...], Collection[int]] = field(default_factory=dict)  # by the tokens just before
    min_tokens: int = 0
    ends: int = 0
    budget: ThinkingBudget | None = None


class RuledAnswer:
    """A Constraint that narrows what a grammar, if there is one, allows."""

    def __init__(self, rules: TokenRules, vocab_size: int, grammar: Constraint | None) -> None:
        self._rules = rules
        self._grammar = grammar
        self._mask_bytes = (vocab_size + 7) // 8
        self._lengths = {len(before) for before in rules.banned_after}
        self._tokens: list[int] = []
        self._closed_at: int | None = None  # the place of the token that closed the thought

    @property
    def is_slow(self) -> bool:
        return self._grammar is not None and self._grammar.is_slow

    def allowed(self) -> bytes:
        rules = self._rules
        tokens = rules.allowed
        if self._grammar is not None:
            tokens &= int.from_bytes(self._grammar.allowed(), "little")
        for length in self._lengths:
            if banned := rules.banned_after.get(tuple(self._tokens[-length:])):
                tokens &= ~token_set(banned)
        if not tokens:
            message = "No token can come next: bad_words, allowed_token_ids and the answer's format leave none."
            raise InvalidRequest(f"{message} Loosen one of them.")
        # These two give way where they would leave no token, as at the end of a grammar.
        if len(self._tokens) < rules.min_tokens:
            tokens = tokens & ~rules.ends or tokens
        if rules.budget is not None and self._has_thought_enough(rules.budget):
            tokens = tokens & (1 << rules.budget.closer) or tokens
        return tokens.to_bytes(self._mask_bytes, "little")

    def advance(self, token: int) -> None:
        budget = self._rules.budget
        if budget is not None and token == budget.closer and self._closed_at is None:
            self._closed_at = len(self._tokens)
        self._tokens.append(token)
        if self._grammar is not None:
            self._grammar.advance(token)

    def rollback(self, tokens: int) -> None:
        del self._tokens[len(self._tokens) - tokens :]
        if self._closed_at is not None and self._closed_at >= len(self._tokens):
            self._closed_at = None
        if self._grammar is not None:
            self._grammar.rollback(tokens)

    def _has_thought_enough(self, budget: ThinkingBudget) -> bool:
        if self._closed_at is not None:
            return False
        for start in range(_OPENING_TOKENS):
            end = start + len(budget.opener)
            if tuple(self._tokens[start:end]) == budget.opener:
                return len(self._tokens) >= end + budget.tokens
        return False
