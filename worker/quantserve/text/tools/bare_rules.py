"""The rules for arguments in tags, in which strings stand bare and the rest is JSON."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from quantserve.text.lark import ANY_BYTES, ANY_TEXT, GrammarError, Rules, all_of, either, literal, without
from quantserve.text.schema.json_rules import JsonRules, spellings
from quantserve.text.schema.keywords import Schema
from quantserve.text.schema.numbers import Numbers
from quantserve.text.schema.shapes import Shape
from quantserve.text.schema.strings import Strings
from quantserve.text.tools.bare_values import bare_shapes, object_shapes
from quantserve.text.tools.format import argument_shapes
from quantserve.text.tools.tags import Tags

_BRACKETS = {"array": "[", "object": "{"}
_OPEN_JSON_STRING = r'/(?s)[\[{]([^"\\]|\\.|"([^"\\]|\\.)*")*"([^"\\]|\\.)*\\?/'


class BareRules:
    separator = ""

    def __init__(self, rules: Rules, parameters: Schema, tags: Tags) -> None:
        self._rules = rules
        self._json = JsonRules(rules, parameters)
        self._regexes = rules.regexes
        self._tags = tags
        # The lexer takes the longest lexeme and never goes back. So each scalar's lexeme runs through the closing tag:
        # otherwise `null` and a line break would only ever be the beginning of a string.
        self._closer = tags.after_value
        self._without_closing_tag = without(tags.value_closer)

    def arguments(self) -> str:
        shapes = self._json.open_shapes(object_shapes(argument_shapes(self._json.document)))
        return self._rules.choice(*([self._json.members(shape, self)] for shape in shapes))

    def key(self, key: str) -> str:
        if (closer := self._tags.key_closer) in key:
            raise GrammarError(
                f"this model's calls cannot hold the {closer} in the properties' name {key[:80]}. Rename it."
            )
        return literal(self._tags.key_opener + key + self._tags.after_key)

    def other_keys(self, conditions: list[str], listed: list[str]) -> str | None:
        lexemes = [r"/[^<>\n]+/", *conditions]
        if listed:
            lexemes.append("~" + either([literal(key) for key in listed]))
        if conditions and self._regexes.is_empty(all_of(lexemes)):
            return None
        opening, closing = literal(self._tags.key_opener), literal(self._tags.after_key)
        return self._rules.lexeme(f"{opening} {all_of(lexemes)} {closing}")

    def value(self, schemas: Sequence[Any]) -> str:
        shapes = bare_shapes(self._json.document, schemas)
        containers = [shape for shape in shapes if shape.kind in _BRACKETS]
        scalars = [shape for shape in shapes if shape.kind not in _BRACKETS]
        options = [[self._json.rule(containers), literal(self._closer)]]
        if constants := self._json.constants(scalars):
            texts = [text + self._closer for value in constants for text in self._spellings(value)]
            options.append([self._rules.one_of(texts)])
        is_any_text = False
        for shape in self._json.open_shapes(scalars):
            if shape.kind == "number":
                options.append([Numbers(shape.parts).rule(self._rules, self._closer)])
                continue
            strings = Strings(shape.parts, self._regexes)
            if strings.is_free:
                is_any_text = True
            else:
                options.append([self._string(strings, containers)])
        if is_any_text:  # it is read as the value that it spells if the schema admits that, and else as a string
            return self._any_text(may_nest=bool(containers))
        return self._rules.choice(*options)

    def _any_text(self, *, may_nest: bool) -> str:
        """With no line break beside it, the parser would take the closing tag for part of an open JSON string."""
        if may_nest and "\n" not in self._closer:
            return self._text([ANY_TEXT, f"~({_OPEN_JSON_STRING})"], 0)
        return self._text([ANY_TEXT], 0)

    def _string(self, strings: Strings, containers: list[Shape]) -> str:
        if strings.is_empty():
            return self._rules.choice()
        lexemes = [strings.lexeme]
        # What begins with a bracket is left to the array or object, which the lexer would drop for the longer string.
        lexemes += [f"~({literal(_BRACKETS[shape.kind])} {ANY_BYTES})" for shape in containers]
        if self._regexes.is_empty(all_of([*lexemes, self._without_closing_tag])):
            return self._rules.choice()
        return self._text(lexemes, strings.longest_run)

    def _text(self, lexemes: list[str], forced: int) -> str:
        return self._rules.lexeme(f"{all_of([*lexemes, self._without_closing_tag])} {literal(self._closer)}", forced)

    def _spellings(self, constant: Any) -> list[str]:
        if not isinstance(constant, str):
            return spellings(constant)
        if (closer := self._tags.value_closer) in constant:
            raise GrammarError(f"this model's calls cannot hold the {closer} in a const or an enum. Leave it out.")
        return [constant]
