"""Finds the calls in a model's text, wherever and however it begins them."""

from __future__ import annotations

from dataclasses import dataclass

from quantserve.text.reader import Reader, Sink, Step, Trimmed
from quantserve.text.tools.calls import Call, Calls
from quantserve.text.tools.format import ToolFormat, Tools
from quantserve.text.tools.json_call import JsonCall
from quantserve.text.tools.loose_json import read_json

# JSON stands in these in ordinary answers too, so they are no marks.
_FENCES = ("```json", "```xml", "```tool_call", "```tool_code", "```")  # Gemma 3 is given to the two for tools
_BRACKETS = dict.fromkeys(_FENCES, "```") | {"[": "]"}
_STRAYS = (",", ";", "}")
_MOST_OPENERS = 4
_MOST_READ_TWICE = 1024  # characters
_LONGEST_HEAD = 256  # characters from a call's opener to its arguments


@dataclass(frozen=True)
class Enforced:
    """What a request's grammar holds the model to."""

    tools: Tools
    answer: bool = False  # the answer has a format too, so it is either calls or content


class CallSearch:
    """A grammar holds only for calls that begin as it expects. Any other counts if it turns out to fit its schema."""

    def __init__(self, tool_format: ToolFormat, tools: Tools, *, one_call: bool, enforced: Enforced | None) -> None:
        self.calls = Calls(tools, is_exact=enforced is not None)
        self._format = tool_format
        self._one_call = one_call
        self._enforced = enforced
        self._wrappers = dict.fromkeys(tool_format.openers, tool_format.closer) | dict(tool_format.wrappers)
        self._marks = [*self._wrappers, *tool_format.heads]
        self._is_in_step = True  # with the grammar
        self._reached = 0  # where the latest attempt found that it read no call

    @property
    def done(self) -> bool:
        return self._one_call and bool(self.calls.made)

    @property
    def marks_in_thought(self) -> list[str]:
        if not self.calls.tools:
            return []
        if self._enforced is None:
            return self._marks
        return [] if self._enforced.answer else list(self._format.openers)

    def read_answer(self, reader: Reader, sink: Sink) -> Step[None]:
        """Hand over all that is no call."""
        if self._enforced is not None and self._enforced.answer:
            if not (yield from self._read_instead_of_answer(reader, self._enforced.tools)):
                yield from reader.rest(sink)
            return
        content = Trimmed(sink)
        openers = self._format.openers
        # Where calls have a mark, JSON is one only at the start. In the middle of an answer it is only shown.
        first = yield from reader.look_ahead(reader.accept_word(*openers, *_BRACKETS, "{"))
        if first and first not in openers:
            yield from self._read(reader, content, is_held_to_grammar=first == "{" and not openers)
        marks = self._marks if openers else [*self._marks, *_BRACKETS, "{"]
        while not self.done and (mark := (yield from reader.find(marks, content))):
            if not (yield from self._read(reader, content, is_held_to_grammar=mark in openers)):
                yield from self._pass_over(reader, mark, content)
        if not self.calls.made:
            sink(content.held)

    def read_aside(self, reader: Reader) -> Step[list[Call]]:
        """The calls that come next, which are not made yet. With none, nothing is passed."""
        aside = Calls(self.calls.tools, is_exact=self.calls.is_exact)
        if (yield from self._read_run(reader, aside, one_call=False)):
            self.leave_grammar()
        return aside.made

    def admits(self, calls: list[Call]) -> bool:
        return self._enforced is None or all(call.fits(self._enforced.tools[call.name]) for call in calls)

    def has_read_far(self, reader: Reader) -> bool:
        """In vain. If that text were searched again, a model that repeats itself would take quadratic time."""
        return self._reached - reader.position > _MOST_READ_TWICE

    def leave_grammar(self) -> None:
        """Markup was read that is only text to the grammar. From here on the two may not agree on where calls begin."""
        self._is_in_step = False

    def make(self, calls: list[Call]) -> None:
        for call in calls:
            if not self.done:
                self.calls.add(call)

    def _read_instead_of_answer(self, reader: Reader, enforced: Tools) -> Step[bool]:
        """A JSON answer may quote a call, or begin as a bare one does."""
        if self._format.opener:
            is_call = bool((yield from reader.look_ahead(reader.accept_word(*self._format.openers))))
        else:
            is_call = yield from reader.look_ahead(self._is_bare_call(reader, enforced))
        return is_call and (yield from self._read_run(reader, self.calls, one_call=self._one_call))

    def _is_bare_call(self, reader: Reader, enforced: Tools) -> Step[bool]:
        heads = {self._format.write(name, {}).removesuffix("{}}"): name for name in enforced}
        name = heads.get((yield from reader.accept(*heads)))
        if name is None:
            return False
        call = Call(name, [(yield from read_json(reader, ())) or ""])
        return bool((yield from reader.accept("}"))) and call.fits(enforced[name])

    def _read(self, reader: Reader, content: Sink, *, is_held_to_grammar: bool) -> Step[bool]:
        """Returns whether anything was passed."""
        if self._enforced is None or (is_held_to_grammar and self._is_in_step):
            return (yield from self._read_run(reader, self.calls, one_call=self._one_call))
        start = reader.position
        calls = yield from self.read_aside(reader)
        if self.admits(calls):
            self.make(calls)
        else:
            content(reader.text[start : reader.position])
        return bool(calls)

    def _pass_over(self, reader: Reader, mark: str, content: Sink) -> Step[None]:
        if self.has_read_far(reader):
            self.leave_grammar()
            reader.hand_over(self._reached, content)
        elif mark == "{":
            yield from _pass_object(reader, content)  # one that is no call holds none either
        else:
            reader.hand_over(reader.position + len(mark), content)

    def _read_run(self, reader: Reader, calls: Calls, *, one_call: bool) -> Step[bool]:
        """Calls that follow each other, and what stands around them. If none comes next, nothing is passed."""
        closers = [self._format.closer] if self._format.closer else []
        is_marked = has_read = False
        while True:
            start = reader.position
            is_marked = (yield from self._pass_openers(reader, closers)) or is_marked
            head = yield from reader.look_ahead(reader.accept("{", *self._format.heads))
            is_begun = is_marked and (reader.position > start or head)
            reader.has_run_out = False
            if not (yield from self._read_call(reader, calls, is_marked=is_marked)):
                if is_begun and calls is self.calls and _is_cut_head(reader, start):
                    reader.position = len(reader.text)
                    return True
                self._reached, reader.position = reader.position, start
                return has_read
            has_read = True
            if one_call:
                yield from reader.accept_word(*closers)
                return True
            while closer := (yield from reader.accept_word(*closers, *_STRAYS)):
                if closer == "```":  # the next one opens a block
                    closers.remove(closer)
            yield from reader.skip()

    def _pass_openers(self, reader: Reader, closers: list[str]) -> Step[bool]:
        """Returns whether a mark was among them."""
        pairs = self._wrappers | _BRACKETS
        is_marked = False
        for _ in range(_MOST_OPENERS):
            opener = yield from reader.accept_word(*pairs)
            if not opener:
                break
            is_marked = is_marked or opener in self._format.openers
            if pairs[opener] and pairs[opener] not in closers:
                closers.append(pairs[opener])
        return is_marked

    def _read_call(self, reader: Reader, calls: Calls, *, is_marked: bool) -> Step[bool]:
        start = reader.position
        if (yield from self._format.read(reader, calls)):
            return True
        reader.position = start
        return (yield from JsonCall(reader, calls, self._format.boundaries, is_marked=is_marked).read())


def _is_cut_head(reader: Reader, start: int) -> bool:
    """A call that was cut short before its tool was known is no call, and its marks are no content."""
    return reader.has_run_out and reader.is_cut and len(reader.text) - start <= _LONGEST_HEAD


def _pass_object(reader: Reader, sink: Sink) -> Step[None]:
    """Hand over the object that comes next as it is written, up to the brace that closes it."""
    depth, in_string, escaped = 0, False, False
    while character := (yield from reader.peek()):
        reader.hand_over(reader.position + 1, sink)
        if in_string:
            in_string, escaped = escaped or character != '"', not escaped and character == "\\"
            continue
        in_string = character == '"'
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return
