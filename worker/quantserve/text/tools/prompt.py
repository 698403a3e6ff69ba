"""Rewrites a conversation for chat templates that know no tools, or only one call a turn."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Sequence
from typing import Any

from quantserve.text.tools.format import ToolFormat

Message = dict[str, Any]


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
        plain[-1] = _extended(plain[-1], "\n", f"<tool_response>\n{message['content']}\n</tool_response>")
    if tools:
        if plain[0]["role"] not in ("system", "developer"):
            plain.insert(0, {"role": "system", "content": ""})
        plain[0] = _extended(plain[0], "\n\n", _instructions(tools, tool_format))
    return plain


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
