"""Structured output: what an answer may look like, and the token masks that hold a model to it."""

from __future__ import annotations

from collections.abc import Mapping, Set
from functools import partial
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from quantserve.errors import InvalidRequest
from quantserve.text.lark import ANY_TEXT, Rules, either, literal
from quantserve.text.parser import END_THINK, THINK, Thinking
from quantserve.text.tokenizer import Tokenizer
from quantserve.text.tools.format import ToolFormat, Tools


def answer_grammar(
    thinking: Thinking,
    schema: Mapping[str, Any] | None,
    tool_format: ToolFormat,
    tools: Tools,
    *,
    must_call: bool,
    one_call: bool,
) -> str:
    """Free reasoning, then calls of `tools` or, unless it must call, JSON under `schema` or else free text."""
    rules, opener, answers = Rules(), tool_format.opener, []
    if not must_call:
        answers.append(rules.json(schema) if schema is not None else ANY_TEXT if opener else r"/\s*([^{\s](?s:.*))?/")
    if tools:
        call = rules.add(either([tool_format.grammar(rules, name, parameters) for name, parameters in tools.items()]))
        first = rules.through(opener) if opener and schema is None and not must_call else _optional_literal(opener)
        more = "" if one_call else f"({literal(chr(10) + opener)} {call})*"
        answers.append(f"{first} {call} {more}")
    if thinking is Thinking.NO:
        return rules.grammar(either(answers))
    thought = f"{rules.through(END_THINK)} {literal(chr(10) * 2)}"
    opening = thought if thinking is Thinking.ALREADY else f"({literal(THINK)} {thought})?"
    return rules.grammar(f"{opening} {either(answers)}")


def _optional_literal(text: str) -> str:
    return literal(text) if text else ""


class GrammarConstraint:
    """The engine's Constraint."""

    def __init__(self, matcher: LLMatcher, end_ids: Set[int], param: str) -> None:
        self._matcher = matcher
        self._param = param
        self._end_ids = end_ids
        self._past_end = 0  # tokens that the matcher is not shown, because it cannot roll an end token back

    def copy(self) -> GrammarConstraint:
        return GrammarConstraint(self._matcher.deep_copy(), self._end_ids, self._param)

    def allowed(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        self._check()
        return mask

    def advance(self, token: int) -> None:
        if self._past_end or (token in self._end_ids and self._matcher.is_accepting()):
            self._past_end += 1
            return
        self._matcher.consume_token(token)
        self._check()

    def rollback(self, tokens: int) -> None:
        self._matcher.rollback(max(tokens - self._past_end, 0))
        self._past_end = max(self._past_end - tokens, 0)
        self._check()

    def _check(self) -> None:
        # A failed matcher allows the end token, which would pass half an answer off as whole.
        if self._matcher.is_error():
            cause = _reason(self._matcher)
            raise InvalidRequest(f"The schema in {self._param} cannot be enforced: {cause}", self._param)


class GrammarCompiler:
    """Indexes a vocabulary, which takes up to a second: keep one."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: Set[int]) -> None:
        ends = sorted(token for token in end_ids if token < vocab_size)
        if not ends:
            raise InvalidRequest("Structured output needs an end token, and this model names none.", "response_format")
        self._end_ids = end_ids
        self._vocabulary = LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer, vocab_size, ends)), eos_token=ends)

    def compile(self, grammar: str, param: str) -> GrammarConstraint:
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        constraint = GrammarConstraint(matcher, self._end_ids, param)
        constraint.allowed()  # most faults show here, and an endless schema only while it is being followed
        return constraint


class _Vocabulary:
    """The detokenizer's own bytes for each token, so that a grammar holds for the very text that the client gets."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, ends: list[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = ends[0]
        spelled = [tokenizer.token_bytes(token) for token in range(size)]
        special = {*tokenizer.special_ids, *ends}
        self.special_token_ids = [token for token, raw in enumerate(spelled) if token in special or not raw]
        self.tokens = [raw or b"<padding>" for raw in spelled]
        self._single_bytes = {raw[0]: token for token, raw in enumerate(spelled) if len(raw) == 1}

    def __call__(self, raw: bytes) -> list[int]:
        """Tokens that spell exactly the bytes that a grammar forces. A tokenizer may add a space, or normalize."""
        tokenizer = self._tokenizer
        for encode in (partial(tokenizer.encode, add_special_tokens=False), tokenizer.encode_literally):
            ids = encode(raw.decode())
            if b"".join(map(tokenizer.token_bytes, ids)) == raw and tokenizer.special_ids.isdisjoint(ids):
                return ids
        return [self._single_bytes[byte] for byte in raw if byte in self._single_bytes]


def _reason(matcher: LLMatcher) -> str:
    first, *rest = matcher.get_error().split("\n")
    if first == "NoExtensionBias":
        return "no answer can satisfy it"
    cause = [line.removeprefix("error: ") for line in rest if line.startswith("error: ")]  # of a bad pattern
    return " ".join([first.split("): ", 1)[-1], *cause[:1]])
