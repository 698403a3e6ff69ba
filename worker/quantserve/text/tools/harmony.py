"""gpt-oss: a turn is several messages. Each one's header says whether it is a thought, a remark, a call or the answer.

    <|channel|>analysis<|message|>THOUGHT<|end|>
    <|start|>assistant<|channel|>commentary<|message|>PREAMBLE<|end|>
    <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}<|call|>

or, in place of the last two, `<|start|>assistant<|channel|>final<|message|>ANSWER<|return|>`.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from quantserve.text.lark import ANY_TEXT, Option, Rules, all_of, literal, without
from quantserve.text.reader import Reader, Sink, Step
from quantserve.text.tools.calls import Calls
from quantserve.text.tools.format import Message, ThoughtFormat
from quantserve.text.tools.headed_call import HeadedFormat
from quantserve.text.tools.loose_json import LooseJson
from quantserve.text.tools.prompt import one_call_a_turn, text_before_calls

_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
FRAMING = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END)

_CHANNELS = ("analysis", "commentary", "final")
_THOUGHT, _PREAMBLE, _FINAL = (_CHANNEL + channel + _MESSAGE for channel in _CHANNELS)
_ASSISTANT = f"{_START}assistant"
_NEXT = _END + _ASSISTANT
_TO = "to="
_AS_JSON = f" {_CONSTRAIN}json{_MESSAGE}"
_OPENER = f"{_CHANNEL}commentary {_TO}functions."
_SIGNS = (_CHANNEL, _MESSAGE, "analysis")
_WORD = re.compile(r"[^\s<{]*")


class _Harmony(HeadedFormat):
    """A call under its usual header, which `Messages` gives to every call."""

    def read_head(self, reader: Reader, calls: Calls) -> Step[str | None]:
        name = yield from calls.read_name(reader)
        yield from reader.accept_words(_CONSTRAIN)
        yield from reader.accept_words("json")
        return name if (yield from reader.accept_words(_MESSAGE)) else None

    def prepare_history(self, messages: list[Message]) -> list[Message]:
        """The template shows one call of a message, and what precedes a call only until an answer has followed."""
        turns = one_call_a_turn(messages)
        answers = [
            place for place, turn in enumerate(turns) if turn["role"] == "assistant" and "tool_calls" not in turn
        ]
        answered = max(answers, default=0)
        return [*text_before_calls(turns[:answered]), *map(_with_preamble, turns[answered:])]


def _with_preamble(message: Message) -> Message:
    """The template has one place for text before a call, and refuses a thought and a preamble together."""
    thought, content = message.get("reasoning_content"), message["content"]
    if not (thought and content and isinstance(content, str) and message.get("tool_calls")):
        return message
    others = {key: value for key, value in message.items() if key != "reasoning_content"}
    return {**others, "content": thought + _NEXT + _PREAMBLE + content}


@dataclass(frozen=True, kw_only=True)
class Channels(ThoughtFormat):
    def turn_rule(self, rules: Rules, answer: str, *, in_thought: bool, calls: str = "", is_free: bool = False) -> str:
        """A thought or none, and then `answer` or `calls`. Where the answer is free, a preamble may come between."""
        text = all_of([ANY_TEXT, *map(without, (_START, _CHANNEL, _END))])
        body = [rules.lexeme(f"{text} {literal(_END)}"), literal(_ASSISTANT)]
        endings: list[Option] = [[literal(_OPENER), calls]] if calls else []
        if is_free:
            endings += [[literal(_FINAL)], [literal(_FINAL), rules.lexeme(text)]]
            endings.append([literal(_PREAMBLE), *body, rules.choice(*endings)])
        else:
            endings.append([rules.one_of([_FINAL, f"{_CHANNEL}final{_AS_JSON}"]), answer])
        ending = rules.choice(*endings)
        if in_thought:
            return rules.choice([*body, ending])
        if self.stays_in_content and not is_free:
            return ending  # a thought would break the content's format
        return rules.choice([ending], [literal(_THOUGHT), *body, ending])


@dataclass(kw_only=True)
class _Header:
    channel: str = ""
    recipient: str = ""


class Messages:
    """Reads a turn. Thoughts go to one sink, and preambles, calls and the answer to the other."""

    def __init__(self, reader: Reader, calls: Calls, *, reasoning: Sink, answer: Sink, header: Sink) -> None:
        """`header` adds a call's header to the answer."""
        self._reader = reader
        self._calls = calls
        self._header = header
        self._reasoning = _Paragraphs(reasoning)
        self._answer = self._reasoning if answer == reasoning else _Paragraphs(answer)

    def read(self, *, in_thought: bool) -> Step[None]:
        reader = self._reader
        if in_thought:
            yield from self._read_text(self._reasoning)
        while (yield from reader.peek()):
            header = yield from self._read_header()
            if name := self._calls.find_tool(header.recipient):
                yield from self._read_call(name)
            elif header.channel == "final" and self._calls.is_exact:
                yield from reader.rest(self._answer)  # a grammar lets its strings quote any mark
            else:
                sink = self._reasoning if header.channel == "analysis" else self._answer
                if header.recipient and header.channel != "final":  # a call of a tool that is not offered
                    sink(f"{_TO}{header.recipient} ")
                yield from self._read_text(sink)

    def _read_header(self) -> Step[_Header]:
        """The recipient follows the role or the channel. Models also repeat a part, or leave the last mark out."""
        reader = self._reader
        header = _Header()
        start = reader.position
        while True:
            mark = yield from reader.accept_word(_START, _CHANNEL, _CONSTRAIN, _TO, _MESSAGE)
            if mark == _MESSAGE:
                return header
            if mark == _TO:
                header.recipient = yield from reader.take(_WORD)
            elif mark == _CHANNEL and (channel := (yield from reader.accept_word(*_CHANNELS))):
                header.channel = channel
            elif mark:
                yield from reader.take(_WORD)
            elif reader.position == start:
                return header
            elif not (yield from self._accept_content_type()):
                yield from reader.skip()
                return header
            if (yield from reader.is_over()) and reader.is_cut:
                yield from reader.skip()
                return _Header()  # a name that was cut short may be another tool's

    def _accept_content_type(self) -> Step[bool]:
        """A word such as `json` or `code`, which only the mark after it tells from the message's first."""
        reader = self._reader
        start = reader.position
        yield from reader.skip()
        if (yield from reader.take(_WORD)):
            if (yield from reader.look_ahead(reader.accept_word(_CHANNEL, _CONSTRAIN, _TO, _MESSAGE))):
                return True
            if (yield from reader.is_over()) and reader.is_cut:
                return True
        reader.position = start
        return False

    def _read_call(self, name: str) -> Step[None]:
        reader, sink = self._reader, self._answer.sink
        self._header(_OPENER + name + _AS_JSON)
        if (yield from reader.look_ahead(reader.accept_words("{"))):
            yield from LooseJson(reader, sink, (_END, _START)).read()
        yield from self._read_text(self._answer)

    def _read_text(self, sink: _Paragraphs) -> Step[None]:
        """Up to the next header. A mark that leads to none is only quoted."""
        reader = self._reader
        while mark := (yield from reader.find([_END, _ASSISTANT], sink)):
            start = reader.position
            reader.position += len(mark)
            following = (_START, _CHANNEL) if mark == _END else (_CHANNEL, _TO)
            if (yield from reader.is_over()):
                yield from reader.skip()
            elif (yield from reader.look_ahead(reader.accept_word(*following))):
                break
            else:
                sink(reader.text[start : reader.position])
        sink.end()


class _Paragraphs:
    """A sink that puts a blank line between the texts of two messages."""

    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        self._has_text = False
        self._gap = ""

    def __call__(self, text: str) -> None:
        self.sink(self._gap + text)
        self._has_text = True
        self._gap = ""

    def end(self) -> None:
        self._gap = "\n\n" if self._has_text else ""


CALLS = _Harmony(
    signs=_SIGNS,
    opener=_OPENER,
    after_name=_AS_JSON,
    separator=_NEXT + _OPENER,
    inner_marks=FRAMING,
    wrappers={_NEXT: ""},
    end_marks=("<|call|>", "<|return|>"),
)
THOUGHT = Channels(
    signs=_SIGNS,
    openers=(_THOUGHT,),
    closers=(_END, _FINAL),
    inner_marks=FRAMING,
    efforts=("low", "medium", "high"),
)
THOUGHT_IN_CONTENT = replace(THOUGHT, stays_in_content=True)
