"""Rearranges a conversation's turns, for chat templates that demand an order of roles."""

from __future__ import annotations

from itertools import groupby
from typing import Any

Message = dict[str, Any]
Content = str | list[dict[str, Any]]  # a list has pictures

INSTRUCTING = ("system", "developer")
_NO_ANSWER = {"role": "assistant", "content": ""}


def one_system_message(messages: list[Message]) -> list[Message]:
    instructions, others = _take_instructions(messages)
    return [{"role": "system", "content": instructions}, *others] if instructions else others


def instructions_in_first_user_turn(messages: list[Message]) -> list[Message]:
    instructions, others = _take_instructions(messages)
    first = next((index for index, message in enumerate(others) if message["role"] == "user"), None)
    if instructions and first is None:
        others.insert(0, {"role": "user", "content": instructions})
    elif instructions and first is not None:
        others[first] = {**others[first], "content": join_contents(instructions, others[first]["content"])}
    return others


def joined(messages: list[Message]) -> list[Message]:
    """A user speaks first, nobody speaks twice in a row, and no earlier answer is empty."""
    kept = [*(message for message in messages[:-1] if not _is_empty_answer(message)), *messages[-1:]]
    turns: list[Message] = []
    for speaker, group in groupby(kept, _speaker):
        run = list(group)
        turns += [_as_one(run)] if speaker else run
    first = next((index for index, turn in enumerate(turns) if turn["role"] not in INSTRUCTING), len(turns))
    if first == len(turns) or turns[first]["role"] != "user":
        turns.insert(first, {"role": "user", "content": ""})
    return turns


def alternating_around_calls(messages: list[Message]) -> list[Message]:
    """Mistral's templates want user and assistant to take turns, and count neither calls nor results."""
    turns: list[Message] = []
    for is_user, group in groupby(messages, lambda message: message["role"] == "user"):
        run = list(group)
        turns += run if is_user else _with_one_answer(run, needs_one=bool(turns) and turns[-1]["role"] == "user")
    return turns[:-1] if turns[-1] is _NO_ANSWER else turns


def join_contents(*contents: Content, separator: str = "\n\n") -> Content:
    present = [content for content in contents if content]
    texts = [content for content in present if isinstance(content, str)]
    if len(texts) == len(present):
        return separator.join(texts)
    parts = []
    for index, content in enumerate(present):
        if index and separator:
            parts.append({"type": "text", "text": separator})
        parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
    return parts


def _take_instructions(messages: list[Message]) -> tuple[Content, list[Message]]:
    instructions = join_contents(*(message["content"] for message in messages if message["role"] in INSTRUCTING))
    return instructions, [message for message in messages if message["role"] not in INSTRUCTING]


def _with_one_answer(run: list[Message], *, needs_one: bool) -> list[Message]:
    """What the assistant said between its calls joins the last thing that it said."""
    places = [place for place, message in enumerate(run) if _speaker(message)]
    if not places:
        return [*run, _NO_ANSWER] if needs_one else run
    before = [message for message in run[: places[-1]] if not _speaker(message)]
    return [*before, _as_one([run[place] for place in places]), *run[places[-1] + 1 :]]


def _speaker(message: Message) -> str:
    """Empty for instructions, calls and results."""
    is_spoken = message["role"] in ("user", "assistant") and not message.get("tool_calls")
    return message["role"] if is_spoken else ""


def _is_empty_answer(message: Message) -> bool:
    return _speaker(message) == "assistant" and not message["content"]


def _as_one(run: list[Message]) -> Message:
    return {**run[-1], "content": join_contents(*(message["content"] for message in run))}
