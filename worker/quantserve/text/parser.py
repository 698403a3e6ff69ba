"""Sorts an answer's text into reasoning, content and tool calls, as it arrives."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from quantserve.text.reader import Reader, Step, Trimmed
from quantserve.text.stream import StopStrings
from quantserve.text.tools.format import ToolFormat, Tools

THINK, END_THINK = "<think>", "</think>"


class Thinking(Enum):
    NO = auto()
    MAYBE = auto()  # the model may open with <think>
    ALREADY = auto()  # the template has opened it

    @classmethod
    def after(cls, prompt_tail: str) -> Thinking:
        tail = prompt_tail.rstrip()
        return cls.ALREADY if tail.endswith(THINK) else cls.NO if tail.endswith(END_THINK) else cls.MAYBE


@dataclass
class CallPiece:
    index: int
    name: str = ""  # in a call's first piece
    arguments: str = ""


@dataclass
class Parsed:
    content: str = ""
    reasoning: str = ""
    calls: list[CallPiece] = field(default_factory=list)


class AnswerParser:
    def __init__(
        self,
        thinking: Thinking,
        tool_format: ToolFormat,
        tools: Tools,
        one_call: bool = False,
        stop: Sequence[str] = (),
    ) -> None:
        """`stop` is looked for only after the reasoning."""
        self._format = tool_format
        self._tools = tools
        self._one_call = one_call
        self._stops = StopStrings(stop)
        self._output = Reader()  # all that the model writes
        self._reader = Reader()  # what follows the reasoning, up to a stop string
        self._parsed = Parsed()
        self._reasoning_steps = self._read_reasoning(thinking)
        self._answer_steps = self._read_answer()
        self._arguments: list[str] = []  # of the latest call
        self.calls = 0
        self.done = False  # a stop string has come, or the one call that was allowed is whole

    def push(self, text: str, *, last: bool = False) -> Parsed:
        self._output.text += text
        self._output.ended = last
        next(self._reasoning_steps, None)
        if last:
            self._reader.text += self._stops.finish()
        self._reader.ended = last or self._stops.stopped
        next(self._answer_steps, None)
        self.done = self.done or self._stops.stopped
        parsed, self._parsed = self._parsed, Parsed()
        return parsed

    def has_whole_call(self) -> bool:
        """A stop string or an early end can cut the latest one short."""
        try:
            return isinstance(json.loads("".join(self._arguments)), dict)
        except (ValueError, RecursionError):
            return False

    def begin_call(self, name: str) -> None:
        self._arguments = []
        self._parsed.calls.append(CallPiece(self.calls, name))
        self.calls += 1

    def add_arguments(self, text: str) -> None:
        if not self._parsed.calls:
            self._parsed.calls.append(CallPiece(self.calls - 1))
        self._parsed.calls[-1].arguments += text
        self._arguments.append(text)

    def _add_content(self, text: str) -> None:
        self._parsed.content += text

    def _add_reasoning(self, text: str) -> None:
        self._parsed.reasoning += text

    def _add_answer(self, text: str) -> None:
        self._reader.text += self._stops.push(text)

    def _read_reasoning(self, thinking: Thinking) -> Step[None]:
        reader = self._output
        if thinking is Thinking.ALREADY or (thinking is Thinking.MAYBE and (yield from reader.accept_words(THINK))):
            yield from reader.skip()
            yield from reader.until(END_THINK, Trimmed(self._add_reasoning))
            yield from reader.skip()
        yield from reader.rest(self._add_answer)

    def _read_answer(self) -> Step[None]:
        if self._tools:
            yield from self._read_calls()
        else:
            yield from self._reader.rest(self._add_content)

    def _read_calls(self) -> Step[None]:
        reader, opener, content = self._reader, self._format.opener, Trimmed(self._add_content)
        while not opener or (yield from reader.until(opener, content)):
            start = reader.position
            if (yield from self._format.read(reader, self._tools, self)):
                if self._one_call:
                    self.done = True
                    return
                yield from reader.skip(" \t\r\n;")
                continue
            reader.position = start
            content(opener)
            if not opener:
                yield from reader.rest(content)
                break
        if not self.calls:
            self._add_content(content.held)
