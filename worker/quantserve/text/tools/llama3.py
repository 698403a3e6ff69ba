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


CALLS = Llama3(
    signs=("<|start_header_id|>",),
    key="parameters",
    separator="\n",
    wrappers={"<|python_tag|>": ""},
    heads=qwen3_coder.CALLS.heads,
)
