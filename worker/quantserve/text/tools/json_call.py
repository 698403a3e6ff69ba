"""Calls written as `{"name": ..., "arguments": {...}}`. Many families do, and the models of the others slip into it."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from quantserve.text.lark import Rules, literal
from quantserve.text.reader import Reader, Step
from quantserve.text.schema.json_rules import COMMA, JsonRules, json_key, spell
from quantserve.text.schema.keywords import Schema
from quantserve.text.tools.calls import Call, Calls
from quantserve.text.tools.format import Arguments, ToolFormat, argument_shapes
from quantserve.text.tools.loose_json import LooseJson, read_json

_NAME_KEYS = ("name", "function")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_RARE_ARGUMENT_KEYS = ("input", "params", "kwargs")  # which are as often the name of a parameter
_IDLE_KEYS = ("type", "id")
_OWN_KEYS = (*_IDLE_KEYS, *_NAME_KEYS, *_ARGUMENT_KEYS, "description")  # beside the arguments, these are the call's
_KEY = re.compile(r"[\w.-]*")
_MOST_BRACES = 3


@dataclass(frozen=True, kw_only=True, eq=False)
class JsonFormat(ToolFormat):
    key: str = "arguments"

    def write(self, name: str, arguments: Arguments) -> str:
        return spell({"name": name, self.key: arguments})

    def grammar(self, rules: Rules, name: str, parameters: Schema) -> str:
        # In the same lexemes as a JSON answer, which may begin alike. The lexer would drop it for a longer one.
        named = [literal("{"), json_key("name"), literal(spell(name)), COMMA]
        return rules.choice([*named, json_key(self.key), json_arguments(rules, parameters), literal("}")])


def json_arguments(rules: Rules, parameters: Schema) -> str:
    values = JsonRules(rules, parameters)
    return values.rule(argument_shapes(values.document))


class JsonCall:
    """Reads one, with its members in any order. In the usual one, the arguments are passed on as they come."""

    def __init__(self, reader: Reader, calls: Calls, boundaries: Sequence[str], *, is_marked: bool) -> None:
        """With no mark before it, an object may be part of an answer. So it must have only a call's members."""
        self._reader = reader
        self._calls = calls
        self._boundaries = boundaries
        self._is_marked = is_marked
        self._name = ""
        self._arguments: str | None = None
        self._others: dict[str, str] = {}  # members that may belong in the arguments
        self._brace = ""  # the arguments' latest, held back since more of them may follow it
        self._has_begun = False
        self._braces = 0

    def read(self) -> Step[bool]:
        reader = self._reader
        if not (yield from self._open()):
            return False
        while (yield from self._read_member()):
            if (yield from reader.accept_words(",")) and not (yield from reader.look_ahead(reader.accept_words("}"))):
                continue
            is_closed = yield from reader.accept_words("}")
            if is_closed and self._braces > 1 and (yield from reader.accept_words(",")):
                self._braces -= 1
                continue
            if is_closed and not self._has_begun and (yield from reader.look_ahead(self._arguments_follow())):
                yield from reader.accept_words(",")
                continue
            if is_closed or (yield from reader.look_ahead(reader.accept_word(*self._boundaries))):
                self._begin_with_what_was_read()
            break
        if self._has_begun:
            self._end_arguments()
        return self._has_begun

    def _arguments_follow(self) -> Step[bool]:
        return (yield from self._reader.accept_words(",")) and (yield from self._read_key()) in _ARGUMENT_KEYS

    def _open(self) -> Step[bool]:
        """Qwen2.5's first template showed doubled braces, and its models copy them."""
        before = self._braces
        while self._braces < _MOST_BRACES and (yield from self._reader.accept_words("{")):
            self._braces += 1
        return self._braces > before

    def _read_member(self) -> Step[bool]:
        reader = self._reader
        key = yield from self._read_key()
        if key == "function" and (yield from self._open()):  # as the API itself wraps it
            return (yield from self._read_member())
        if not key or not (self._is_marked or key in (*_NAME_KEYS, *_ARGUMENT_KEYS, *_IDLE_KEYS)):
            return False
        if self._holds_arguments(key) and self._name and not self._has_begun:
            yield from reader.skip()
            if (yield from reader.peek()) == "{":
                self._begin()
                return (yield from LooseJson(reader, self._pass_on, self._boundaries).read())
        value = yield from read_json(reader, self._boundaries)
        return value is not None and self._take(key, value)

    def _read_key(self) -> Step[str]:
        reader = self._reader
        yield from reader.skip()
        quote = yield from reader.accept('"', "'")
        key = yield from reader.take(_KEY)
        yield from reader.accept(quote)
        return key if (yield from reader.accept_words(":")) else ""

    def _take(self, key: str, value: str) -> bool:
        if key in _NAME_KEYS and not self._name:
            self._name = self._calls.find_tool(_in_string(value) or "") or ""
            return bool(self._name)
        if self._holds_arguments(key) and self._arguments is None:
            quoted = _in_string(value)  # JSON in a string, as the API itself sends it
            self._arguments = value if quoted is None else quoted
        elif key not in _IDLE_KEYS or self._is_parameter(key):
            self._others[key] = value
        return True

    def _holds_arguments(self, key: str) -> bool:
        """Unless it is one more of a tool's parameters that stand beside its name."""
        return key in _ARGUMENT_KEYS and not (self._is_parameter(key) and self._strays())

    def _strays(self) -> dict[str, str]:
        """Parameters that were written outside the arguments."""
        return {key: value for key, value in self._others.items() if self._is_parameter(key) and key not in _OWN_KEYS}

    def _is_parameter(self, key: str) -> bool:
        return key in self._properties()

    def _properties(self) -> Schema:
        properties = self._calls.tools.get(self._name, {}).get("properties")
        return properties if isinstance(properties, dict) else {}

    def _begin_with_what_was_read(self) -> None:
        if self._has_begun or not self._name:
            return
        arguments = self._arguments
        if arguments is None and not self._is_marked and self._properties():
            return
        if arguments in (None, "", "null", "[]"):
            arguments = self._others_as_arguments()
        if Call(self._name, [arguments]).arguments() is not None:
            self._begin()
            self._pass_on(arguments)

    def _others_as_arguments(self) -> str:
        if len(self._others) == 1:
            [(key, value)] = self._others.items()
            if key in _RARE_ARGUMENT_KEYS and value.startswith("{") and not self._is_parameter(key):
                return value
        return "{" + _members(self._others) + "}"

    def _pass_on(self, piece: str) -> None:
        text = self._brace + piece
        self._brace = "}" if text.endswith("}") else ""
        self._calls.add_arguments(text.removesuffix("}"))

    def _end_arguments(self) -> None:
        """Models close them too early, and go on with the rest."""
        if self._brace and (strays := self._strays()):
            call = self._calls.made[-1]
            given = Call(call.name, [*call.pieces, self._brace]).arguments()
            if given is not None and (missing := {key: strays[key] for key in strays if key not in given}):
                self._calls.add_arguments((", " if given else "") + _members(missing))
        self._calls.add_arguments(self._brace)

    def _begin(self) -> None:
        self._has_begun = True
        self._calls.begin_call(self._name)


def _members(values: dict[str, str]) -> str:
    return ", ".join(f'"{key}": {value}' for key, value in values.items())


def _in_string(value: str) -> str | None:
    if not value.startswith('"'):
        return None
    text: str = json.loads(value)
    return text.encode(errors="backslashreplace").decode()  # a lone surrogate
