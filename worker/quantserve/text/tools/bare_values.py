"""Reads a value that stands without quotes, as in a call made of tags. Only the schema tells "1" from 1."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Sequence
from typing import Any

from quantserve.text.lark import GrammarError
from quantserve.text.schema.containers import Properties
from quantserve.text.schema.keywords import Schema
from quantserve.text.schema.numbers import wants_integer
from quantserve.text.schema.shapes import Document, Shape, identity, kind_of
from quantserve.text.schema.validator import Validator

# Qwen's templates print these as Python does, so its models write them so.
PYTHON_WORDS = {"None": "null", "True": "true", "False": "false"}
_SHOUTED_WORDS = {"NONE": "null", "NULL": "null", "Null": "null", "TRUE": "true", "FALSE": "false"}
_LEADING_ZEROS = re.compile(r"\A0+(?=\d+\Z)")  # as in the month 07
_PYTHON_MARKS = PYTHON_WORDS | _SHOUTED_WORDS | {"(": "[", ")": "]", ",": "", "+": "", ".": "0."}
_PYTHON_STRING = r"""'(?:\\.|[^'\\])*+'?|"(?:\\.|[^"\\])*+"?"""
_LOOSE_MARK = r",(?=\s*+[\])}])|(?<![\w.])[+.](?=\.?\d)"  # as in [1,], +1 and .5
_PYTHON_TOKEN = re.compile(rf"{_PYTHON_STRING}|\w+|[()]|{_LOOSE_MARK}", re.DOTALL)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_IMPLIED_KINDS = {"properties": "object", "items": "array"}
# A tool that is not strict may have any schema, or none that is valid.
_UNDECIDED = (GrammarError, RecursionError)


def bare_shapes(document: Document, schemas: Sequence[Any]) -> list[Shape]:
    """With no `type`, a schema that has properties admits any text too. But its author means an object."""

    def is_meant(shape: Shape) -> bool:
        keywords = {keyword for part in shape.parts for keyword in part}
        implied = {kind for keyword, kind in _IMPLIED_KINDS.items() if keyword in keywords}
        return not implied or shape.kind in implied or not keywords.isdisjoint({"type", "const", "enum"})

    return list(filter(is_meant, document.shapes(*schemas)))


def object_shapes(shapes: Sequence[Shape]) -> list[Shape]:
    """Those of objects, with each constant written out as properties, since each has a tag of its own."""
    found = []
    for shape in shapes:
        if shape.kind == "object" and shape.constants is None:
            found.append(shape)
        elif shape.kind == "object" and shape.constants:
            for constant in shape.constants.values():
                properties = {key: {"const": value} for key, value in constant.items()}
                part = {"properties": properties, "required": list(constant), "additionalProperties": False}
                found.append(Shape("object", (*shape.parts, part), shape.rivals))
    return found


