"""Llama 3: bare JSON. Llama 3.1 also knows `<function=NAME>{...}</function>`."""

from __future__ import annotations

from collections import deque

from quantserve.text.reader import Reader, Step
from quantserve.text.tools import qwen3_coder
from quantserve.text.tools.calls import Calls
from quantserve.text.tools.format import Message
from quantserve.text.tools.json_call import JsonFormat


class Llama3(JsonFormat):
    def read(self, reader: Reader, calls: Calls) -> Step[bool]:
        return qwen3_coder.CALLS.read(reader, calls)

    def prepare_history(self, messages: list[Message]) -> list[Message]:
        """Meta's templates refuse a turn with several calls. Each becomes a turn, followed by its result."""
        turns: list[Message] = []
        pending = deque(messages)
        while pending:
            message = pending.popleft()
            calls = message.get("tool_calls", ())
            if len(calls) < 2:
                turns.append(message)
                continue
            results: list[Message] = []
            while pending and pending[0]["role"] == "tool" and len(results) < len(calls):
                results.append(pending.popleft())
            answers = _results_by_place(calls, results)
            for number, call in enumerate(calls):
                turns.append({**({"role": "assistant", "content": ""} if number else message), "tool_calls": [call]})
                if number in answers:
                    turns.append(answers[number])
        return turns


def _results_by_place(calls: list[Message], results: list[Message]) -> dict[int, Message]:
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


CALLS = Llama3(
    signs=("<|start_header_id|>",),
    key="parameters",
    separator="\n",
    wrappers={"<|python_tag|>": ""},
    heads=qwen3_coder.CALLS.heads,
)
