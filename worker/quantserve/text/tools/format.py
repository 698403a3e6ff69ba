from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from quantserve.text.lark import GrammarError, Rules
from quantserve.text.reader import Reader, Step
from quantserve.text.schema.keywords import Schema
from quantserve.text.schema.shapes import Document, Shape

Tools = Mapping[str, Schema]  # each tool's parameters, by its name


class Calls(Protocol):
    def begin_call(self, name: str) -> None: ...

    def add_arguments(self, text: str) -> None:
        """Add a piece of the latest call's JSON."""


class ToolFormat(Protocol):
    opener: str  # what every call begins with; without one, calls can only begin the answer
    sign: str  # what the chat templates of this family contain

    def render(self, name: str, arguments: Mapping[str, Any]) -> str:
        """A whole call, as the model would write it."""

    def read(self, reader: Reader, tools: Tools, calls: Calls) -> Step[bool]:
        """Read what follows the opener. If that is no call of one of `tools`, report nothing and return False."""

    def grammar(self, rules: Rules, name: str, parameters: Schema) -> str:
        """The rule for what follows the opener in a call of this tool."""


def argument_shapes(parameters: Document) -> list[Shape]:
    """A call's arguments are an object, whatever else the tool's schema admits."""
    shapes = [shape for shape in parameters.shapes(parameters.root) if shape.kind == "object"]
    if not shapes:
        raise GrammarError('a call\'s arguments are an object, but it admits none. Give it "type": "object".')
    return shapes
