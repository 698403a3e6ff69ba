"""From an answer's blocks to a response and its events."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence

from quantserve.api.backend import Events
from quantserve.api.errors import ApiError
from quantserve.api.http.answering import Question
from quantserve.api.http.blocks import Block, BlockReply
from quantserve.api.http.framing import Json
from quantserve.api.http.openai import error_body
from quantserve_proto import inference_pb2 as pb

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class ResponseReply(BlockReply):
    def __init__(self, question: Question, start: pb.Start, streams: Sequence[Events]) -> None:
        super().__init__(question, start, streams)
        self._repeated: Json = question.details
        self._numbers = itertools.count()

    def frame(self, events: list[Json]) -> bytes:
        return super().frame([{**event, "sequence_number": next(self._numbers)} for event in events])

    def opening_events(self) -> bytes:
        response = self._response("in_progress")
        return self.frame([{"type": f"response.{kind}", "response": response} for kind in ("created", "in_progress")])

    def closing_events(self) -> bytes:
        response = self.body()
        return self.frame([{"type": f"response.{response['status']}", "response": response}])

    def error_events(self, error: ApiError) -> bytes:
        """Some clients look for the one event, and some for the other. OpenAI's SDK raises on the nested error."""
        code = "invalid_prompt" if error.status == 400 else "server_error"
        response = self._response("failed") | {"error": {"code": code, "message": str(error)}}
        flat = {"type": "error", "code": error.code, "message": str(error), "param": error.param}
        return self.frame([flat | error_body(error), {"type": "response.failed", "response": response}])

    def body(self) -> Json:
        if self.finish_reason == "length":
            response = self._response("incomplete") | {"incomplete_details": {"reason": "max_output_tokens"}}
        else:
            response = self._response("completed") | {"completed_at": int(time.time())}
        usage = self.usage
        response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        return response

    def opened(self, block: Block) -> list[Json]:
        item = self._item(block) | {"status": "in_progress"}
        added = {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind == "call":
            return [added]
        item["content"] = []
        return [added, {"type": "response.content_part.added", **self._place(block), "part": _part(block)}]

    def grown(self, block: Block, text: str) -> list[Json]:
        return [self._text_event(block, "delta") | {"delta": text}]

    def closed(self, block: Block) -> list[Json]:
        done = {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block)}
        if block.kind == "call":
            return [self._text_event(block, "done") | {"name": block.name, "arguments": block.text}, done]
        part_done = {"type": "response.content_part.done", **self._place(block), "part": _part(block)}
        return [self._text_event(block, "done") | {"text": block.text}, part_done, done]

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self.start.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "output": list(map(self._item, self.blocks)),
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
            "store": False,
            "truncation": "disabled",
            **self._repeated,
        }

    def _item(self, block: Block) -> Json:
        item = {"id": self._item_id(block), "status": "completed" if self._is_whole(block) else "incomplete"}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return {"type": "function_call", **item, **call}
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": [_part(block)]}
        return {"type": "message", **item, "role": "assistant", "content": [_part(block)]}

    def _is_whole(self, block: Block) -> bool:
        if block is not self.blocks[-1] or self.finish_reason == "tool_calls":
            return True
        return self.finish_reason == "stop" and block.kind != "call"

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.start.id}{block.index:04}"

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _text_event(self, block: Block, stage: str) -> Json:
        event = {"type": f"{_EVENTS[block.kind]}.{stage}", **self._place(block)}
        return event | {"logprobs": []} if block.kind == "text" else event


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
