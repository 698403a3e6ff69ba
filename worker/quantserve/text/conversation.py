"""Fits a conversation to a chat template, so that all of it reaches the model.

Templates refuse much of what clients send, or pass over it and say nothing. So each text is first given a tracer, and
the conversation is arranged in one way after another until every tracer comes out in the rendered prompt.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from quantserve.errors import InvalidRequest
from quantserve.text import turns
from quantserve.text.sandbox import CPU_SECONDS
from quantserve.text.tools import prompt
from quantserve.text.tools.format import ToolFormat
from quantserve.text.tracers import Tracers

Json = dict[str, Any]
Change = Callable[[list[Json]], list[Json]]

_CPU_SECONDS = 3 * CPU_SECONDS  # after which no further arrangement is tried
_SAMPLE_PICTURE = {"type": "image", "id": "sample_picture"}


@dataclass(frozen=True)
class Conversation:
    messages: list[Json]
    tools: list[Json]


Render = Callable[[Conversation], str]


@dataclass(frozen=True)
class _Arrangement:
    changes: Sequence[Change]
    tool_format: ToolFormat
    describes_tools: bool  # for a template that cannot show them

    def apply(self, conversation: Conversation) -> Conversation:
        messages, tools = conversation.messages, conversation.tools
        if self.describes_tools:
            messages, tools = prompt.with_tools_described(messages, tools, self.tool_format), []
        for change in self.changes:
            messages = change(messages)
        if tools:
            messages = self.tool_format.place_tools(messages, tools)
        return Conversation(messages, tools)


def fit(
    conversation: Conversation, render: Render, tool_format: ToolFormat, *, has_tools: bool, has_calls: bool
) -> Conversation:
    """`render` raises InvalidRequest when the template refuses. The flags say what it may show in this format."""
    deadline = time.thread_time() + _CPU_SECONDS
    tracers = Tracers()
    traced = Conversation(tracers.add_to_messages(conversation.messages), tracers.add_to_tools(conversation.tools))
    keeps_pictures = has_tools and _may_keep_pictures_in_results(conversation.messages, render)
    tried: list[Conversation] = []
    refusal, lost = "", ""
    for arrangement in _arrangements(
        tool_format, has_tools=has_tools, has_calls=has_calls, keeps_pictures=keeps_pictures
    ):
        candidate = arrangement.apply(traced)
        if candidate in tried:
            continue
        tried.append(candidate)
        try:
            lost = tracers.first_missing_from(render(candidate))
            if not lost:
                return arrangement.apply(conversation)
        except InvalidRequest as error:
            refusal = tracers.remove_from(str(error))
        if time.thread_time() > deadline:
            break
    if not lost:
        raise InvalidRequest(refusal, "messages")
    message = f"The chat template has no place for {lost}. Leave it out, or give another template with --chat-template."
    raise InvalidRequest(message, lost)


def _arrangements(
    tool_format: ToolFormat, *, has_tools: bool, has_calls: bool, keeps_pictures: bool
) -> Iterator[_Arrangement]:
    """From the least change to the greatest."""
    pictures: list[Change] = [] if keeps_pictures else [prompt.pictures_after_results]
    native: list[Change] = [*pictures, prompt.results_in_call_order, tool_format.prepare_history]
    calls_as_text: Change = partial(prompt.calls_as_text, tool_format)
    as_text: list[Change] = [
        prompt.pictures_after_results,
        prompt.results_in_call_order,
        calls_as_text,
        prompt.results_as_text,
    ]
    orders: list[list[Change]] = [[], [prompt.stray_results_as_text, turns.joined]]
    strict_orders = [*orders, [*orders[-1], turns.alternating_around_calls]]
    in_own_places = [
        *_variations(native, strict_orders),
        *_variations([*native, prompt.text_before_calls], strict_orders),
        *_variations([*native, calls_as_text], orders),
    ]
    all_as_text = list(_variations(as_text, orders))
    if has_tools:
        for changes in [*in_own_places, *all_as_text]:
            yield _Arrangement(changes, tool_format, describes_tools=False)
    for changes in [*in_own_places, *all_as_text] if has_calls else all_as_text:
        yield _Arrangement(changes, tool_format, describes_tools=True)


def _variations(changes: Sequence[Change], orders: list[list[Change]]) -> Iterator[list[Change]]:
    placements: list[list[Change]] = [[], [turns.one_system_message], [turns.instructions_in_first_user_turn]]
    for order, placement in product(orders, placements):
        yield [*changes, *placement, *order]


def _may_keep_pictures_in_results(messages: list[Json], render: Render) -> bool:
    """The files come in the request's order, so their places must too."""
    with_pictures = list(filter(prompt.has_picture, messages))
    if not any(message["role"] == "tool" for message in with_pictures):
        return False
    if with_pictures != list(filter(prompt.has_picture, prompt.results_in_call_order(messages))):
        return False
    try:
        with_one, without = render(_sample_result([_SAMPLE_PICTURE])), render(_sample_result([]))
    except InvalidRequest:
        return False
    return with_one != without and _SAMPLE_PICTURE["id"] not in with_one  # or else it printed the part


def _sample_result(pictures: list[Json]) -> Conversation:
    call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}
    messages: list[Json] = [
        {"role": "user", "content": "A question"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": [{"type": "text", "text": "A result"}, *pictures], "tool_call_id": call["id"]},
    ]
    return Conversation(messages, tools=[])
