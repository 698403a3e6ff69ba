"""Read chats from a JSONL file, as passages in which only the answer is scored."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from quantserve.errors import InvalidRequest, OptionError
from quantserve.quality.model import Model
from quantserve.quality.passages import MOST_TOKENS, Passage, Passages, open_text
from quantserve.text.tools.arguments import read_arguments

ANSWER_TOKENS = 128

_ROLES = ("system", "developer", "user", "assistant", "tool")
_EXAMPLE = '{"messages": [{"role": "user", "content": "Hello"}]}'
_ANSWERED_AT_ONCE = 32

Json = dict[str, Any]
Generate = Callable[[list[list[int]]], list[list[int]]]
"""From prompts to their greedy answers."""


def longest_chat(model: Model) -> int:
    return min(model.plan.max_model_len, MOST_TOKENS)


def read_chats(path: Path, model: Model) -> Iterator[Passage]:
    """A chat that does not end in an answer has nothing to score yet: see `with_answers`."""
    model.needed_tokenizer()
    if model.template is None:
        raise OptionError(f"{model.name} has no chat template, so it cannot read --prompts. Use --text.")
    is_empty = True
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if line.isspace():
                continue
            try:
                passage = _encode(_parse(line), model)
            except InvalidRequest as error:
                raise OptionError(f"{path}, line {number}: {error}") from None
            is_empty = False
            yield replace(passage, line=number)
    if is_empty:
        raise OptionError(f"{path} is empty. Give one chat a line, such as {_EXAMPLE}.")


def needs_answer(passage: Passage) -> bool:
    return passage.first_scored == len(passage.ids)


def with_answers(passages: Passages, generate: Generate) -> Iterator[Passage]:
    remaining = iter(passages)
    while batch := list(islice(remaining, _ANSWERED_AT_ONCE)):
        prompts = [passage.ids for passage in batch if needs_answer(passage)]
        answers = iter(generate(prompts) if prompts else [])
        for passage in batch:
            yield replace(passage, ids=passage.ids + next(answers)) if needs_answer(passage) else passage


def _parse(line: str) -> Json:
    try:
        chat = json.loads(line)
        json.dumps(chat, ensure_ascii=False).encode()  # half of a surrogate pair is not text
    except json.JSONDecodeError as error:
        cause = f"It is not JSON ({error.msg}: column {error.pos + 1})."
        raise InvalidRequest(f"{cause} Give one chat a line, such as {_EXAMPLE}.") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"It cannot be read ({error}). Correct it, or remove it.") from None
    if _are_objects(chat) and any("messages" in each or "prompt" in each for each in chat):
        raise InvalidRequest("It is a list of chats. Give one chat a line, as `jq -c '.[]'` writes them.")
    if isinstance(chat, list):
        chat = {"messages": chat}
    elif isinstance(chat, dict) and "messages" not in chat and isinstance(chat.get("prompt"), str):
        chat = {"messages": [{"role": "user", "content": chat["prompt"]}]}
    if not isinstance(chat, dict) or not chat.get("messages") or not _are_objects(chat["messages"]):
        raise InvalidRequest(f'It needs a list of "messages" or a "prompt", as in {_EXAMPLE}.')
    if not all(isinstance(tool.get("function"), dict) for tool in _objects(chat, "tools")):
        raise InvalidRequest('Each of its "tools" needs a "function", as in a chat completion.')
    return chat


def _encode(chat: Json, model: Model) -> Passage:
    assert model.template is not None
    messages = list(map(_message, chat["messages"]))
    answer = []
    if messages[-1]["role"] == "assistant":
        answer = model.needed_tokenizer().encode_literally(messages.pop()["content"])
    if not messages:
        raise InvalidRequest("It has only an answer. Put the user's message before it.")
    limit = longest_chat(model)
    prompt = model.template.encode(messages, tools=_objects(chat, "tools"), max_tokens=limit)
    if len(prompt) + max(len(answer), 1) > limit:
        raise InvalidRequest(f"With its answer it has more than the limit of {limit} tokens. Shorten it.")
    return Passage(ids=prompt + answer, first_scored=len(prompt))


def _message(given: Json) -> Json:
    """As a template takes it."""
    if given.get("role") not in _ROLES:
        raise InvalidRequest(f"A message's role is {given.get('role')!r:.40}. Use one of {', '.join(_ROLES)}.")
    calls = list(map(_tool_call, _objects(given, "tool_calls")))
    content = given.get("content")
    if content is None and calls:
        content = ""
    elif _are_objects(content) and all(isinstance(part.get("text"), str) for part in given["content"]):
        content = "\n".join(part["text"] for part in given["content"])
    if not isinstance(content, str):
        raise InvalidRequest('Each message needs a "content", which must be text and no image.')
    message = {key: given[key] for key in ("role", "name", "tool_call_id") if isinstance(given.get(key), str)}
    message["content"] = content
    if calls:
        message["tool_calls"] = calls
    return message


def _tool_call(call: Json) -> Json:
    function = call.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InvalidRequest('Each tool call needs a "function" with a "name", as in a chat completion.')
    arguments = function.get("arguments")
    if not isinstance(arguments, dict):
        arguments = read_arguments(str(arguments or ""))
    function = {"name": function["name"], "arguments": arguments}
    return {"id": str(call.get("id", "")), "type": "function", "function": function}


def _objects(parent: Json, key: str) -> list[Json]:
    values = parent.get(key) or []
    if not _are_objects(values):
        raise InvalidRequest(f'"{key}" must be a list of objects, as in a chat completion.')
    return values


def _are_objects(values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(each, dict) for each in values)
