"""From a Backend's events to OpenAI's JSON. Streamed and whole replies are made of the same deltas."""

from __future__ import annotations

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from quantserve.api.backend import Events
from quantserve.api.errors import ApiError
from quantserve.api.http.answering import Question, Reply
from quantserve.api.http.framing import Json, LongList, event
from quantserve.api.http.openai import error_body
from quantserve_proto import inference_pb2 as pb


@dataclass(frozen=True, kw_only=True)
class Details:
    include_usage: bool
    token_ids: bool
    tokens_as_ids: bool


class _Answer:
    """One choice of a whole reply. Its long lists are encoded as they come, and not all at once at the end."""

    def __init__(self) -> None:
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self.calls: list[tuple[pb.ToolCall, list[str]]] = []  # with the pieces of its arguments
        self.token_ids = LongList()
        self.logprobs: defaultdict[str, LongList] = defaultdict(LongList)
        self.finish_reason = ""

    def add(self, delta: pb.Delta) -> None:
        self.text.append(delta.text)
        self.reasoning.append(delta.reasoning)
        for call in delta.tool_calls:
            if call.id:
                self.calls.append((pb.ToolCall(id=call.id, name=call.name), []))
            self.calls[call.index][1].append(call.arguments_json)
        self.finish_reason = delta.finish_reason


class ChoicesReply(Reply):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, question: Question, start: pb.Start, streams: Sequence[Events]) -> None:
        super().__init__(question, start, streams)
        self._details: Details = question.details
        self._has_logprobs = question.request.HasField("logprobs")
        self._answers: defaultdict[int, _Answer] = defaultdict(_Answer)
        self._begun: set[int] = set()
        self._head: Json = {
            "id": self.id_prefix + start.id,
            "object": self.chunk_object if question.stream else self.whole_object,
            "created": self.created,
            "model": self.model,
            "system_fingerprint": start.fingerprint[:16],
        }
        if self._details.include_usage:
            self._head["usage"] = None

    def delta_events(self, index: int, delta: pb.Delta) -> bytes:
        return b"".join([event({**self._head, "choices": [choice]}) for choice in self._streamed(index, delta)])

    def closing_events(self) -> bytes:
        usage = event({**self._head, "choices": [], "usage": self._usage()}) if self._details.include_usage else b""
        return usage + b"data: [DONE]\n\n"

    def error_events(self, error: ApiError) -> bytes:
        return event(error_body(error))

    def collect(self, index: int, delta: pb.Delta) -> None:
        answer = self._answers[index]
        answer.add(delta)
        if self._details.token_ids:
            answer.token_ids.extend(delta.token_ids)
        if self._has_logprobs:
            for name, items in self._logprob_lists(delta.logprobs).items():
                answer.logprobs[name].extend(items)

    def body(self) -> Json:
        choices = []
        for index, answer in sorted(self._answers.items()):
            logprobs = self._logprobs(answer.logprobs) if self._has_logprobs else None
            choice = {"index": index, **self._whole(answer), "logprobs": logprobs}
            choice["finish_reason"] = answer.finish_reason
            if self._details.token_ids:
                choice["token_ids"] = answer.token_ids
            choices.append(choice)
        return {**self._head, "choices": choices, "usage": self._usage()}

    def _usage(self) -> Json:
        usage = self.usage
        counts = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
        if usage.reasoning_tokens:
            counts["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
        return counts

    def _choice(self, index: int, key: str, value: Any, delta: pb.Delta, finish_reason: str | None) -> Json:
        logprobs = self._logprobs(self._logprob_lists(delta.logprobs)) if self._has_logprobs else None
        choice = {"index": index, key: value, "logprobs": logprobs, "finish_reason": finish_reason or None}
        if self._details.token_ids:
            choice["token_ids"] = list(delta.token_ids)
        return choice

    def _name(self, token: pb.TokenLogprob) -> str:
        return f"token_id:{token.token_id}" if self._details.tokens_as_ids else token.token

    def _logprobs(self, lists: Json) -> Json:
        return dict(lists)

    @abstractmethod
    def _streamed(self, index: int, delta: pb.Delta) -> list[Json]: ...

    @abstractmethod
    def _whole(self, answer: _Answer) -> Json: ...

    @abstractmethod
    def _logprob_lists(self, tokens: Sequence[pb.TokenLogprob]) -> dict[str, list[Any]]: ...


class CompletionReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def _streamed(self, index: int, delta: pb.Delta) -> list[Json]:
        return [self._choice(index, "text", delta.text, delta, delta.finish_reason)]

    def _whole(self, answer: _Answer) -> Json:
        return {"text": "".join(answer.text)}

    def _logprob_lists(self, tokens: Sequence[pb.TokenLogprob]) -> dict[str, list[Any]]:
        return {
            "tokens": list(map(self._name, tokens)),
            "token_logprobs": [token.logprob if token.HasField("logprob") else None for token in tokens],
            "top_logprobs": [
                {self._name(each): each.logprob for each in (*token.top, token)} if token.HasField("logprob") else None
                for token in tokens
            ],
            "text_offset": [token.text_offset for token in tokens],
        }


class ChatReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _streamed(self, index: int, delta: pb.Delta) -> list[Json]:
        """As OpenAI does, give the role and the finish reason chunks of their own."""
        choices = []
        if index not in self._begun:
            self._begun.add(index)
            choices.append(_bare_choice(index, {"role": "assistant", "content": ""}, None))
        said: Json = {"content": delta.text} if delta.text else {}
        if delta.reasoning:
            said |= _reasoning(delta.reasoning)
        if delta.tool_calls:
            calls = delta.tool_calls
            said["tool_calls"] = [{"index": call.index, **_tool_call(call, call.arguments_json)} for call in calls]
        if said or delta.logprobs or self._details.token_ids:
            choices.append(self._choice(index, "delta", said, delta, None))
        if delta.finish_reason:
            choices.append(_bare_choice(index, {}, delta.finish_reason))
        return choices

    def _whole(self, answer: _Answer) -> Json:
        text = "".join(answer.text)
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if reasoning := "".join(answer.reasoning):
            message |= _reasoning(reasoning)
        if answer.calls:
            message["content"] = text or None
            message["tool_calls"] = [_tool_call(call, "".join(pieces)) for call, pieces in answer.calls]
        return {"message": message}

    def _logprobs(self, lists: Json) -> Json:
        return {**lists, "refusal": None}

    def _logprob_lists(self, tokens: Sequence[pb.TokenLogprob]) -> dict[str, list[Any]]:
        return {"content": [{**self._token(each), "top_logprobs": list(map(self._token, each.top))} for each in tokens]}

    def _token(self, token: pb.TokenLogprob) -> Json:
        return {"token": self._name(token), "logprob": token.logprob, "bytes": list(token.token_bytes)}


def _bare_choice(index: int, delta: Json, finish_reason: str | None) -> Json:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": finish_reason}


def _reasoning(text: str) -> Json:
    """OpenAI has no such field, and clients are split between these two names."""
    return {"reasoning": text, "reasoning_content": text}


def _tool_call(call: pb.ToolCall, arguments: str) -> Json:
    if not call.id:
        return {"function": {"arguments": arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
