"""Streams what a completion's choices read as the proto's events."""

from __future__ import annotations

import asyncio
import copy
import math
from collections import deque
from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial

from quantserve.api.backend import HEARTBEAT_SECONDS, Events
from quantserve.api.offload import pause
from quantserve.engine.messages import Image, Output
from quantserve.replica.backend.choice import Choice, TokenScore, spell_token
from quantserve.replica.backend.completion import Completion
from quantserve.replica.backend.mailbox import Mailbox
from quantserve.replica.backend.metrics import Stopwatch
from quantserve.text.tokenizer import Tokenizer
from quantserve_proto import inference_pb2 as pb

_LEAST_LOGPROB = -9999.0  # JSON has no infinity
_EVENT_ENTRIES = 256  # tokens, and their alternatives
_EVENT_CHARACTERS = 1 << 16
# The engine checks and copies the prompt for each choice. Many long ones come spaced out, so that it can step between.
_TOKENS_AT_ONCE = 1 << 16
_SUBMIT_SECONDS = 0.005


class EventFeed:
    """Choices read outputs as they come, however slow the client. What it has not taken is merged, up to a size."""

    def __init__(
        self,
        *,
        completion: Completion,
        choices: Sequence[Choice],
        finished: Container[int],
        returns_stop_string: bool,
        mailbox: Mailbox,
        stopwatch: Stopwatch,
        on_engine_done: Callable[[], None],
    ) -> None:
        """`finished` are the indexes of the choices that the client has had to their end, from another replica."""
        self._choices = choices
        self._finished = finished
        self._returns_stop_string = returns_stop_string
        self._prompt_tokens = len(completion.prompt_ids)
        self._event_tokens = _EVENT_ENTRIES // ((completion.sampling.logprobs or 0) + 1)
        self._is_bulky = completion.sampling.logprobs is not None or completion.echo is not None
        self._mailbox = mailbox
        self._stopwatch = stopwatch
        self._on_engine_done = on_engine_done
        self._request_ids: dict[int, int] = {}  # by the index of each choice that the engine works on
        self._backlog: deque[Choice] = deque()  # copies, each with an event's worth of older news
        self._unsent: dict[int, Choice] = {}  # those with news, oldest first
        self._news = asyncio.Event()
        self._error: Exception | None = None
        self._cached_tokens: int | None = None

    @property
    def unfinished(self) -> int:
        return len(self._request_ids)

    async def submit(self, images: Sequence[Image]) -> None:
        requests = {}
        for choice in self._choices:
            if choice.index in self._finished:
                continue
            if choice.finish_reason:  # it was resumed with no room left
                self._unsent[choice.index] = choice
                continue
            requests[choice] = choice.request(images)
            self._request_ids[choice.index] = requests[choice].id
        for count, (choice, request) in enumerate(requests.items()):
            if count and self._prompt_tokens * len(requests) > _TOKENS_AT_ONCE:
                await asyncio.sleep(_SUBMIT_SECONDS)
            if self._error is None:
                self._mailbox.submit(request, partial(self._read, choice))

    def cancel(self, reason: str = "abort") -> None:
        self._stopwatch.break_off(reason, len(self._request_ids))
        for request_id in self._request_ids.values():
            self._mailbox.cancel(request_id)
        self._request_ids.clear()
        self._on_engine_done()

    async def events(self) -> Events:
        """The deltas, and then the usage."""
        heartbeat = asyncio.create_task(self._beat())
        try:
            while self._request_ids or self._unsent or self._backlog:
                if not (self._unsent or self._backlog):
                    self._news.clear()
                    await self._news.wait()
                if self._backlog or (self._unsent and self._is_bulky):
                    older = self._backlog.popleft() if self._backlog else _set_aside(self._oldest_unsent())
                    for event in self._in_pieces(older):
                        yield event
                        # Nothing else here waits, so others would get no turn.
                        is_full = len(event.delta.logprobs) >= self._event_tokens
                        await (pause() if is_full or self._backlog else asyncio.sleep(0))
                elif self._unsent:
                    yield self._take_delta(self._oldest_unsent())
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
            reasoning_tokens=sum(choice.reasoning_tokens for choice in self._choices),
        )
        yield pb.GenerateEvent(usage=usage)

    def _oldest_unsent(self) -> Choice:
        return self._unsent.pop(next(iter(self._unsent)))

    def _in_pieces(self, choice: Choice) -> Iterator[pb.GenerateEvent]:
        """Only a long echo makes more than one. The tokens are all in the last, since a gateway resumes by them."""
        while len(choice.text) > _EVENT_CHARACTERS:
            yield pb.GenerateEvent(delta=pb.Delta(choice=choice.index, text=choice.text[:_EVENT_CHARACTERS]))
            choice.text = choice.text[_EVENT_CHARACTERS:]
        sent = 0
        while len(choice.scores) - sent > len(choice.token_ids) + self._event_tokens:
            event = pb.GenerateEvent(delta=pb.Delta(choice=choice.index, text=choice.text))
            for score in choice.scores[sent : sent + self._event_tokens]:
                _add_score(event.delta, score, choice.tokenizer)
            choice.text = ""
            sent += self._event_tokens
            yield event
        del choice.scores[:sent]
        yield self._take_delta(choice)

    def _take_delta(self, choice: Choice) -> pb.GenerateEvent:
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
            if self._returns_stop_string:
                delta.stop_string = choice.stop_string
        for call in choice.calls:
            entry = delta.tool_calls.add(index=call.index, arguments_json=call.arguments)
            if call.name:
                entry.id = choice.call_id(call)
                entry.name = call.name
        for score in choice.scores:
            _add_score(delta, score, choice.tokenizer)
        choice.clear()
        return event

    def _token_count(self) -> int:
        return sum(choice.token_count for choice in self._choices)

    async def _beat(self) -> None:
        while True:
            before = self._token_count()
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if self._token_count() == before:
                self._news.set()

    def _read(self, choice: Choice, output: Output) -> bool:
        self._news.set()
        # A delta cannot say that its text came after a call that it opens.
        if choice.token_ids and (
            len(choice.token_ids) >= self._event_tokens or (choice.calls and choice.calls[-1].name)
        ):
            self._backlog.append(_set_aside(self._unsent.pop(choice.index)))
        before = choice.token_count
        try:
            has_finished = choice.read(output)
        except Exception as error:  # one request's fault must not stop the mailbox
            self._error = error
            self.cancel("error")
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


def _set_aside(choice: Choice) -> Choice:
    """A copy that has the choice's news, and that later outputs do not change."""
    older = copy.copy(choice)
    choice.clear()
    return older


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
