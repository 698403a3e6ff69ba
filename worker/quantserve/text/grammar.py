"""Structured output: what an answer may look like, and the token masks that hold a model to it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from quantserve.errors import InvalidRequest
from quantserve.text.lark import ANY_TEXT, MAX_SYMBOLS, STACK_BYTES, GrammarError, Option, Rules, failure, literal
from quantserve.text.marks import any_of
from quantserve.text.parser import Thinking
from quantserve.text.schema.json_rules import JsonRules
from quantserve.text.schema.regexes import Regexes
from quantserve.text.tokenizer import Tokenizer
from quantserve.text.tools import MARKUP, harmony
from quantserve.text.tools.format import THINK_TAGS, ThoughtFormat, ToolFormat, Tools

OWN_FORMS = ("regex", "choice", "grammar")  # what a request may give in place of a schema
_TEXT_BUT_NO_OBJECT = r"/\s*([^{\s](?s:.*))?/"
_LEXER_STATES = 250_000  # of a kilobyte or so each
_LEXER_STATES_A_TOKEN = 16
# A grammar counts as slow once a mask has taken this long, or from the start if it is this large.
_SLOW_SECONDS = 0.02
_SLOW_CHARACTERS = 1 << 16
_ITEMS_A_STEP = 50_000  # llguidance's own default
# Sets of tokens that a mask allows at once if a lexeme takes them all. These are llguidance's own, less the two line
# separators that a pattern's `.` does not match.
_SLICES = [each.replace(r"\x7F", r"\x7F\u2028\u2029") for each in LLTokenizer.general_slices()]
_STACK_SIZE_LOCK = threading.Lock()


def answer_grammar(
    thinking: Thinking,
    schema: Mapping[str, Any] | None,
    tool_format: ToolFormat,
    tools: Tools,
    *,
    must_call: bool,
    one_call: bool,
    thought_format: ThoughtFormat = THINK_TAGS,
) -> str:
    """Free reasoning, then calls of `tools` or, unless it must call, JSON under `schema` or else free text."""
    rules = Rules(Regexes())
    opener = tool_format.opener
    is_free = schema is None and not must_call
    answers: list[Option] = []
    if is_free:
        answers += [[], [rules.lexeme(ANY_TEXT if opener else _TEXT_BUT_NO_OBJECT)]]
    elif not must_call:
        with _refusing("response_format"):
            answers.append([JsonRules(rules, schema or {}).value([schema])])
            _check_satisfiable(answers[0][0], rules.matching())
    param = "tools" if must_call or schema is None else "response_format"
    unclosed = [[rules.lexeme(ANY_TEXT)]] if is_free else []  # the ways for the output to end in its reasoning
    if tools:
        call = _call(rules, tool_format, tools)
        with _refusing("tools"):
            calls = tool_format.after_opener(rules, call, 1 if one_call else None)
            if tool_format is harmony.CALLS and (channels := _channels(thought_format, thinking)):
                in_thought = thinking is Thinking.ALREADY
                final = rules.choice(*answers)
                return rules.grammar(
                    channels.turn_rule(rules, final, in_thought=in_thought, calls=calls, is_free=is_free)
                )
        answers.append([_mark(rules, tool_format.openers, after_text=is_free) if opener else "", calls])
        if must_call and opener:
            unclosed.append([_mark(rules, tool_format.openers, after_text=True), calls])
    with _refusing(param):
        answer = rules.choice(*answers)
        return rules.grammar(
            with_reasoning(rules, answer, thinking, thought_format, is_free=is_free, unclosed=unclosed)
        )


def _call(rules: Rules, tool_format: ToolFormat, tools: Tools) -> str:
    calls = {}
    for name, parameters in tools.items():
        with _refusing("tools", name):
            calls[name] = tool_format.grammar(rules, name, parameters)
    matching = rules.matching()
    for name, call in calls.items():
        with _refusing("tools", name):
            _check_satisfiable(call, matching)
    with _refusing("tools"):
        return rules.choice(*([call] for call in calls.values()))


def _mark(rules: Rules, spellings: Sequence[str], *, after_text: bool) -> str:
    return rules.choice(*([rules.through(each) if after_text else literal(each)] for each in spellings))


def with_reasoning(
    rules: Rules,
    answer: str,
    thinking: Thinking,
    marks: ThoughtFormat,
    *,
    is_free: bool = False,
    unclosed: Sequence[Option] = (),
) -> str:
    """It begins and ends where the parser says so. If the two disagreed, a call could get past the grammar."""
    if thinking is Thinking.NO:
        return answer
    if channels := _channels(marks, thinking):
        return channels.turn_rule(rules, answer, in_thought=thinking is Thinking.ALREADY)
    if thinking is Thinking.MAYBE and marks.is_prose and not is_free:
        return answer  # a model that began "Here is the JSON" would be led into a thought that it never closes
    closed = [_mark(rules, marks.closers, after_text=True), marks.after and literal(marks.after), answer]
    thought = rules.choice(closed, *unclosed)
    if thinking is Thinking.ALREADY:
        return thought
    openings = (
        [rules.through(opener, r"/[ \t\r\n]*/") if is_free else literal(marks.before + opener)]
        for opener in marks.openers
    )
    return rules.choice([answer], [rules.choice(*openings), thought])


def _channels(marks: ThoughtFormat, thinking: Thinking) -> harmony.Channels | None:
    """Unless the prompt has already begun the answer."""
    return marks if isinstance(marks, harmony.Channels) and thinking is not Thinking.NO else None


def _check_satisfiable(rule: str, matching: set[str]) -> None:
    if rule not in matching:
        raise GrammarError(
            "no answer can satisfy it. Look for keywords that contradict each other, "
            "such as minimum and maximum or enum and type, and for a required $ref that never ends."
        )


@contextmanager
def _refusing(param: str, tool: str = "") -> Iterator[None]:
    try:
        yield
    except GrammarError as error:
        raise _refusal(param, str(error), tool) from None
    except RecursionError:
        raise _refusal(param, "its $ref, unions or patterns nest too deeply. Flatten them.", tool) from None


def _refusal(param: str, cause: str, tool: str = "") -> InvalidRequest:
    where = f"of the tool {tool}" if tool else f"in {param}"
    cause = cause.encode(errors="backslashreplace").decode()  # it may quote half of a surrogate pair
    subject = param if param in OWN_FORMS else f"schema {where}"
    return InvalidRequest(f"The {subject} cannot be enforced: {cause}", param)


class GrammarConstraint:
    """The engine's Constraint."""

    def __init__(
        self,
        matcher: LLMatcher,
        anew: Callable[[int], LLMatcher],
        end_ids: Set[int],
        param: str,
        slowness: threading.Event,
    ) -> None:
        self._matcher = matcher
        self._slowness = slowness  # shared by all answers under this grammar
        self._anew = anew  # gives a matcher at its start, with room for so many tokens
        self._param = param
        self._end_ids = end_ids
        self._tokens: list[int] = []  # that the matcher has taken
        self._past_end = 0  # tokens that the matcher is not shown, because it cannot roll an end token back

    @property
    def is_slow(self) -> bool:
        return self._slowness.is_set()

    def copy(self) -> GrammarConstraint:
        twin = GrammarConstraint(self._matcher.deep_copy(), self._anew, self._end_ids, self._param, self._slowness)
        twin._tokens = list(self._tokens)
        twin._past_end = self._past_end
        return twin

    def allowed(self) -> bytes:
        began = time.thread_time()
        mask = self._matcher.compute_bitmask()
        if self._renew_if_full():
            mask = self._matcher.compute_bitmask()
        self._check()
        if time.thread_time() - began > _SLOW_SECONDS:
            self._slowness.set()
        return mask

    def advance(self, token: int) -> None:
        if self._past_end or (token in self._end_ids and self._matcher.is_accepting()):
            self._past_end += 1
            return
        self._tokens.append(token)
        self._matcher.consume_token(token)
        self._renew_if_full()
        self._check()

    def rollback(self, tokens: int) -> None:
        taken = max(tokens - self._past_end, 0)
        self._matcher.rollback(taken)
        del self._tokens[len(self._tokens) - taken :]
        self._past_end = max(self._past_end - tokens, 0)
        self._check()

    def _renew_if_full(self) -> bool:
        """The lexer keeps every state that a mask has tried, and a long string with a maxLength brings ever new ones.

        A new matcher needs only those that the answer went through.
        """
        if not self._matcher.is_error() or "too many states" not in self._matcher.get_error():
            return False
        self._matcher = self._anew(len(self._tokens))
        self._matcher.consume_tokens(self._tokens)
        return True

    def _check(self) -> None:
        # A failed matcher allows the end token, which would pass half an answer off as whole.
        if self._matcher.is_error():
            raise _refusal(self._param, f"{failure(self._matcher.get_error())}. Simplify it.")


