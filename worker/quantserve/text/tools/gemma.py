"""Gemma 4: `call:NAME{key:<|"|>text<|"|>,other:1}`. Keys stand bare and sorted, and a string has no escapes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from quantserve.text.lark import GrammarError, Rules, all_of, either, literal, without
from quantserve.text.reader import Reader, Step
from quantserve.text.schema.json_rules import JsonRules, spell
from quantserve.text.schema.keywords import Schema
from quantserve.text.schema.strings import Strings
from quantserve.text.tools.bare_values import PYTHON_WORDS
from quantserve.text.tools.calls import Calls
from quantserve.text.tools.format import Arguments, Message, ThoughtFormat, ToolFormat, argument_shapes
from quantserve.text.tools.loose_json import LooseJson
from quantserve.text.tools.prompt import text_before_calls

_HEAD = "call:"
_QUOTE = '<|"|>'
_TURN_END = "<turn|>\n"
_PUNCTUATION = r""":,{}\[\]<"'"""
_BARE_KEY = rf"[^{_PUNCTUATION} \t\r\n]+( [^{_PUNCTUATION} \t\r\n]+)*"  # any other is quoted
_KEY_RUN = re.compile(rf"[^{_PUNCTUATION}]*")
_VALUE_RUN = re.compile(r"""[^,{}\[\]<"]*""")
_JSON_WORD = re.compile(r"null|true|false|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")


class _Gemma(ToolFormat):
    def write(self, name: str, arguments: Arguments) -> str:
        return _HEAD + name + _write(arguments)

    def grammar(self, rules: Rules, name: str, parameters: Schema) -> str:
        values = _ValueRules(rules, parameters)
        return rules.choice([literal(_HEAD + name), values.rule(argument_shapes(values.document))])

    def read(self, reader: Reader, calls: Calls) -> Step[bool]:
        if not (yield from reader.accept_words(_HEAD)):
            return False
        name = yield from calls.read_name(reader)
        if name is None:
            return False
        follows = yield from reader.look_ahead(reader.accept_word("{", self.closer))
        if not follows:
            return False
        calls.begin_call(name)
        if follows == self.closer:
            calls.add_arguments("{}")
        else:
            yield from _ValueReader(reader, calls.add_arguments, self.boundaries).read()
        return True

    def prepare_history(self, messages: list[Message]) -> list[Message]:
        """The templates would put a remark after the calls' results, and end the model's turn there."""
        return text_before_calls(messages)

    def mend_prompt(self, prompt: str) -> str:
        """The earlier templates end the turn after the remark, and open none for its calls."""
        return prompt.replace(_TURN_END + self.opener, self.opener)


def _write(value: Any) -> str:
    if isinstance(value, str):
        return _QUOTE + value + _QUOTE
    if isinstance(value, Mapping):
        return "{" + ",".join(_write_key(key) + _write(value[key]) for key in _sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_write, value)) + "]"
    return spell(value)


def _write_key(key: str) -> str:
    return f"{key}:" if re.fullmatch(_BARE_KEY, key) else f"{_write(key)}:"


def _sorted(keys: Iterable[str]) -> list[str]:
    return sorted(keys, key=str.lower)  # as Jinja's dictsort


class _ValueRules(JsonRules):
    separator = literal(",")

    def key(self, key: str) -> str:
        _check_quotable(key)
        return literal(_write_key(key))

    def other_keys(self, conditions: list[str], listed: list[str]) -> str | None:
        lexemes = [f"/{_BARE_KEY}/", *conditions]
        if listed:
            lexemes.append("~" + either([literal(key) for key in listed]))
        if conditions and self.document.regexes.is_empty(all_of(lexemes)):
            return None
        return self._rules.lexeme(f"{all_of(lexemes)} {literal(':')}")

    def in_order(self, keys: Iterable[str]) -> list[str]:
        """The model writes them so. Held to the schema's order, it would pass over optional ones for good."""
        return _sorted(keys)

    def scalar_spellings(self, scalar: Any) -> list[str]:
        if not isinstance(scalar, str):
            return super().scalar_spellings(scalar)
        _check_quotable(scalar)
        return [_write(scalar)]

    def string(self, strings: Strings) -> str:
        if strings.is_empty():
            return self._rules.choice()
        text = all_of([strings.lexeme, without(_QUOTE)])
        if not strings.is_free and self.document.regexes.is_empty(text):
            return self._rules.choice()
        return self._rules.lexeme(f"{literal(_QUOTE)} {text} {literal(_QUOTE)}", strings.longest_run)


def _check_quotable(text: str) -> None:
    if _QUOTE in text:
        raise GrammarError(f"this model's calls cannot hold {_QUOTE} in a name, a const or an enum. Leave it out.")


class _ValueReader(LooseJson):
    """Passes the arguments on as JSON. Models also slip into JSON's own quotes, or leave a string's out."""

    def read_scalar(self, *, is_key: bool, wants_value: bool) -> Step[bool | None]:
        reader = self._reader
        if (yield from reader.accept(_QUOTE)):
            return (yield from self._read_quoted())
        if not wants_value or (yield from reader.peek()) in "\"':":
            return (yield from super().read_scalar(is_key=is_key, wants_value=wants_value))
        word = (yield from reader.take(_KEY_RUN if is_key else _VALUE_RUN)).rstrip(" \t\r\n")
        if not word:
            return None
        if not (yield from reader.peek()):
            return False  # it may have gone on
        value = PYTHON_WORDS.get(word, word)
        self._sink(value if not is_key and _JSON_WORD.fullmatch(value) else spell(word))
        return True

    def pass_punctuation(self, character: str) -> Step[None]:
        self._sink(character)
        if character in ",:":
            yield from self._reader.skip()
            self._sink(" ")

    def _read_quoted(self) -> Step[bool]:
        self._sink('"')
        if not (yield from self._reader.find([_QUOTE], lambda text: self._sink(spell(text)[1:-1]))):
            return False
        self._reader.position += len(_QUOTE)
        self._sink('"')
        return True


CALLS = _Gemma(
    signs=("<|tool_call>", _QUOTE),
    opener="<|tool_call>",
    separator="<tool_call|><|tool_call>",
    closer="<tool_call|>",
    inner_marks=(_QUOTE,),
    heads=(_HEAD,),
    end_marks=("<|tool_response>",),
)
THOUGHT = ThoughtFormat(
    signs=("<|channel>", "<channel|>"),
    openers=("<|channel>thought", "<|channel>"),
    closers=("<channel|>",),
)
