"""Keeps a shape clear of the other options of its oneOf, and of its `not`. A grammar can only say what is allowed."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from quantserve.text.lark import GrammarError
from quantserve.text.schema.containers import Items, Properties
from quantserve.text.schema.numbers import Numbers
from quantserve.text.schema.shapes import Document, Shape, merged
from quantserve.text.schema.strings import Strings
from quantserve.text.schema.validator import Validator

_DEPTH = 3  # how far below the value a difference is looked for
_SAYING_NOTHING = {"type", "title", "description", "$comment", "default", "examples", "$ref", "anyOf", "allOf"}


def without_rivals(document: Document, shape: Shape) -> list[Shape]:
    """Shapes with no rivals that hold the same values, or those of them that are sure to fit no rival."""
    found = [replace(shape, rivals=())]
    for schema in shape.rivals:
        for rival in document.shapes(schema):
            if rival.kind == shape.kind:
                found = [narrower for each in found for narrower in _apart(document, each, rival)]
    return found


def _apart(document: Document, shape: Shape, rival: Shape) -> list[Shape]:
    if _is_empty(document, merged(shape, rival), _DEPTH):
        return [shape]
    if _holds_whole_kind(rival):
        return []
    if shape.kind == "object":
        own, theirs = (Properties(each.parts, document.regexes) for each in (shape, rival))
        # pydantic does not require a union's tag if it has a default.
        for key in own.listed:
            if key in theirs.listed and _are_other_constants(document, own.schemas(key), theirs.schemas(key)):
                return [replace(shape, parts=(*shape.parts, {"required": [key]}))]
        optional = [key for key in theirs.required if key not in own.required]
        unlisted = [key for key in optional if key not in own.listed]
        if optional:  # it cannot fit the rival without one of these
            return [
                replace(shape, parts=(*shape.parts, {"properties": {key: False}})) for key in unlisted[:1] or optional
            ]
        if _holds_whole_kind(rival, "required"):
            return []
    raise GrammarError(
        f"a value of type {shape.kind} may fit two options of a oneOf, or fit a `not`. "
        "Use anyOf, or give each option a required property with a const of its own."
    )


def _are_other_constants(document: Document, own: list[Any], theirs: list[Any]) -> bool:
    for shapes in (document.shapes(*own), document.shapes(*theirs)):
        if not shapes or any(shape.constants is None for shape in shapes):
            return False
    return not document.shapes(*own, *theirs)


def _holds_whole_kind(shape: Shape, *besides: str) -> bool:
    if shape.rivals or shape.constants is not None:
        return False
    if shape.kind == "number" and not Numbers(shape.parts).admits(0.5):
        return False
    return all(part.keys() <= {*_SAYING_NOTHING, *besides} for part in shape.parts)


def _is_empty(document: Document, shape: Shape, depth: int) -> bool:
    """True only where that is sure."""
    document.spend(1)
    if shape.constants is not None:
        return not Validator(document).constants(shape)
    if shape.kind == "number":
        return Numbers(shape.parts).is_empty()
    if shape.kind == "string":
        return Strings(shape.parts, document.regexes).is_empty()
    container: Items | Properties
    if shape.kind == "array":
        container = items = Items(shape.parts)
        needed = (items.schemas(index) for index in range(min(items.fewest, items.listed + 1)))
    else:
        container = properties = Properties(shape.parts, document.regexes)
        needed = (properties.schemas(key) for key in properties.required)
    if container.most is not None and container.most < container.fewest:
        return True
    return depth > 0 and any(
        all(_is_empty(document, each, depth - 1) for each in document.shapes(*schemas)) for schemas in needed
    )
