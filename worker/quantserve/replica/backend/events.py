"""Streams what a completion's choices read as the proto's events."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Sequence
from functools import partial

from quantserve.api.backend import HEARTBEAT_SECONDS, Events
from quantserve.engine.messages import Image, Output
from quantserve.replica.backend.choice import Choice, TokenScore, spell_token
from quantserve.replica.backend.mailbox import Mailbox
from quantserve.replica.backend.metrics import Stopwatch
from quantserve.text.tokenizer import Tokenizer
from quantserve_proto import inference_pb2 as pb

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class EventFeed:
    """Choices read outputs as they come, however slow the client. What it has not taken grows into one event each."""

    def __init__(
        self,
        *,
        choices: Sequence[Choice],
        prompt_tokens: int,
        earlier_tokens: int,
        mailbox: Mailbox,
        stopwatch: Stopwatch,
        on_engine_done: Callable[[], None],
    ) -> None:
        """`earlier_tokens` are those of the choices that another replica finished."""
        self._choices = choices
        self._prompt_tokens = prompt_tokens
        self._earlier_tokens = earlier_tokens
        self._mailbox = mailbox
        self._stopwatch = stopwatch
        self._on_engine_done = on_engine_done
        self._request_ids: dict[int, int] = {}  # by the index of each choice that the engine works on
        self._unsent: dict[int, Choice] = {}  # those with news, oldest first
        self._news = asyncio.Event()
        self._error: Exception | None = None
        self._cached_tokens: int | None = None

    @property
    def unfinished(self) -> int:
        return len(self._request_ids)

    def submit(self, images: Sequence[Image]) -> None:
        for choice in self._choices:
            if choice.finish_reason:  # it was resumed with no room left
                self._unsent[choice.index] = choice
                continue
            request = choice.request(images)
            self._request_ids[choice.index] = request.id
            self._mailbox.submit(request, partial(self._read, choice))

    def cancel(self) -> None:
        for request_id in self._request_ids.values():
            self._mailbox.cancel(request_id)
        self._request_ids.clear()
        self._on_engine_done()

    async def events(self) -> Events:
        """The deltas, and then the usage."""
        heartbeat = asyncio.create_task(self._beat())
        try:
            while self._request_ids or self._unsent:
                if not self._unsent:
                    self._news.clear()
                    await self._news.wait()
                if self._unsent:
                    oldest = next(iter(self._unsent))
                    yield _take_delta(self._unsent.pop(oldest))
                elif self._error is None:
                    yield pb.GenerateEvent()
        finally:
            heartbeat.cancel()
        if self._error is not None:
            raise self._error
        usage = pb.Usage(
            prompt_tokens=self._prompt_tokens,
            completion_tokens=self._token_count(),
            cached_tokens=min(self._cached_tokens or 0, self._prompt_tokens),
        )
        yield pb.GenerateEvent(usage=usage)

    def _token_count(self) -> int:
        return self._earlier_tokens + sum(choice.token_count for choice in self._choices)

    async def _beat(self) -> None:
        while True:
            before = self._token_count()
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if self._token_count() == before:
                self._news.set()

    def _read(self, choice: Choice, output: Output) -> bool:
        self._news.set()
        before = choice.token_count
        try:
            has_finished = choice.read(output)
        except Exception as error:  # one request's fault must not stop the mailbox
            self._error = error
            self.cancel()
            return True
        self._unsent[choice.index] = choice
        if self._cached_tokens is None:
            self._cached_tokens = output.cached_tokens
        self._stopwatch.step(choice.index, output.scheduled_at, self._prompt_tokens, choice.token_count - before)
        if has_finished:
            self._stopwatch.finish(choice.index, choice.finish_reason, self._prompt_tokens)
            del self._request_ids[choice.index]
            if not self._request_ids:
                self._on_engine_done()
        return has_finished


def _take_delta(choice: Choice) -> pb.GenerateEvent:
    # This runs for every token, and setting a field costs as much when it is empty.
    event = pb.GenerateEvent()
    delta = event.delta
    delta.choice = choice.index
    delta.text = choice.text
    delta.token_ids.extend(choice.token_ids)
    if choice.reasoning:
        delta.reasoning = choice.reasoning
    if choice.finish_reason:
        delta.finish_reason = choice.finish_reason
    for call in choice.calls:
        entry = delta.tool_calls.add(index=call.index, arguments_json=call.arguments)
        if call.name:
            entry.id = choice.call_id(call)
            entry.name = call.name
    for score in choice.scores:
        _add_score(delta, score, choice.tokenizer)
    choice.clear()
    return event


def _add_score(delta: pb.Delta, score: TokenScore, tokenizer: Tokenizer | None) -> None:
    entry = delta.logprobs.add(text_offset=score.text_offset)
    if score.logprobs is None:
        _describe(entry, score.token_id, None, tokenizer)
        return
    _describe(entry, score.token_id, score.logprobs.chosen, tokenizer)
    for token, logprob in score.logprobs.top:
        _describe(entry.top.add(), token, logprob, tokenizer)


def _describe(entry: pb.TokenLogprob, token: int, logprob: float | None, tokenizer: Tokenizer | None) -> None:
    entry.token_id = token
    entry.token, entry.token_bytes = spell_token(tokenizer, token)
    if logprob is not None:
        entry.logprob = logprob if math.isfinite(logprob) else _LEAST_LOGPROB
