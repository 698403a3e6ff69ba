"""From a Backend's events to OpenAI's JSON. Streamed and whole replies are made of the same deltas."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from typing import Any

from quantserve.api.backend import HEARTBEAT_SECONDS, Events
from quantserve.api.errors import ApiError
from quantserve.api.http.exchange import event
from quantserve.api.http.schema import GenerationBody
from quantserve_proto import inference_pb2 as pb

Json = dict[str, Any]


class Reply(ABC):
    """The answers to one request, which has a stream for each of its prompts."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: GenerationBody, start: pb.Start, streams: Sequence[Events], logprobs: bool) -> None:
        self._streams = streams
        self._n = body.n or 1
        self._logprobs = logprobs
        self._token_ids = body.return_token_ids
        self._include_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._usages: list[pb.Usage] = []
        self._begun: set[int] = set()
        self._head = {
            "id": self.id_prefix + start.id,
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": body.model or start.model,
            "system_fingerprint": start.fingerprint[:16],
        }

    async def chunks(self) -> AsyncIterator[bytes]:
        head = {**self._head, "usage": None} if self._include_usage else self._head
        written = time.monotonic()
        async for index, delta in self._deltas():
            if delta is not None and (choices := self._streamed(index, delta)):
                yield b"".join([event({**head, "choices": [choice]}) for choice in choices])
            elif delta is None or time.monotonic() > written + HEARTBEAT_SECONDS:  # a parser may hold text back
                yield b": keep-alive\n\n"
            else:
                continue
            written = time.monotonic()
        if self._include_usage:
            yield event({**head, "choices": [], "usage": self._usage()})

    async def whole(self) -> Json:
        pieces: defaultdict[int, list[pb.Delta]] = defaultdict(list)
        async for index, delta in self._deltas():
            if delta is not None:
                pieces[index].append(delta)
        choices = [self._whole(index, _joined(pieces[index])) for index in sorted(pieces)]
        return {**self._head, "choices": choices, "usage": self._usage()}

    async def _deltas(self) -> AsyncIterator[tuple[int, pb.Delta | None]]:
        # The prompts run side by side. Only their reading is in turn.
        for prompt, stream in enumerate(self._streams):
            async for received in stream:
                kind = received.WhichOneof("kind")
                if kind == "delta":
                    delta = received.delta
                    yield prompt * self._n + delta.choice, delta
                elif kind == "usage":
                    self._usages.append(received.usage)
                else:
                    yield 0, None
            if len(self._usages) <= prompt:
                raise ApiError(500, "The answer broke off.", code="generation_failed")

    def _usage(self) -> Json:
        prompt = sum(usage.prompt_tokens for usage in self._usages)
        completion = sum(usage.completion_tokens for usage in self._usages)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in self._usages)},
        }

    def _choice(self, index: int, key: str, value: Any, delta: pb.Delta, finish_reason: str | None) -> Json:
        logprobs = self._format_logprobs(delta.logprobs) if self._logprobs else None
        choice = {"index": index, key: value, "logprobs": logprobs, "finish_reason": finish_reason or None}
        if self._token_ids:
            choice["token_ids"] = list(delta.token_ids)
        return choice

    @abstractmethod
    def _streamed(self, index: int, delta: pb.Delta) -> list[Json]: ...

    @abstractmethod
    def _whole(self, index: int, answer: pb.Delta) -> Json: ...

    @abstractmethod
    def _format_logprobs(self, tokens: Sequence[pb.TokenLogprob]) -> Json: ...


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def _streamed(self, index: int, delta: pb.Delta) -> list[Json]:
        return [self._whole(index, delta)]

    def _whole(self, index: int, answer: pb.Delta) -> Json:
        return self._choice(index, "text", answer.text, answer, answer.finish_reason)

    def _format_logprobs(self, tokens: Sequence[pb.TokenLogprob]) -> Json:
        return {
            "tokens": [token.token for token in tokens],
            "token_logprobs": [token.logprob if token.HasField("logprob") else None for token in tokens],
            "top_logprobs": [
                {each.token: each.logprob for each in (*token.top, token)} if token.HasField("logprob") else None
                for token in tokens
            ],
            "text_offset": [token.text_offset for token in tokens],
        }


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _streamed(self, index: int, delta: pb.Delta) -> list[Json]:
        """As OpenAI does, give the role and the finish reason chunks of their own."""
        choices = []
        if index not in self._begun:
            self._begun.add(index)
            choices.append(_bare_choice(index, {"role": "assistant", "content": ""}, None))
        said: Json = {"content": delta.text} if delta.text else {}
        if delta.reasoning:
            said |= _reasoning(delta)
        if delta.tool_calls:
            said["tool_calls"] = [{"index": call.index, **_tool_call(call)} for call in delta.tool_calls]
        if said or delta.logprobs or self._token_ids:
            choices.append(self._choice(index, "delta", said, delta, None))
        if delta.finish_reason:
            choices.append(_bare_choice(index, {}, delta.finish_reason))
        return choices

    def _whole(self, index: int, answer: pb.Delta) -> Json:
        message: Json = {"role": "assistant", "content": answer.text, "refusal": None}
        if answer.reasoning:
            message |= _reasoning(answer)
        if answer.tool_calls:
            message |= {"content": answer.text or None, "tool_calls": list(map(_tool_call, answer.tool_calls))}
        return self._choice(index, "message", message, answer, answer.finish_reason)

    def _format_logprobs(self, tokens: Sequence[pb.TokenLogprob]) -> Json:
        content = [{**_token(token), "top_logprobs": list(map(_token, token.top))} for token in tokens]
        return {"content": content, "refusal": None}


def _joined(deltas: list[pb.Delta]) -> pb.Delta:
    answer = pb.Delta(
        text="".join(delta.text for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        token_ids=[token for delta in deltas for token in delta.token_ids],
        logprobs=[token for delta in deltas for token in delta.logprobs],
        finish_reason=deltas[-1].finish_reason,
    )
    for piece in (call for delta in deltas for call in delta.tool_calls):
        if piece.id:
            answer.tool_calls.append(piece)
        else:
            answer.tool_calls[piece.index].arguments_json += piece.arguments_json
    return answer


def _bare_choice(index: int, delta: Json, finish_reason: str | None) -> Json:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": finish_reason}


def _reasoning(delta: pb.Delta) -> Json:
    """OpenAI has no such field, and clients are split between these two names."""
    return {"reasoning": delta.reasoning, "reasoning_content": delta.reasoning}


def _tool_call(call: pb.ToolCall) -> Json:
    if not call.id:
        return {"function": {"arguments": call.arguments_json}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments_json}}


def _token(token: pb.TokenLogprob) -> Json:
    return {"token": token.token, "logprob": token.logprob, "bytes": list(token.token_bytes)}