class BareValues:
    """The arguments of one call."""

    def __init__(self, parameters: Schema) -> None:
        self._document = Document(parameters)
        self._validator = Validator(self._document)
        self._objects = self._object_shapes()

    def kinds(self, key: str) -> set[str]:
        return {shape.kind for choice in self._choices(key) for shape in choice}

    def is_listed(self, key: str) -> bool:
        return any(key in properties.listed for _, properties in self._objects)

    def depends_on_others(self, key: str) -> bool:
        """Whether the parameters are a union whose options disagree on how to read this one."""
        return len(self._choices(key)) > 1 and "string" in self.kinds(key) and len(self.kinds(key)) > 1

    def as_json(self, key: str, text: str) -> str:
        return self._as_json(text, [shape for choice in self._choices(key) for shape in choice])

    def all_as_json(self, texts: Sequence[tuple[str, str]]) -> list[str]:
        """The reading under the first option that the whole call fits."""
        for shape, properties in self._objects:
            spelled = [self._as_json(text, self._shapes(properties, key)) for key, text in texts]
            arguments = {key: json.loads(value) for (key, _), value in zip(texts, spelled, strict=True)}
            if self._fits(arguments, [shape]):
                return spelled
        return [self.as_json(key, text) for key, text in texts]

    def _object_shapes(self) -> list[tuple[Shape, Properties]]:
        root = self._document.root
        for schema in (root, {"properties": root.get("properties")}):
            try:
                shapes = object_shapes(self._document.shapes(schema))
                if shapes:
                    return [(shape, Properties(shape.parts, self._document.regexes)) for shape in shapes]
            except _UNDECIDED:
                continue
        return []

    def _choices(self, key: str) -> list[list[Shape]]:
        """A parameter's shapes under each option of the parameters. One that the schema rules out can be anything."""
        found = [self._shapes(properties, key) for _, properties in self._objects]
        distinct = {tuple(shapes): shapes for shapes in found if shapes}
        return list(distinct.values()) or [self._document.shapes()]

    def _shapes(self, properties: Properties, key: str) -> list[Shape]:
        schemas = []
        try:
            schemas = properties.schemas(key)
            return bare_shapes(self._document, schemas)
        except _UNDECIDED:
            is_string = any(isinstance(each, dict) and each.get("type") == "string" for each in schemas)
            return [Shape("string")] if is_string else self._document.shapes()

    def _as_json(self, text: str, shapes: list[Shape]) -> str:
        """Numbers keep the digits that the model wrote, and strings their white space."""
        as_string = json.dumps(text, ensure_ascii=False)
        kinds = {shape.kind for shape in shapes}
        is_listed = any(identity(text) in (shape.constants or ()) for shape in shapes)
        if "string" in kinds and text == text.strip():
            exact = text if is_listed else PYTHON_WORDS.get(text, text)
            for value in _values_but_strings(exact):
                # JSON Schema counts 1.0 as an integer, but beside a string it is more likely a version.
                others = [shape for shape in shapes if not (isinstance(value, float) and wants_integer(shape.parts))]
                if self._fits(value, others):
                    return exact
        if self._fits(text, shapes):
            return as_string
        # It is no string that the schema admits, so the spelling may be loose.
        python = _from_python(_LEADING_ZEROS.sub("", text.strip()))
        spellings = [text.strip(), python, f"[{python}]"] if "," in python else [text.strip(), python]
        readings = [(spelling, value) for spelling in spellings for value in _values_but_strings(spelling)]
        for spelling, value in readings:
            if self._fits(value, shapes):
                return spelling
        for spelling, value in readings:
            if kind_of(value) in kinds and "string" not in kinds:
                return spelling
        # It breaks the schema, and the client should see what the model wrote.
        if "string" not in kinds and _values_but_strings(text.strip()):
            return text.strip()
        return as_string

    def _fits(self, value: Any, shapes: list[Shape]) -> bool:
        for shape in shapes:
            try:
                if self._validator.fits(value, shape):
                    return True
            except _UNDECIDED:
                return True  # it has the right type, at least
        return False


def _values_but_strings(text: str) -> list[Any]:
    """The value, if `text` is JSON. A bare string's quotes are part of it."""
    try:
        value = json.loads(text, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return []
    return [] if isinstance(value, str) else [value]


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def _as_python_reads_it(escape: re.Match[str]) -> str:
    """Python keeps the backslash of an escape that it does not know, and would log a warning."""
    return escape[0] if escape[1] in "\n\\'\"abfnrtv01234567xuUN" else "\\" + escape[0]


def _from_python(text: str) -> str:
    """Token by token, so that no number is rounded and no key is lost."""

    def translate(token: re.Match[str]) -> str:
        if token[0][0] not in "'\"":
            return _PYTHON_MARKS.get(token[0], token[0])
        try:
            return json.dumps(ast.literal_eval(_ESCAPE.sub(_as_python_reads_it, token[0])))
        except (ValueError, SyntaxError):
            return token[0]

    return _PYTHON_TOKEN.sub(translate, text)
