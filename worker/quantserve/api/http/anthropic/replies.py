"""From an answer's blocks to Anthropic's message and its events."""

from __future__ import annotations

import string

from pydantic_core import from_json, to_json

from quantserve.api.errors import ApiError
from quantserve.api.http.anthropic import error_body
from quantserve.api.http.blocks import Block, BlockReply
from quantserve.api.http.framing import Encoded, Json, named_event

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessageReply(BlockReply):
    keep_alive = named_event({"type": "ping"})

    def opening_events(self) -> bytes:
        usage = {"input_tokens": self.start.prompt_tokens, "output_tokens": 0}
        message: Json = self._head() | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return named_event({"type": "message_start", "message": message})

    def closing_events(self) -> bytes:
        delta = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return self.frame([delta, {"type": "message_stop"}])

    def error_events(self, error: ApiError) -> bytes:
        return named_event(error_body(error))

    def body(self) -> Json:
        content = list(map(self._content, self.blocks))
        return self._head() | {"content": content, **self._ending(), "usage": self._usage()}

    def opened(self, block: Block) -> list[Json]:
        content = self._content(block)
        if block.kind == "reasoning":
            content["signature"] = ""
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def grown(self, block: Block, text: str) -> list[Json]:
        if block.kind == "call":
            return []  # it comes when it closes: of invalid JSON, the SDK would take the valid beginning for the whole
        key = "thinking" if block.kind == "reasoning" else "text"
        return [_delta_event(block, {"type": f"{key}_delta", key: text})]

    def closed(self, block: Block) -> list[Json]:
        events = [{"type": "content_block_stop", "index": block.index}]
        if block.kind == "reasoning":
            events.insert(0, _delta_event(block, {"type": "signature_delta", "signature": self.start.id}))
        elif block.kind == "call":
            events.insert(0, _delta_event(block, {"type": "input_json_delta", "partial_json": self._input(block)}))
        return events

    def _head(self) -> Json:
        return {"id": f"msg_{self.start.id}", "type": "message", "role": "assistant", "model": self.model}

    def _content(self, block: Block) -> Json:
        if block.kind == "call":
            arguments = Encoded(self._input(block).encode())
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
        if block.kind == "reasoning":
            # Nothing checks the signature, but clients drop a thought that has none.
            return {"type": "thinking", "thinking": block.text, "signature": self.start.id}
        return {"type": "text", "text": block.text}

    def _input(self, call: Block) -> str:
        """A JSON object, whatever the model wrote."""
        written = call.text or "{}"
        if _read_object(written) is not None:
            return written
        is_cut = call is self.blocks[-1] and (self.finish_reason == "length" or self.stop_string)
        if is_cut:  # a number at the end might have gone on
            return to_json(_read_object(written.rstrip(string.digits), partial=True) or {}).decode()
        return to_json({"arguments": written}).decode()

    def _ending(self) -> Json:
        if self.stop_string and self.finish_reason == "stop":
            return {"stop_reason": "stop_sequence", "stop_sequence": self.stop_string}
        return {"stop_reason": _STOP_REASONS[self.finish_reason], "stop_sequence": None}

    def _usage(self) -> Json:
        """Here the input does not count what the cache supplied."""
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


def _delta_event(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _read_object(text: str, *, partial: bool = False) -> Json | None:
    try:
        value = from_json(text, allow_partial=partial, allow_inf_nan=False)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