class GrammarCompiler:
    """Indexes a vocabulary, which takes up to a second: keep one."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: Set[int]) -> None:
        ends = sorted(token for token in end_ids if token < vocab_size)
        if not ends:
            raise InvalidRequest("Structured output needs an end token, and this model names none.", "response_format")
        self._end_ids = end_ids
        vocabulary = _Vocabulary(tokenizer, vocab_size, ends)
        vocabulary(b"{")  # for some tokenizers, the first call builds a copy
        self._vocabulary = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=ends, slices=_SLICES)

    def compile(self, grammar: str, param: str) -> GrammarConstraint:
        anew = partial(self._matcher, grammar, param == "grammar")
        slowness = threading.Event()
        if param in ("regex", "grammar") or len(grammar) > _SLOW_CHARACTERS:
            slowness.set()
        constraint = GrammarConstraint(anew(0), anew, self._end_ids, param, slowness)
        constraint.allowed()  # what llguidance refuses shows here
        return constraint

    def _matcher(self, grammar: str, may_be_ambiguous: bool, tokens: int) -> LLMatcher:
        # A limit on a step would end an answer in its middle. A schema's size bounds a step, and is checked first.
        # Nothing bounds a step of a request's own grammar.
        items = _ITEMS_A_STEP if may_be_ambiguous else 2**31
        limits = LLParserLimits(
            max_grammar_size=10 * MAX_SYMBOLS,
            initial_lexer_fuel=20_000_000,
            max_items_in_row=items,
            step_max_items=items,
            step_lexer_fuel=50_000_000,
            max_lexer_states=_LEXER_STATES + _LEXER_STATES_A_TOKEN * tokens,
            verbose_errors=False,
        )
        return _on_a_large_stack(partial(LLMatcher, self._vocabulary, grammar, log_level=0, limits=limits))


def _on_a_large_stack(build: Callable[[], LLMatcher]) -> LLMatcher:
    """The caller's thread may have as little as 2 MB, which a few hundred nested rules overflow."""
    with ThreadPoolExecutor(max_workers=1) as pool:
        with _STACK_SIZE_LOCK:
            usual = threading.stack_size(STACK_BYTES)
            try:
                built = pool.submit(build)
            finally:
                threading.stack_size(usual)
        return built.result()


