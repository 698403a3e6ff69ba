"""Kimi K2 and K2.5: a call is named by its id, `functions.NAME:NUMBER`, which counts the conversation's calls."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from quantserve.text.lark import Rules, literal
from quantserve.text.reader import Reader, Step
from quantserve.text.schema.json_rules import spell
from quantserve.text.tools.calls import Calls
from quantserve.text.tools.format import THINK_TAGS, Arguments, Message
from quantserve.text.tools.headed_call import HeadedFormat
from quantserve.text.tools.prompt import calls_with_results, results_by_place

_BEGIN, _ARGUMENTS, _END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
_NUMBER = "[0-9]{1,9}"
_ID = re.compile(rf"functions\.[^\n]+:({_NUMBER})")
_WRITTEN_ID = re.compile(r"[^\s<]*")


class _Kimi(HeadedFormat):
    def render_all(self, calls: Sequence[tuple[str, Arguments]]) -> str:
        written = (_id(name, number) + _ARGUMENTS + spell(values) for number, (name, values) in enumerate(calls))
        return self.opener + self.before + self.separator.join(written) + self.after + self.closer

    def head_rule(self, rules: Rules, name: str) -> str:
        return rules.choice([literal(f"functions.{name}:"), rules.lexeme(f"/{_NUMBER}/"), literal(_ARGUMENTS)])

    def read_head(self, reader: Reader, calls: Calls) -> Step[str | None]:
        yield from reader.skip()
        written = yield from reader.take(_WRITTEN_ID)
        if not (yield from reader.accept_words(_ARGUMENTS)):
            return None
        return calls.find_tool(written.rpartition(":")[0]) or calls.find_tool(written)

    def call_id(self, name: str, index: int, earlier_ids: Sequence[str]) -> str:
        number = 0
        for id in earlier_ids:
            number = _number(id, number) + 1
        return _id(name, number + index)

    def prepare_history(self, messages: list[Message]) -> list[Message]:
        """The model copies the ids that it sees. After one in another form, its own calls name no tool."""
        prepared = []
        least = 0
        for message, results in calls_with_results(messages):
            calls = []
            for call in message.get("tool_calls", ()):
                number = _number(call.get("id", ""), least)
                calls.append({**call, "id": _id(call["function"]["name"], number)})
                least = number + 1
            prepared.append({**message, "tool_calls": calls} if calls else message)
            answers = results_by_place(message.get("tool_calls", []), results)
            prepared += [{**answers[place], "tool_call_id": calls[place]["id"]} for place in sorted(answers)]
        return prepared


def _id(name: str, number: int) -> str:
    return f"functions.{name}:{number}"


def _number(id: str, least: int) -> int:
    """An id keeps its number unless that would repeat, so a client may drop the start of its history."""
    found = _ID.fullmatch(id)
    return max(int(found[1]), least) if found else least


CALLS = _Kimi(
    signs=("<|im_middle|>", "tool_declare"),
    opener="<|tool_calls_section_begin|>",
    before=_BEGIN,
    before_name="functions.",
    after_name=f":0{_ARGUMENTS}",
    separator=_END + _BEGIN,
    after=_END,
    closer="<|tool_calls_section_end|>",
    inner_marks=(_BEGIN, _ARGUMENTS, _END),
    wrappers={_BEGIN: _END},
)
THOUGHT = replace(THINK_TAGS, signs=("<think>", *CALLS.signs), after="")
