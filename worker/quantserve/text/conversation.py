"""Fits a conversation to a chat template, so that all of it reaches the model.

Templates pass over what they have no place for, and say nothing. So each text is first given a tracer, and the
conversation is arranged in one way after another until every tracer comes out in the rendered prompt.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from quantserve.errors import InvalidRequest
from quantserve.text.tools.format import ToolFormat
from quantserve.text.tools.json_call import LLAMA3_JSON
from quantserve.text.tools.prompt import one_call_a_turn, results_in_call_order, text_before_calls, write_tools_into

Json = dict[str, Any]
_INSTRUCTING = ("system", "developer")


@dataclass(frozen=True)
class Conversation:
    messages: list[Json]
    tools: list[Json]


Arrangement = Callable[[Conversation], Conversation]


def fit(
    conversation: Conversation, render: Callable[[Conversation], str], tool_format: ToolFormat, template_has_tools: bool
) -> Conversation:
    """`render` raises InvalidRequest when the template refuses."""
    tracers = _Tracers()
    traced = tracers.add_to(conversation)
    tried: list[Conversation] = []
    refusal, lost = "", ""
    for arrange_tools in _tool_arrangements(tool_format, template_has_tools):
        for place_instructions in (_as_given, _as_one_system_message, _opening_the_first_user_turn):
            candidate = place_instructions(arrange_tools(traced))
            if candidate in tried:
                continue
            tried.append(candidate)
            try:
                missing = tracers.first_missing_from(render(candidate))
            except InvalidRequest as error:
                refusal = tracers.remove_from(str(error))
                continue
            if not missing:
                return place_instructions(arrange_tools(conversation))
            lost = missing
        if not lost:
            raise InvalidRequest(refusal, "messages")
    message = f"The chat template has no place for {lost}. Leave it out, or give another template with --chat-template."
    raise InvalidRequest(message, lost)


def _tool_arrangements(tool_format: ToolFormat, template_has_tools: bool) -> Iterator[Arrangement]:
    if template_has_tools:
        yield partial(_for_the_template, tool_format, split_text=False)
        yield partial(_for_the_template, tool_format, split_text=True)
    yield partial(_with_tools_as_text, tool_format)


def _for_the_template(tool_format: ToolFormat, conversation: Conversation, *, split_text: bool) -> Conversation:
    messages = results_in_call_order(conversation.messages)
    if tool_format is LLAMA3_JSON:  # Meta's templates refuse a turn with several calls
        messages = one_call_a_turn(messages)
    if split_text:
        messages = text_before_calls(messages)
    return replace(conversation, messages=messages)


def _with_tools_as_text(tool_format: ToolFormat, conversation: Conversation) -> Conversation:
    messages = results_in_call_order(conversation.messages)
    return Conversation(write_tools_into(messages, conversation.tools, tool_format), tools=[])


def _as_given(conversation: Conversation) -> Conversation:
    return conversation


def _as_one_system_message(conversation: Conversation) -> Conversation:
    instructions, messages = _take_instructions(conversation.messages)
    if instructions:
        messages.insert(0, {"role": "system", "content": instructions})
    return replace(conversation, messages=messages)


def _opening_the_first_user_turn(conversation: Conversation) -> Conversation:
    instructions, messages = _take_instructions(conversation.messages)
    first = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
    if instructions and first is None:
        messages.insert(0, {"role": "user", "content": instructions})
    elif instructions and first is not None:
        opening, content = instructions + "\n\n", messages[first]["content"]
        content = opening + content if isinstance(content, str) else [{"type": "text", "text": opening}, *content]
        messages[first] = {**messages[first], "content": content}
    return replace(conversation, messages=messages)


def _take_instructions(messages: list[Json]) -> tuple[str, list[Json]]:
    texts = [message["content"] for message in messages if message["role"] in _INSTRUCTING]
    others = [message for message in messages if message["role"] not in _INSTRUCTING]
    return "\n\n".join(filter(None, texts)), others


class _Tracers:
    """Random numbers, each of which stands for one field of the request."""

    def __init__(self) -> None:
        self._prefix = f"{secrets.randbelow(10**20):020}"
        self._fields: dict[str, str] = {}

    def add_to(self, conversation: Conversation) -> Conversation:
        return Conversation(
            [self._message(message, f"messages[{index}]") for index, message in enumerate(conversation.messages)],
            [self._tool(tool, f"tools[{index}]") for index, tool in enumerate(conversation.tools)],
        )

    def first_missing_from(self, prompt: str) -> str:
        found = {self._prefix + rest[:8] for rest in prompt.split(self._prefix)[1:]}
        return next((field for tracer, field in self._fields.items() if tracer not in found), "")

    def remove_from(self, text: str) -> str:
        return re.sub(rf"{self._prefix}\d{{8}}", "", text)

    def _new(self, field: str) -> str:
        tracer = f"{self._prefix}{len(self._fields):08}"
        self._fields[tracer] = field
        return tracer

    def _message(self, message: Json, field: str) -> Json:
        traced = {**message, "content": self._content(message["content"], f"{field}.content")}
        if calls := message.get("tool_calls"):
            traced["tool_calls"] = [self._call(call, f"{field}.tool_calls") for call in calls]
        return traced

    def _content(self, content: Any, field: str) -> Any:
        if isinstance(content, str):
            return content + self._new(field) if content.strip() else content
        return [{**part, "text": self._content(part["text"], field)} if "text" in part else part for part in content]

    def _call(self, call: Json, field: str) -> Json:
        function = call["function"]
        arguments = {**function["arguments"], "tracer": self._new(field)}
        return {**call, "function": {**function, "arguments": arguments}}

    def _tool(self, tool: Json, field: str) -> Json:
        function = dict(tool["function"])
        function["description"] = function.get("description", "") + self._new(field)
        parameters = function.get("parameters", {})
        if isinstance(properties := parameters.get("properties"), dict) and properties:
            tracer = {self._new(field): {"type": "string", "description": ""}}
            function["parameters"] = {**parameters, "properties": properties | tracer}
        return {**tool, "function": function}