class _Vocabulary:
    """The detokenizer's own bytes for each token, so that a grammar holds for the very text that the client gets."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, ends: list[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = ends[0]
        spelled = [tokenizer.token_bytes(token) for token in range(size)]
        markup = (tokenizer.special[name] for name in MARKUP & tokenizer.special.keys())
        self._markup = {tokenizer.token_bytes(token).decode(): token for token in markup if token not in ends}
        self._any_markup = any_of(self._markup)
        special = {*tokenizer.special_ids.difference(self._markup.values()), *ends}
        self.special_token_ids = [token for token, raw in enumerate(spelled) if token in special or not raw]
        # Each has a name of its own: indexing equal ones takes time by the square of their number.
        self.tokens = [raw or b"<padding %d>" % token for token, raw in enumerate(spelled)]
        self._single_bytes = {raw[0]: token for token, raw in enumerate(spelled) if len(raw) == 1}

    def __call__(self, raw: bytes) -> list[int]:
        """Tokens that spell exactly the bytes that a grammar forces."""
        ids = []
        for piece in filter(None, self._any_markup.split(raw.decode())):
            ids += [self._markup[piece]] if piece in self._markup else self._spell(piece.encode())
        return ids

    def _spell(self, raw: bytes) -> list[int]:
        """A tokenizer may add a space, or normalize."""
        tokenizer = self._tokenizer
        for encode in (partial(tokenizer.encode, add_special_tokens=False), tokenizer.encode_literally):
            ids = encode(raw.decode())
            if b"".join(map(tokenizer.token_bytes, ids)) == raw and tokenizer.special_ids.isdisjoint(ids):
                return ids
        return [self._single_bytes[byte] for byte in raw if byte in self._single_bytes]
