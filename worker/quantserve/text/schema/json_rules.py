"""The rules for JSON that fits a schema.

White space has one spelling: given the choice, a model can fill its whole answer with it.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

from quantserve.text.lark import Rules, all_of, either, literal
from quantserve.text.schema.containers import Items, Properties
from quantserve.text.schema.keywords import Schema
from quantserve.text.schema.members import Member, Members
from quantserve.text.schema.numbers import Numbers
from quantserve.text.schema.rivals import without_rivals
from quantserve.text.schema.shapes import Document, Shape
from quantserve.text.schema.strings import UNESCAPED, Strings
from quantserve.text.schema.validator import Validator

COMMA = literal(", ")

# One spelling for each key, as `json_key` writes it. With more, "\u0061" could pass for a key other than "a".
_ANY_KEY = r'/([^"\\\x00-\x1f]|\\["\\bfnrt])*/'


class ObjectSyntax(Protocol):
    """How the members of an object are written."""

    separator: str

    def key(self, key: str) -> str: ...

    def other_keys(self, conditions: list[str], listed: list[str]) -> str | None:
        """The keys that match all these lexemes and are not listed. None if there is none."""

    def value(self, schemas: Sequence[Any]) -> str: ...


class JsonRules:
    """A notation with JSON's brackets overrides how it writes keys, strings and commas."""

    separator = COMMA

    def __init__(self, rules: Rules, schema: Schema) -> None:
        self._rules = rules
        self.document = Document(schema, rules.regexes)
        self.validator = Validator(self.document)
        self._values: dict[int, str] = {}  # by the id of the list of shapes, which the document keeps
        self._pending: list[tuple[str, list[Shape]]] = []
        self._is_defining = False

    def value(self, schemas: Sequence[Any]) -> str:
        shapes = self.document.shapes(*schemas)
        if id(shapes) not in self._values:
            self._values[id(shapes)] = self._rules.declare()
            self._pending.append((self._values[id(shapes)], shapes))
            self._define_pending()
        return self._values[id(shapes)]

    def rule(self, shapes: Sequence[Shape]) -> str:
        name = self._rules.declare()
        self._rules.define(name, self._options(shapes))
        return name

    def key(self, key: str) -> str:
        return json_key(key)

    def other_keys(self, conditions: list[str], listed: list[str]) -> str | None:
        # A pattern is about the key itself, so it holds for the key's spelling only where that has no escapes.
        lexemes = [UNESCAPED, *conditions] if conditions else [_ANY_KEY]
        opening, closing = literal('"'), literal('": ')
        keys = f"{opening} {all_of(lexemes)} {closing}"
        if listed:  # outermost, where llguidance can still allow all plain tokens at once
            keys = all_of([f"({keys})", "~" + either([json_key(key) for key in listed])])
        if conditions and self.document.regexes.is_empty(keys):
            return None
        return self._rules.lexeme(keys)

    def in_order(self, keys: Iterable[str]) -> list[str]:
        return list(keys)

    def scalar_spellings(self, scalar: Any) -> list[str]:
        return spellings(scalar)

    def string(self, strings: Strings) -> str:
        return strings.quoted(self._rules)

    def open_shapes(self, shapes: Sequence[Shape]) -> Iterator[Shape]:
        """Those that list no constants, ready to be written as rules."""
        for shape in shapes:
            if shape.constants is None:
                shape.check_supported()
                yield from without_rivals(self.document, shape)

    def constants(self, shapes: Sequence[Shape]) -> list[Any]:
        return [value for shape in shapes for value in self.validator.constants(shape)]

    def members(self, shape: Shape, syntax: ObjectSyntax) -> str:
        """What stands between an object's braces."""
        properties = Properties(shape.parts, self.document.regexes)
        key_shapes = [each for each in self.document.shapes(*properties.key_schemas) if each.kind == "string"]
        keys = self.in_order(dict.fromkeys(properties.listed + self.constants(key_shapes)))
        self.document.spend(len(keys))
        listed = []
        for key in keys:
            schemas = properties.schemas(key) if self.validator.admits(key, *properties.key_schemas) else [False]
            member = self._rules.choice([syntax.key(key), syntax.value(schemas)])
            listed.append(Member(member, is_required=key in properties.required))
        unlisted = []
        for key_shape in self.open_shapes(key_shapes):
            strings = Strings(key_shape.parts, self.document.regexes)
            for conditions, schemas in properties.unlisted():
                if not self.document.shapes(*schemas) or strings.is_empty():
                    continue
                if other := syntax.other_keys(conditions if strings.is_free else [*conditions, strings.lexeme], keys):
                    unlisted.append([other, syntax.value(schemas)])
        other_member = self._rules.choice(*unlisted) if unlisted else None
        return Members(self._rules, listed, other_member, syntax.separator).rule(properties.fewest, properties.most)

    def _define_pending(self) -> None:
        """A loop, since a chain of references can be longer than Python's stack."""
        if self._is_defining:
            return
        self._is_defining = True
        while self._pending:
            name, shapes = self._pending.pop()
            self._rules.define(name, self._options(shapes))
        self._is_defining = False

    def _options(self, shapes: Sequence[Shape]) -> list[list[str]]:
        constants = self.constants(shapes)
        scalars = [value for value in constants if not isinstance(value, list | dict)]
        texts = [text for value in scalars for text in self.scalar_spellings(value)]
        options = [[self._rules.one_of(texts)]] if texts else []
        options += [self._tokens(value) for value in constants if isinstance(value, list | dict)]
        for shape in self.open_shapes(shapes):
            match shape.kind:
                case "number":
                    options.append([Numbers(shape.parts).rule(self._rules)])
                case "string":
                    options.append([self.string(Strings(shape.parts, self.document.regexes))])
                case "array":
                    options.append([literal("["), self._items(Items(shape.parts)), literal("]")])
                case "object":
                    options.append([literal("{"), self.members(shape, self), literal("}")])
        return options

    def _tokens(self, value: Any) -> list[str]:
        """A constant in the same lexemes as any other value. The lexer takes the longest, and would drop the others."""
        if isinstance(value, list):
            opening, closing, members = "[", "]", [self._tokens(item) for item in value]
        elif isinstance(value, dict):
            opening, closing = "{", "}"
            members = [[self.key(key), *self._tokens(value[key])] for key in self.in_order(value)]
        else:
            return [literal(self.scalar_spellings(value)[0])]
        inside = [token for member in members for token in [self.separator, *member]]
        return [literal(opening), *inside[1:], literal(closing)]

    def _items(self, items: Items) -> str:
        rules = self._rules
        if items.most is not None and items.most < items.fewest:
            return rules.choice()
        listed = items.listed if items.most is None else min(items.listed, items.most)
        room = None if items.most is None else items.most - listed
        # Each rule is the one before it and a comma, so that an array may end after any of them.
        options: list[list[str]] = [[]] if items.fewest == 0 else []
        before: list[str] = []
        for index in range(listed):
            so_far = rules.choice([*before, self.value(items.schemas(index))])
            if index + 1 >= items.fewest:
                options.append([so_far])
            before = [so_far, self.separator]
        if room != 0:
            rest = self.value(items.schemas(items.listed))
            options.append([*before, rules.separated(rest, self.separator, max(items.fewest - listed, 1), room)])
        return rules.choice(*options)


def json_key(key: str) -> str:
    return literal(f"{spell(key)}: ")


def spellings(scalar: Any) -> list[str]:
    if isinstance(scalar, float) and scalar.is_integer() and abs(scalar) < 2**53:
        return [spell(scalar), spell(int(scalar))]
    return [spell(scalar)]


def spell(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
