"""Compiled grammars, for the server, which checks a request's grammar, and the engine, which follows it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING

from quantserve.errors import InvalidRequest
from quantserve.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from quantserve.text.grammar import GrammarCompiler, GrammarConstraint

_GRAMMARS_KEPT = 16


@dataclass(frozen=True, kw_only=True)
class Grammar:
    lark: str = field(repr=False)
    end_ids: frozenset[int]  # the tokens that may end a whole answer
    param: str  # the request's field that an error names
    cache_salt: bytes = b""  # or the time saved by a hit would tell one key what another sent


class GrammarCache:
    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int) -> None:
        self.on_indexing: Callable[[frozenset[int]], None] = lambda end_ids: None
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._compilers: dict[frozenset[int], GrammarCompiler] = {}  # a replica has one set of end ids
        self._lock = threading.Lock()
        self._compiled = lru_cache(_GRAMMARS_KEPT)(self._compile)

    def start(self, grammar: Grammar) -> GrammarConstraint:
        """A new constraint at the grammar's start. It may take seconds, and raises InvalidRequest for a bad one."""
        compiled = self._compiled(grammar)
        with self._lock:
            return compiled.copy()

    def index_vocabulary(self, end_ids: frozenset[int]) -> None:
        """Ahead of the first grammar. It holds the interpreter lock for up to a second, which would stall streams."""
        if self._tokenizer is not None and any(token < self._vocab_size for token in end_ids):
            self._compiler(self._tokenizer, end_ids)
            self.on_indexing(end_ids)

    def _compile(self, grammar: Grammar) -> GrammarConstraint:
        if self._tokenizer is None:
            message = f"This model has no tokenizer, which {grammar.param} needs. Serve it with --tokenizer."
            raise InvalidRequest(message, grammar.param, "no_tokenizer")
        return self._compiler(self._tokenizer, grammar.end_ids).compile(grammar.lark, grammar.param)

    def _compiler(self, tokenizer: Tokenizer, end_ids: frozenset[int]) -> GrammarCompiler:
        from quantserve.text.grammar import GrammarCompiler  # a bare GPU machine has no llguidance

        with self._lock:
            if end_ids not in self._compilers:
                self._compilers[end_ids] = GrammarCompiler(tokenizer, self._vocab_size, end_ids)
        return self._compilers[end_ids]
