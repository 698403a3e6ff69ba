"""What a family's file says about its markup."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from quantserve.text.lark import GrammarError, Rules, literal
from quantserve.text.reader import Reader, Step
from quantserve.text.schema.keywords import Schema
from quantserve.text.schema.shapes import Document, Shape
from quantserve.text.tools.calls import Calls

Tools = Mapping[str, Schema]  # each tool's parameters, by its name
Message = dict[str, Any]
Arguments = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True, eq=False)
class ToolFormat(ABC):
    """A turn's calls are `opener`, `before`, the calls with a `separator` between them, `after` and `closer`."""

    signs: tuple[str, ...]  # the family's chat templates contain all of these
    opener: str = ""  # a grammar enforces the calls that follow it; with none, those that begin the answer
    other_openers: tuple[str, ...] = ()  # as good as `opener`
    before: str = ""
    separator: str
    after: str = ""
    closer: str = ""
    inner_marks: tuple[str, ...] = ()  # others that a vocabulary may have as special tokens
    # What else the family's models begin a call with, each with what ends it or "".
    wrappers: Mapping[str, str] = field(default_factory=dict)
    heads: tuple[str, ...] = ()  # a call's own first text, by which it is found if its opener is missing
    end_marks: tuple[str, ...] = ()  # tokens that end a turn, which a checkpoint's list of end tokens may lack

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener, *self.other_openers) if self.opener else ()

    @property
    def marks(self) -> tuple[str, ...]:
        return tuple(filter(None, [*self.openers, self.closer, *self.inner_marks]))

    @property
    def boundaries(self) -> tuple[str, ...]:
        """What tells that a call is over, though it was left open."""
        return tuple(filter(None, [*self.openers, self.closer, *self.wrappers, *self.wrappers.values()]))

    def render(self, name: str, arguments: Arguments) -> str:
        return self.render_all([(name, arguments)])

    def render_all(self, calls: Sequence[tuple[str, Arguments]]) -> str:
        """As the model would write them."""
        written = self.separator.join(self.write(name, arguments) for name, arguments in calls)
        return self.opener + self.before + written + self.after + self.closer

    def after_opener(self, rules: Rules, call: str, most: int | None) -> str:
        """The rule for the rest of a turn's calls, given that for one."""
        calls = rules.separated(call, self.separator and literal(self.separator), 1, most)
        ending = self.after + self.closer
        return rules.choice([self.before and literal(self.before), calls, ending and literal(ending)])

    def prepare_history(self, messages: list[Message]) -> list[Message]:
        """Meet what the family's templates demand of calls and results."""
        return messages

    def place_tools(self, messages: list[Message], tools: list[Message]) -> list[Message]:
        """For templates that look for the tools in a message."""
        return messages

    def mend_prompt(self, prompt: str) -> str:
        """Correct what the family's templates make of a prepared history."""
        return prompt

    def call_id(self, name: str, index: int, earlier_ids: Sequence[str]) -> str:
        """The id of a turn's call, if the family has a form for it. `earlier_ids` are the conversation's."""
        return ""

    @abstractmethod
    def write(self, name: str, arguments: Arguments) -> str:
        """One call, without what stands around it."""

    @abstractmethod
    def grammar(self, rules: Rules, name: str, parameters: Schema) -> str:
        """The rule for what `write` gives for this tool."""

    def read(self, reader: Reader, calls: Calls) -> Step[bool]:
        """Read one call in a form of the family's own, or begin none and return False. JSON is tried next."""
        yield from ()
        return False


@dataclass(frozen=True, kw_only=True)
class ThoughtFormat:
    """How reasoning is marked. Of several spellings, the first is the usual one."""

    signs: tuple[str, ...]
    openers: tuple[str, ...]
    closers: tuple[str, ...]
    before: str = ""  # the white space that the family writes around a thought, and a grammar asks for
    after: str = ""
    answer_opener: str = ""
    answer_closer: str = ""
    inner_marks: tuple[str, ...] = ()  # others that a vocabulary may have as special tokens
    efforts: tuple[str, ...] = ()  # the levels that the family knows, if its templates take any word for one
    is_prose: bool = False  # so an ordinary answer may begin like a thought
    stays_in_content: bool = False

    @property
    def marks(self) -> tuple[str, ...]:
        around_answer = filter(None, [self.answer_opener, self.answer_closer])
        return (*self.openers, *self.closers, *around_answer, *self.inner_marks)


THINK_TAGS = ThoughtFormat(signs=("<think>",), openers=("<think>",), closers=("</think>",), after="\n\n")


def argument_shapes(parameters: Document) -> list[Shape]:
    """A call's arguments are an object, whatever else the tool's schema admits."""
    shapes = [shape for shape in parameters.shapes(parameters.root) if shape.kind == "object"]
    if not shapes:
        raise GrammarError('a call\'s arguments are an object, but it admits none. Give it "type": "object".')
    return shapes
