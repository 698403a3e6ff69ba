"""Phi-4-mini: a JSON list of calls in `<|tool_call|>` marks. Its template takes the tools in the system message."""

from __future__ import annotations

from dataclasses import replace

from quantserve.text.schema.json_rules import spell
from quantserve.text.tools.format import THINK_TAGS, Message
from quantserve.text.tools.json_call import JsonFormat

_INSTRUCTIONS = {"role": "system", "content": "You are a helpful assistant with some tools."}  # as in its model card


class _Phi(JsonFormat):
    def place_tools(self, messages: list[Message], tools: list[Message]) -> list[Message]:
        if messages[0]["role"] != "system":
            messages = [_INSTRUCTIONS, *messages]
        return [{**messages[0], "tools": spell([tool["function"] for tool in tools])}, *messages[1:]]


CALLS = _Phi(
    signs=("<|/tool|>",),
    opener="<|tool_call|>",
    before="[",
    separator=", ",
    after="]",
    closer="<|/tool_call|>",
    inner_marks=("<|tool_response|>",),
)

# What the template in vLLM's examples asks for.
FUNCTOOLS_CALLS = JsonFormat(
    signs=("functools[",),
    opener="functools[",
    separator=", ",
    closer="]",
    wrappers={CALLS.opener: CALLS.closer},
)

# Phi-4-mini-reasoning. Its template shows no thought, and differs from Phi-4-mini's only in its instructions.
THOUGHT = replace(THINK_TAGS, signs=("Your name is Phi, an AI math expert",))
