"""Rewrites the calls and results in a conversation, for chat templates that cannot take them as they are."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from quantserve.text.tools.format import ToolFormat

Message = dict[str, Any]

# What `write_tools_into` may write, whatever the template.
CALL_MARKS = ("<tool_call>", "</tool_call>")
RESULT_MARKS = ("<tool_response>", "</tool_response>")


def write_tools_into(messages: Sequence[Message], tools: Sequence[Message], tool_format: ToolFormat) -> list[Message]:
    """The same conversation in system, user and assistant text alone."""
    plain: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] != "tool":
            functions = [call["function"] for call in message.get("tool_calls", ())]
            calls = [tool_format.render(function["name"], function["arguments"]) for function in functions]
            kept = {key: value for key, value in message.items() if key != "tool_calls"}
            plain.append(_extended(kept, "\n", *calls))
            continue
        if not index or messages[index - 1]["role"] != "tool":
            plain.append({"role": "user", "content": ""})
        opener, closer = RESULT_MARKS
        plain[-1] = _extended(plain[-1], "\n", f"{opener}\n{message['content']}\n{closer}")
    if tools:
        if plain[0]["role"] not in ("system", "developer"):
            plain.insert(0, {"role": "system", "content": ""})
        plain[0] = _extended(plain[0], "\n\n", _instructions(tools, tool_format))
    return plain


def results_in_call_order(messages: Sequence[Message]) -> list[Message]:
    """Most templates write no ids, so only its place tells the model which call a result belongs to."""
    ordered: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if is_result and ordered:
            ids = [call.get("id") for call in ordered[-1].get("tool_calls", ())]
            places = {id: place for place, id in enumerate(ids)}
            if all(result.get("tool_call_id") in places for result in run):
                run.sort(key=lambda result: places[result.get("tool_call_id")])
        ordered += run
    return ordered


def text_before_calls(messages: Sequence[Message]) -> list[Message]:
    """What an assistant said beside its calls becomes a turn of its own."""
    turns = []
    for message in messages:
        if message["content"] and message.get("tool_calls"):
            turns.append({"role": message["role"], "content": message["content"]})
            message = {**message, "content": ""}
        turns.append(message)
    return turns


def one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Calls that were made at once become turns of their own, each followed by its result."""
    turns: list[Message] = []
    pending = deque(messages)
    while pending:
        message = pending.popleft()
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            turns.append(message)
            continue
        results: dict[object, Message] = {}
        while pending and pending[0]["role"] == "tool" and len(results) < len(calls):
            result = pending.popleft()
            key = result.get("tool_call_id")
            results[object() if key in results else key] = result
        for number, call in enumerate(calls):
            turns.append({**({"role": "assistant", "content": ""} if number else message), "tool_calls": [call]})
            if results:
                turns.append(results.pop(call["id"] if call["id"] in results else next(iter(results))))
    return turns


def _extended(message: Message, separator: str, *texts: str) -> Message:
    return {**message, "content": separator.join(filter(None, [message["content"], *texts]))} if texts else message


def _instructions(tools: Sequence[Message], tool_format: ToolFormat) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = tool_format.render("tool_name", {"argument_name": "value"})
    return f"You can call these tools:\n{listed}\n\nTo call one, answer in this form:\n{example}"
