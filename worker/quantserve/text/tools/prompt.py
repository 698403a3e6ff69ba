"""Rewrites the calls and results in a conversation, for chat templates that cannot take them as they are."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import groupby

from quantserve.text.tools.format import Message, ToolFormat
from quantserve.text.turns import INSTRUCTING, join_contents

# What is written here, whatever the template.
CALL_MARKS = ("<tool_call>", "</tool_call>")
RESULT_MARKS = ("<tool_response>", "</tool_response>")


def with_tools_described(messages: list[Message], tools: Sequence[Message], tool_format: ToolFormat) -> list[Message]:
    if not tools:
        return messages
    if messages[0]["role"] not in INSTRUCTING:
        messages = [{"role": "system", "content": ""}, *messages]
    content = join_contents(messages[0]["content"], _instructions(tools, tool_format))
    return [{**messages[0], "content": content}, *messages[1:]]


def calls_as_text(tool_format: ToolFormat, messages: Sequence[Message]) -> list[Message]:
    plain = []
    for message in messages:
        if calls := message.get("tool_calls"):
            written = tool_format.render_all(
                [(each["function"]["name"], each["function"]["arguments"]) for each in calls]
            )
            message = {key: value for key, value in message.items() if key != "tool_calls"}
            message["content"] = join_contents(message["content"], written, separator="\n")
        plain.append(message)
    return plain


def results_as_text(messages: Sequence[Message]) -> list[Message]:
    plain: list[Message] = []
    for is_result, run in _runs(messages):
        plain += [_as_user_turn(run)] if is_result else run
    return plain


def stray_results_as_text(messages: Sequence[Message]) -> list[Message]:
    """A client that trims its history may cut a call off from its results."""
    turns: list[Message] = []
    for is_result, run in _runs(messages):
        follows_call = bool(turns and turns[-1].get("tool_calls"))
        turns += [_as_user_turn(run)] if is_result and not follows_call else run
    return turns


def pictures_after_results(messages: Sequence[Message]) -> list[Message]:
    """Most templates show a picture only in a user's turn."""
    turns: list[Message] = []
    for is_result, run in _runs(messages):
        pictures: list[Message] = []
        for message in run:
            if is_result and has_picture(message):
                texts = []
                for part in message["content"]:
                    if "text" in part:
                        texts.append(part["text"])
                    else:
                        texts.append(f"(Picture {len(pictures) + 1} follows the results.)")
                        pictures.append(part)
                message = {**message, "content": "\n".join(texts)}
            turns.append(message)
        if pictures:
            turns.append({"role": "user", "content": pictures})
    return turns


def has_picture(message: Message) -> bool:
    content = message["content"]
    return isinstance(content, list) and any("text" not in part for part in content)


def results_in_call_order(messages: Sequence[Message]) -> list[Message]:
    """Most templates write no ids, so only its place tells the model which call a result belongs to."""
    ordered: list[Message] = []
    for is_result, run in _runs(messages):
        if is_result and ordered:
            ids = [call.get("id") for call in ordered[-1].get("tool_calls", ())]
            places = {id: place for place, id in enumerate(ids)}
            if all(result.get("tool_call_id") in places for result in run):
                run.sort(key=lambda result: places[result.get("tool_call_id")])
        ordered += run
    return ordered


def text_before_calls(messages: Sequence[Message]) -> list[Message]:
    """What an assistant said beside its calls becomes a turn of its own, with the thought that came before."""
    turns = []
    for message in messages:
        if message["content"] and message.get("tool_calls"):
            turns.append({key: value for key, value in message.items() if key != "tool_calls"})
            message = {"role": message["role"], "content": "", "tool_calls": message["tool_calls"]}
        turns.append(message)
    return turns


def one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Each call becomes a turn, followed by its result."""
    turns: list[Message] = []
    for message, results in calls_with_results(messages):
        calls = message.get("tool_calls", [])
        if not calls:
            turns.append(message)
        answers = results_by_place(calls, results)
        for place, call in enumerate(calls):
            turns.append({**({"role": "assistant", "content": ""} if place else message), "tool_calls": [call]})
            if place in answers:
                turns.append(answers[place])
    return turns


def calls_with_results(messages: Sequence[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message, with the results that follow it if it has calls for them."""
    pending = deque(messages)
    while pending:
        message = pending.popleft()
        results: list[Message] = []
        while pending and pending[0]["role"] == "tool" and len(results) < len(message.get("tool_calls", ())):
            results.append(pending.popleft())
        yield message, results


def results_by_place(calls: list[Message], results: list[Message]) -> dict[int, Message]:
    """A result goes to the call that it names. One that names none goes to the first call still open."""
    unanswered = {place: call.get("id") for place, call in enumerate(calls)}
    answers, unnamed = {}, []
    for result in results:
        place = next((place for place, id in unanswered.items() if id == result.get("tool_call_id")), None)
        if place is None:
            unnamed.append(result)
        else:
            answers[place] = result
            del unanswered[place]
    return answers | dict(zip(unanswered, unnamed, strict=False))


def _runs(messages: Sequence[Message]) -> list[tuple[bool, list[Message]]]:
    """Results that follow each other, and the messages between them."""
    return [(is_result, list(run)) for is_result, run in groupby(messages, lambda message: message["role"] == "tool")]


def _as_user_turn(results: list[Message]) -> Message:
    opener, closer = RESULT_MARKS
    contents = [join_contents(f"{opener}\n", result["content"], f"\n{closer}", separator="") for result in results]
    return {"role": "user", "content": join_contents(*contents, separator="\n")}


def _instructions(tools: Sequence[Message], tool_format: ToolFormat) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = tool_format.render("tool_name", {"argument_name": "value"})
    return f"You can call these tools:\n{listed}\n\nTo call one, answer in this form:\n{example}"
