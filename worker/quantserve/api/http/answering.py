"""The way of a request to generate, in every dialect: parse it, start its streams, and reply whole or by events."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from quantserve.api.backend import HEARTBEAT_SECONDS, Events
from quantserve.api.errors import ApiError, renaming
from quantserve.api.front import CallContext
from quantserve.api.http.exchange import parse_body
from quantserve.api.http.framing import KEEP_ALIVE, EventStream, Json, JsonReply
from quantserve.api.limits import check_answer_size, check_generate
from quantserve.api.options import ServerOptions
from quantserve.api.packed import LARGE_BYTES, Packed, Received
from quantserve_proto import inference_pb2 as pb


@dataclass(frozen=True, kw_only=True)
class Question:
    """A parsed body. It may come from another process, so it keeps nothing else of the JSON."""

    request: pb.GenerateRequest
    more_prompts: Sequence[pb.GenerateRequest] = ()  # each has only a prompt, and shares the rest of `request`
    packed: Sequence[Packed[pb.GenerateRequest]] = ()  # if so, `request` has only what a reply reads
    stream: bool
    hides_reasoning: bool = False
    field_names: Mapping[str, str]  # the client's, for `errors.renaming`
    details: Any = None  # whatever else the dialect's reply needs

    def checked(self, options: ServerOptions) -> Question:
        with renaming(self.field_names):
            check_generate(self.request, options)
            check_answer_size(self.request, options, prompts=1 + len(self.more_prompts))
        return self

    def packed_if_large(self) -> Question:
        request = self.request
        if sum(each.ByteSize() for each in (request, *self.more_prompts)) <= LARGE_BYTES:
            return self
        first_prompt = pb.GenerateRequest(prompt=request.prompt, token_ids=request.token_ids)
        request.ClearField("prompt")
        request.ClearField("token_ids")
        shared = Packed.of(request)
        packed = [
            replace(shared, pieces=(*shared.pieces, prompt.SerializeToString()))
            for prompt in (first_prompt, *self.more_prompts)
        ]
        logprobs = request.logprobs if request.HasField("logprobs") else None
        for_reply = pb.GenerateRequest(model=request.model, n=request.n, logprobs=logprobs)
        return replace(self, request=for_reply, more_prompts=(), packed=packed)

    def requests(self) -> Iterator[Received[pb.GenerateRequest]]:
        if self.packed:
            yield from (each if each.is_large else each.unpack() for each in self.packed)
            return
        yield self.request
        for prompt in self.more_prompts:
            request = pb.GenerateRequest()
            request.CopyFrom(self.request)
            request.ClearField("prompt")
            request.ClearField("token_ids")
            request.MergeFrom(prompt)
            yield request


class Reply(ABC):
    """The answers to one question, which has a stream for each of its prompts."""

    keep_alive = KEEP_ALIVE

    def __init__(self, question: Question, start: pb.Start, streams: Sequence[Events]) -> None:
        self.start = start
        self.model = question.request.model or start.model
        self.created = int(time.time())
        self.usage = pb.Usage()  # whole once the streams have ended
        self._streams = streams
        self._n = question.request.n or 1
        self._hides_reasoning = question.hides_reasoning

    async def chunks(self) -> AsyncIterator[bytes]:
        if opening := self.opening_events():
            yield opening
        written = time.monotonic()
        async for index, delta in self._deltas():
            if delta is not None and (events := self.delta_events(index, delta)):
                yield events
            elif delta is None or time.monotonic() > written + HEARTBEAT_SECONDS:  # a parser may hold text back
                yield self.keep_alive
            else:
                continue
            written = time.monotonic()
        yield self.closing_events()

    async def whole(self) -> Json:
        async for index, delta in self._deltas():
            if delta is not None:
                self.collect(index, delta)
        return self.body()

    async def _deltas(self) -> AsyncIterator[tuple[int, pb.Delta | None]]:
        # The prompts run side by side. Only their reading is in turn.
        for prompt, stream in enumerate(self._streams):
            usage = None
            async for received in stream:
                kind = received.WhichOneof("kind")
                if kind == "delta":
                    delta = received.delta
                    if self._hides_reasoning:
                        delta.reasoning = ""
                    yield prompt * self._n + delta.choice, delta
                elif kind == "usage":
                    usage = received.usage
                else:
                    yield 0, None
            if usage is None:
                raise ApiError(500, "The answer broke off.", code="generation_failed")
            for field, count in usage.ListFields():
                setattr(self.usage, field.name, getattr(self.usage, field.name) + count)

    def opening_events(self) -> bytes:
        return b""

    @abstractmethod
    def delta_events(self, index: int, delta: pb.Delta) -> bytes: ...

    @abstractmethod
    def closing_events(self) -> bytes: ...

    @abstractmethod
    def error_events(self, error: ApiError) -> bytes:
        """What ends a stream that has failed."""

    @abstractmethod
    def collect(self, index: int, delta: pb.Delta) -> None:
        """Keep a delta for `body`."""

    @abstractmethod
    def body(self) -> Json: ...


async def answer(
    request: Request, read: Callable[[bytes, ServerOptions], Question], reply_type: type[Reply]
) -> Response:
    call: CallContext = request.state.call
    question = await parse_body(request, partial(_read_and_pack, read))
    caller = replace(call.caller, reads_whole=not question.stream)
    streams, starts = [], []
    with renaming(question.field_names):
        for each in question.requests():
            streams.append(await call.own(call.backend.generate(each, caller)))
            starts.append((await anext(streams[-1])).start)  # a refusal until here is an HTTP status
    reply = reply_type(question, starts[0], streams)
    if question.stream:
        return EventStream(reply.chunks(), reply.error_events)
    return JsonReply(await reply.whole())


def _read_and_pack(read: Callable[[bytes, ServerOptions], Question], raw: bytes, options: ServerOptions) -> Question:
    return read(raw, options).packed_if_large()
