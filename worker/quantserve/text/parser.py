"""Sorts an answer's text into reasoning, content and tool calls, as it arrives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from quantserve.text.reader import Reader, Sink, Step, Trimmed
from quantserve.text.stream import StopStrings
from quantserve.text.tools.calls import Call, CallPiece
from quantserve.text.tools.format import THINK_TAGS, ThoughtFormat, ToolFormat, Tools
from quantserve.text.tools.harmony import Channels, Messages
from quantserve.text.tools.search import CallSearch, Enforced


class Thinking(Enum):
    NO = auto()
    MAYBE = auto()  # the model may open a thought
    ALREADY = auto()  # the template has opened it

    @classmethod
    def after(cls, prompt_tail: str, thought_format: ThoughtFormat = THINK_TAGS) -> Thinking:
        tail = prompt_tail.rstrip()
        if tail.endswith(thought_format.openers):
            return cls.ALREADY
        return cls.NO if tail.endswith(thought_format.closers) else cls.MAYBE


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
        *,
        thought_format: ThoughtFormat = THINK_TAGS,
        enforced: Enforced | None = None,
    ) -> None:
        """`stop` is looked for only after the reasoning."""
        self._thought_format = thought_format
        self._is_enforced = enforced is not None
        self._search = CallSearch(tool_format, tools, one_call=one_call, enforced=enforced)
        self._stops = StopStrings(stop)
        self._output = Reader()  # all that the model writes
        self._answer = Reader()  # what follows the reasoning, up to a stop string
        self._parsed = Parsed()
        self._output_steps = self._read_output(thinking)
        self._answer_steps = self._read_answer()
        self._thought_calls: list[Call] = []  # the latest that the reasoning holds
        self._calls_end_thought = False
        self.done = False  # a stop string has come, or the one call that was allowed is whole

    def push(self, text: str, *, last: bool = False, is_cut: bool = False) -> Parsed:
        """`is_cut` says that the last text is not where the model chose to end."""
        self._output.text += text
        self._output.ended = last
        self._output.is_cut = is_cut
        next(self._output_steps, None)
        if last:
            self._answer.text += self._stops.finish()
        self._answer.ended = last or self._stops.stopped
        self._answer.is_cut = is_cut or self._stops.stopped
        next(self._answer_steps, None)
        self.done = self.done or self._stops.stopped
        parsed, self._parsed = self._parsed, Parsed()
        parsed.calls = self._search.calls.take_news()
        return parsed

    @property
    def stops(self) -> StopStrings:
        return self._stops

    def has_whole_call(self) -> bool:
        """A stop string or an early end can cut the latest one short."""
        made = self._search.calls.made
        return bool(made) and made[-1].arguments() is not None

    def _add_content(self, text: str) -> None:
        self._parsed.content += text

    def _add_reasoning(self, text: str) -> None:
        self._parsed.reasoning += text

    def _add_answer(self, text: str) -> None:
        self._answer.text += self._stops.push(text)

    def _add_header(self, text: str) -> None:
        """The model may have written it otherwise, so no stop string is looked for in it."""
        if not self._stops.stopped:
            self._answer.text += self._stops.finish() + text

    def _read_output(self, thinking: Thinking) -> Step[None]:
        reader, marks = self._output, self._thought_format
        is_thinking = thinking is Thinking.ALREADY
        if isinstance(marks, Channels) and thinking is not Thinking.NO:
            reasoning = self._add_answer if marks.stays_in_content else self._add_reasoning
            calls = self._search.calls
            messages = Messages(reader, calls, reasoning=reasoning, answer=self._add_answer, header=self._add_header)
            yield from messages.read(in_thought=is_thinking)
            return
        if thinking is not Thinking.NO and (yield from reader.accept_word(*marks.openers)):
            is_thinking = True
        if is_thinking:
            yield from self._read_reasoning()
        # Models close a thought twice, or one that they never opened.
        while thinking is not Thinking.NO and not self._is_enforced and (yield from reader.accept_word(*marks.closers)):
            yield from reader.skip()
        if thinking is not Thinking.NO and (yield from reader.accept_word(marks.answer_opener)):
            yield from self._read_wrapped_answer()
        yield from reader.rest(self._add_answer)

    def _read_reasoning(self) -> Step[None]:
        reader, marks = self._output, self._thought_format
        yield from reader.skip()
        if marks.stays_in_content:
            self._add_content(f"{marks.openers[0]}\n")
        yield from self._read_thought(Trimmed(self._add_content if marks.stays_in_content else self._add_reasoning))
        closer = yield from reader.accept(*marks.closers)
        if marks.stays_in_content and (closer or self._calls_end_thought):
            self._add_content(f"\n{marks.closers[0]}\n\n")
        yield from reader.skip()

    def _read_thought(self, sink: Sink) -> Step[None]:
        """Up to its closer. A model may go from thinking straight to calling, but it also drafts calls there."""
        reader, closers = self._output, self._thought_format.closers
        marks = [*closers, *self._search.marks_in_thought]
        while (mark := (yield from reader.find(marks, sink))) and mark not in closers:
            start = reader.position
            if calls := (yield from self._search.read_aside(reader)):
                may_search_on = yield from self._keep_calls(calls, start, sink)
            else:
                may_search_on = not self._search.has_read_far(reader)
                reader.hand_over(start + len(mark), sink)
            if not may_search_on:
                marks = list(closers)

    def _keep_calls(self, calls: list[Call], start: int, sink: Sink) -> Step[bool]:
        """False if they were left open and ran past the thought's end. The reader then goes back to `start`."""
        reader = self._output
        written = reader.text[start : reader.position]
        are_admitted = self._search.admits(calls)
        are_whole = are_admitted and all(call.arguments() is not None for call in calls)
        if not are_whole and any(closer in written for closer in self._thought_format.closers):
            reader.position = start
            return False
        if are_admitted and (yield from reader.look_ahead(self._thought_ends_here())):
            self._thought_calls = calls
            self._calls_end_thought = True
        else:
            self._thought_calls = calls if are_whole else []
            sink(written)
        return True

    def _thought_ends_here(self) -> Step[bool]:
        """And no answer follows that writes the calls anew."""
        reader = self._output
        if (yield from reader.accept_word(*self._thought_format.closers)):
            return not (yield from reader.accept_word(*self._search.marks_in_thought))
        return (yield from reader.is_over())

    def _read_wrapped_answer(self) -> Step[None]:
        """Up to the mark that closes it, which is the last text."""
        reader, closer = self._output, self._thought_format.answer_closer
        self._search.leave_grammar()
        yield from reader.skip()
        while (yield from reader.find([closer], self._add_answer)):
            reader.position += len(closer)
            if (yield from reader.is_over()):
                yield from reader.skip()
            else:
                self._add_answer(closer)

    def _read_answer(self) -> Step[None]:
        reader, search = self._answer, self._search
        if not search.calls.tools:
            yield from reader.rest(self._add_content)
            return
        yield from search.read_answer(reader, self._add_content)
        is_silent = not reader.text.strip() and not reader.is_cut
        if not search.calls.made and (self._calls_end_thought or is_silent):
            search.make(self._thought_calls)
        self.done = search.done and (self.has_whole_call() or not reader.ended)
