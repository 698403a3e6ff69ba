"""Multiplies out a schema's unions and references, into a choice among shapes of one type each."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from quantserve.text.lark import GrammarError
from quantserve.text.schema.keywords import Schema, invalid, names, values
from quantserve.text.schema.references import References
from quantserve.text.schema.regexes import Regexes

KINDS = ("null", "boolean", "number", "string", "array", "object")  # an integer is a number
MAX_STEPS = 500_000

_KIND_OF = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string", list: "array"}
_UNSUPPORTED = ("if", "$dynamicRef", "$recursiveRef")
_UNSUPPORTED_BY_KIND = {"array": ("uniqueItems", "contains", "unevaluatedItems"), "object": ("unevaluatedProperties",)}


@dataclass(frozen=True, eq=False)
class Shape:
    """Values of one kind that fit every part and no rival. A part's own unions and references are already followed."""

    kind: str
    parts: tuple[Schema, ...] = ()
    rivals: tuple[Any, ...] = ()  # the other options of a oneOf, and what a `not` holds
    constants: dict[Hashable, Any] | None = None  # the only candidates, by their `identity`

    def check_supported(self) -> None:
        for part in self.parts:
            for keyword in (*_UNSUPPORTED, *_UNSUPPORTED_BY_KIND.get(self.kind, ())):
                if keyword in part and not _is_idle(keyword, part):
                    raise GrammarError(f"{keyword} is not supported. Leave it out, and check it on the answer.")


_ANYTHING = [
    Shape("null", constants={("null", None): None}),
    Shape("boolean", constants={("boolean", True): True, ("boolean", False): False}),
    *(Shape(kind) for kind in KINDS[2:]),
]


@dataclass
class Document:
    """A schema, and what has been worked out about it."""

    root: Schema
    regexes: Regexes = field(default_factory=Regexes)

    def __post_init__(self) -> None:
        # Each entry holds on to its subschemas, so that their ids are not used again.
        self._known: dict[tuple[int, ...], tuple[Sequence[Any], list[Shape]]] = {}
        self._expanding: set[int] = set()
        self._steps = 0

    def shapes(self, *schemas: Any) -> list[Shape]:
        """The values that fit all these subschemas."""
        distinct = {id(schema): schema for schema in schemas if schema is not True}
        key = tuple(distinct)
        if key not in self._known:
            found = _ANYTHING
            for schema in distinct.values():
                found = self._expand(schema) if len(key) == 1 else self._both(found, self.shapes(schema))
            self._known[key] = (schemas, found)
        return self._known[key][1]

    def spend(self, steps: int) -> None:
        """A few lines of unions can multiply out to billions of shapes."""
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise GrammarError(
                f"its anyOf, oneOf, allOf and dependencies combine in over {MAX_STEPS:,} ways. Use fewer of them."
            )

    @cached_property
    def _references(self) -> References:
        return References(self.root)

    def _expand(self, schema: Any) -> list[Shape]:
        if schema is False:
            return []
        if not isinstance(schema, dict):
            raise invalid("a subschema", schema, "an object or a boolean")
        if id(schema) in self._expanding:
            raise GrammarError("a $ref leads back to itself with no object or array between. Break the loop.")
        self._expanding.add(id(schema))
        try:
            # Some clients write each keyword that they do not use as null.
            part = {keyword: value for keyword, value in schema.items() if value is not None or keyword == "const"}
            kinds = _kinds(part)
            own = [replace(shape, parts=(part,)) for shape in _ANYTHING if shape.kind in kinds]
            # Properties come in the order in which they are written, also through a $ref or a union.
            keywords = list(part)
            cut = keywords.index("properties") if "properties" in part else 0
            for keyword in keywords[cut:]:
                for choice in self._choices(schema, keyword):
                    own = self._both(own, choice)
            for keyword in reversed(keywords[:cut]):
                for choice in reversed(list(self._choices(schema, keyword))):
                    own = self._both(choice, own)
            return own
        finally:
            self._expanding.remove(id(schema))

    def _choices(self, schema: Schema, keyword: str) -> Iterator[list[Shape]]:
        """What a keyword demands of the value as a whole: one shape from each of these lists."""
        value = schema[keyword]
        if keyword in ("enum", "allOf", "anyOf", "oneOf"):
            values([schema], keyword, list)
        match keyword:
            case "const":
                yield _constant_shapes([value])
            case "enum":
                yield _constant_shapes(value)
            case "$ref":
                values([schema], keyword, str)
                yield self.shapes(self._references.follow(schema))
            case "allOf":
                yield from map(self.shapes, value)
            case "anyOf":
                yield [shape for option in value for shape in self.shapes(option)]
            case "oneOf":
                yield self._one_of(value)
            case "not":
                yield [replace(shape, rivals=(value,)) for shape in _ANYTHING]
            case "dependentRequired" | "dependentSchemas" | "dependencies":
                values([schema], keyword, dict)
                for name, needed in value.items():
                    yield self._dependency(keyword, name, needed)

    def _one_of(self, options: list[Any]) -> list[Shape]:
        expanded = [self.shapes(option) for option in options]
        # An option of constants can only clash with those that list the same ones, or that list none.
        unlisted = set()
        listing: dict[Hashable, set[int]] = {}
        for index, shapes in enumerate(expanded):
            for shape in shapes:
                if shape.constants is None:
                    unlisted.add(index)
                for constant in shape.constants or ():
                    listing.setdefault(constant, set()).add(index)
        found = []
        for index, shapes in enumerate(expanded):
            for shape in shapes:
                if shape.constants is None:
                    clashing = set(range(len(options)))
                else:
                    clashing = unlisted.union(*(listing[constant] for constant in shape.constants))
                self.spend(len(clashing))
                rivals = [options[other] for other in sorted(clashing) if other != index]
                found.append(replace(shape, rivals=(*shape.rivals, *rivals)))
        return found

    def _dependency(self, keyword: str, name: str, needed: Any) -> list[Shape]:
        if keyword == "dependentRequired" or isinstance(needed, list):
            needed = {"required": names(keyword, needed)}
        absent = self.shapes({"not": {"type": "object", "required": [name]}})
        return [*absent, *self.shapes({"type": "object", "required": [name]}, needed)]

    def _both(self, firsts: list[Shape], seconds: list[Shape]) -> list[Shape]:
        self.spend(len(firsts) * len(seconds))
        pairs = ((first, second) for first in firsts for second in seconds if first.kind == second.kind)
        found = [merged(first, second) for first, second in pairs]
        self.spend(sum(len(shape.parts) for shape in found))
        return [shape for shape in found if shape.constants != {}]


