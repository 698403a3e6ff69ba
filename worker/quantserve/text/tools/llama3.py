"""Llama 3: bare JSON. Llama 3.1 also knows `<function=NAME>{...}</function>`."""

from __future__ import annotations

from quantserve.text.reader import Reader, Step
from quantserve.text.tools import qwen3_coder
from quantserve.text.tools.calls import Calls
from quantserve.text.tools.format import Message
from quantserve.text.tools.json_call import JsonFormat
from quantserve.text.tools.prompt import one_call_a_turn


class Llama3(JsonFormat):
    def read(self, reader: Reader, calls: Calls) -> Step[bool]:
        return qwen3_coder.CALLS.read(reader, calls)

    def prepare_history(self, messages: list[Message]) -> list[Message]:
        """Meta's templates refuse a turn with several calls."""
        return one_call_a_turn(messages)


CALLS = Llama3(
    signs=("<|start_header_id|>",),
    key="parameters",
    separator="\n",
    wrappers={"<|python_tag|>": ""},
    heads=qwen3_coder.CALLS.heads,
)
