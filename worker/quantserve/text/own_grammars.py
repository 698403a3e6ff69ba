"""Answers whose form a request gives as a regex, a list of choices, or a grammar of its own."""

from __future__ import annotations

import json
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter
from typing import Any

from llguidance.gbnf_to_lark import gbnf_to_lark

from quantserve.errors import InvalidRequest
from quantserve.text.grammar import with_reasoning
from quantserve.text.lark import GrammarError, Rules
from quantserve.text.parser import Thinking
from quantserve.text.schema.regexes import Regexes
from quantserve.text.tools.format import ThoughtFormat

_MAX_GBNF_RULES = 1024  # converting them takes time by the square of their number
_MAX_TERMINAL_CHARACTERS = 1 << 20
_LARK_WORD = re.compile(
    r'"(?:\\.|[^"\\])*+"?'  # a string
    r"|(?://|#).*"  # a comment
    r"|/(?:\\.|[^/\\])*+/?"  # a regex
    r"|(?P<name>[\w-]++)(?P<colon>(?:\.\d+)?\s*:)?"  # a name, and the colon that defines it
)
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
_GBNF_WORD = re.compile(
    r'"(?:\\.|[^"\\])*+"?'  # a string
    r"|\[(?:\\.|[^]\\])*+]?"  # a class
    r"|(?P<gap>(?:\s|#.*+)++)(?P<bar>\|)?"  # white space and comments, and an option after them
    r"|[\w-]++|\."  # a name, or any character
)
_GBNF_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)")
_FLAGS = re.compile(r"(\(\?[a-zA-Z]+\))?")
# These count tokens or take text back, which neither speculation nor resuming can follow.
_LEXEME_OPTIONS = re.compile(r"^[ \t]*[?!]?\w+\s*\[[^\]\n]*\b(stop|max_tokens|temperature)\s*=", re.MULTILINE)


def own_grammar(form: str, given: Any, thinking: Thinking, marks: ThoughtFormat) -> str:
    """Free reasoning, and then the answer. `form` is one of OWN_FORMS."""
    rules = Rules(Regexes())
    with _refusing(form):
        if form != "grammar":
            answer = _regex(rules, given) if form == "regex" else _choice(rules, given)
            return rules.grammar(with_reasoning(rules, answer, thinking, marks))
        # It stays a grammar apart, so that its names cannot meet ours. A few rules can force a text of any length.
        whole = rules.grammar(with_reasoning(rules, rules.subgrammar("@answer", forced=sys.maxsize), thinking, marks))
        return json.dumps({"grammars": [{"lark_grammar": whole}, {"name": "answer", "lark_grammar": _lark(given)}]})


def _regex(rules: Rules, regex: str) -> str:
    regexes = rules.regexes
    _ = regexes.pattern(regex).lexeme  # alone first, or a stray parenthesis could pair with ours
    flags = _FLAGS.match(regex)[0]  # type: ignore[index]
    pattern = regexes.pattern(f"{flags}^(?:{regex.removeprefix(flags)})$")
    if regexes.is_empty(pattern.lexeme):
        raise GrammarError("no text matches it.")
    text = rules.lexeme(pattern.lexeme, pattern.longest_run)
    return rules.choice([text], []) if regexes.matches(pattern.lexeme, "") else text


def _choice(rules: Rules, choices: Sequence[str]) -> str:
    texts = list(filter(None, choices))
    options = [[rules.one_of(texts)]] if texts else []
    if len(texts) < len(choices):
        options.append([])
    return rules.choice(*options)


def _lark(source: str) -> str:
    lark = _from_gbnf(source) if _GBNF_RULE.search(source) else source
    if option := _LEXEME_OPTIONS.search(lark):
        raise GrammarError(f"a rule's option {option[1]} is not supported. Leave it out.")
    _check_terminals(lark)
    return lark


def _check_terminals(lark: str) -> None:
    """llguidance writes each terminal out. Sixty that each name the next one twice would take it for ever."""
    sizes: Counter[str] = Counter()
    uses: defaultdict[str, list[str]] = defaultdict(list)
    defined = ""
    for word in _LARK_WORD.finditer(lark):
        if word["colon"]:
            defined = word["name"]
        elif word["name"] and word["name"].isupper():
            uses[defined].append(word["name"])
        else:
            sizes[defined] += len(word[0])
    try:
        for name in TopologicalSorter(uses).static_order():
            sizes[name] += sum(1 + sizes[used] for used in uses.get(name, ()))
            if name.isupper() and sizes[name] > _MAX_TERMINAL_CHARACTERS:
                raise GrammarError(
                    f"{name[:80]} has over {_MAX_TERMINAL_CHARACTERS:,} characters once written out. Simplify it."
                )
    except CycleError:
        raise GrammarError("a terminal uses itself. Make it a rule, with a name in lower case.") from None


def _from_gbnf(source: str) -> str:
    if len(_GBNF_RULE.findall(source)) > _MAX_GBNF_RULES:
        raise GrammarError(f"it has over {_MAX_GBNF_RULES} rules. Merge some, or write it in Lark.")
    try:
        return _as_one_terminal(gbnf_to_lark(_GBNF_WORD.sub(_convertible, source)))
    except RecursionError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise GrammarError(f"it is not valid GBNF ({str(error)[:200]}).") from None


def _as_one_terminal(lark: str) -> str:
    """If nothing recurses. A terminal takes all the text that it can, and may leave none for the next one."""
    names = (word["name"] for word in _LARK_WORD.finditer(lark) if word["name"])
    if [name for name in names if name.islower()] != ["llguidance", "start"]:
        return lark
    return re.sub(r"^start:", "start: WHOLE__ANSWER\nWHOLE__ANSWER:", lark, flags=re.MULTILINE)


def _convertible(word: re.Match[str]) -> str:
    """The converter takes no option at the start of a line, and its dot matches no line break."""
    if word["gap"]:
        return " |" if word["bar"] else word[0]
    if word[0] == "start":  # its name for the root
        return "start-rule"
    if word[0] == ".":
        return r"([^\n] | [\n])"
    return _GBNF_ESCAPE.sub(_without_unicode_escape, word[0])


def _without_unicode_escape(escape: re.Match[str]) -> str:
    """The converter drops its leading zeros, so that the letters after it become its digits."""
    digits = escape[1] or escape[2]
    if digits is None:
        return escape[0]
    code = int(digits, 16)
    if code < 0x80:
        return rf"\x{code:02x}"
    return chr(code).encode().decode()  # half of a surrogate pair fails here


@contextmanager
def _refusing(param: str) -> Iterator[None]:
    try:
        yield
    except GrammarError as error:
        raise InvalidRequest(f"The {param} cannot be enforced: {error}", param) from None
    except RecursionError:
        raise InvalidRequest(f"The {param} cannot be enforced: it nests too deeply. Flatten it.", param) from None