def merged(first: Shape, second: Shape) -> Shape:
    """The values that fit two shapes of one kind."""
    if first.constants is None:
        constants = second.constants
    elif second.constants is None:
        constants = first.constants
    else:
        fewer, more = sorted([first.constants, second.constants], key=len)
        constants = {key: value for key, value in fewer.items() if key in more}
    parts = {id(part): part for part in first.parts + second.parts}
    rivals = {id(rival): rival for rival in first.rivals + second.rivals}
    return Shape(first.kind, tuple(parts.values()), tuple(rivals.values()), constants)


def kind_of(value: Any) -> str:
    return _KIND_OF.get(type(value), "object")


def identity(value: Any) -> Hashable:
    """Equal for values that JSON Schema calls equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, list):
        return ("array", tuple(map(identity, value)))
    if isinstance(value, dict):
        return ("object", frozenset((key, identity(each)) for key, each in value.items()))
    return (kind_of(value), value)


def _constant_shapes(constants: list[Any]) -> list[Shape]:
    by_kind: dict[str, dict[Hashable, Any]] = {}
    for value in constants:
        by_kind.setdefault(kind_of(value), {})[identity(value)] = value
    return [Shape(kind, constants=each) for kind, each in by_kind.items()]


def _kinds(schema: Schema) -> set[str]:
    stated = schema.get("type", list(KINDS))
    types = stated if isinstance(stated, list) else [stated]
    if not all(each in (*KINDS, "integer") for each in types):
        raise invalid("type", stated, f"one or more of {', '.join(KINDS)} and integer")
    return {"number" if each == "integer" else each for each in types}


def _is_idle(keyword: str, part: Schema) -> bool:
    """Libraries write some keywords in a way that forbids nothing."""
    if keyword == "if":
        return "then" not in part and "else" not in part
    if keyword == "uniqueItems":
        return part[keyword] is False or part.get("maxItems") in (0, 1)
    return keyword.startswith("unevaluated") and part[keyword] in (True, {})
