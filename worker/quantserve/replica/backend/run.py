"""A job while the engine works on it."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Mapping
from functools import partial

from quantserve.api.backend import HEARTBEAT_SECONDS, Events
from quantserve.engine.messages import Output, Request, TokenEngine
from quantserve.errors import InvalidRequest
from quantserve.replica.backend.answer import Answer
from quantserve.replica.backend.job import Job, check_token_ids
from quantserve.replica.backend.mailbox import Mailbox
from quantserve.replica.backend.metrics import Stopwatch
from quantserve.text.tokenizer import Tokenizer
from quantserve_proto import inference_pb2 as pb
from quantserve_proto.relay_pb2 import Progress


class Run:
    """Reads outputs as they come, however slow the client. What it has not taken yet grows into one event a choice."""

    def __init__(
        self,
        job: Job,
        progress: Mapping[int, Progress],
        tokenizer: Tokenizer | None,
        engine: TokenEngine,
        mailbox: Mailbox,
        stopwatch: Stopwatch,
    ) -> None:
        self.job = job
        self._engine = engine
        self._mailbox = mailbox
        self._stopwatch = stopwatch
        self._unfinished: dict[int, Request] = {}
        self._unsent: dict[int, pb.GenerateEvent] = {}
        self._news = asyncio.Event()
        self._error: Exception | None = None
        self._cached_tokens: int | None = None
        self._answers = [Answer(job, choice, tokenizer) for choice in range(job.request.n or 1)]
        for answer in self._answers:
            self._prepare(answer, progress[answer.choice] if answer.choice in progress else Progress())

    @property
    def unfinished(self) -> int:
        return len(self._unfinished)

    def _prepare(self, answer: Answer, progress: Progress) -> None:
        job, resumed = self.job, list(progress.token_ids)
        if progress.finished:
            answer.tokens = len(resumed)
            return
        sampling = dataclasses.replace(job.sampling, choice=answer.choice)
        if resumed:
            sampling = dataclasses.replace(sampling, prompt_logprobs=None)
            check_token_ids(resumed, self._engine.vocab_size, "progress")
            answer.read(Output(-1, resumed), pb.Delta())
            if answer.finish_reason or len(resumed) >= sampling.max_tokens:
                raise InvalidRequest("The answer to be resumed has already ended.", "progress")
        self._unfinished[answer.choice] = Request(
            prompt=job.prompt_ids,
            sampling=sampling,
            resumed=resumed,
            grammar=job.grammar,
            images=job.images,
            cache_salt=job.cache_salt,
        )

    def submit(self) -> None:
        for choice, request in self._unfinished.items():
            self._mailbox.readers[request.id] = partial(self._read, self._answers[choice])
            self._engine.submit(request, self._mailbox.post)

    def cancel(self) -> None:
        while self._unfinished:
            _, request = self._unfinished.popitem()
            self._mailbox.readers.pop(request.id, None)
            self._engine.cancel(request.id)

    async def events(self) -> Events:
        heartbeat = asyncio.create_task(self._beat())
        try:
            while self._unfinished or self._unsent:
                if not self._unsent:
                    self._news.clear()
                    await self._news.wait()
                if self._unsent:
                    yield self._unsent.pop(next(iter(self._unsent)))
                elif not self._error:
                    yield pb.GenerateEvent()
        finally:
            heartbeat.cancel()
        if self._error:
            raise self._error
        usage = pb.Usage(
            prompt_tokens=len(self.job.prompt_ids),
            completion_tokens=sum(answer.tokens for answer in self._answers),
            cached_tokens=min(self._cached_tokens or 0, len(self.job.prompt_ids)),
        )
        yield pb.GenerateEvent(usage=usage)

    async def _beat(self) -> None:
        while True:
            before = [answer.tokens for answer in self._answers]
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if before == [answer.tokens for answer in self._answers]:
                self._news.set()

    def _read(self, answer: Answer, output: Output) -> None:
        if answer.choice not in self._unfinished:
            return
        self._news.set()
        try:
            if output.error:
                raise output.error
            self._add(answer, output)
        except Exception as error:  # one request's fault must not stop the mailbox
            self._error = error
            self.cancel()

    def _add(self, answer: Answer, output: Output) -> None:
        if (event := self._unsent.get(answer.choice)) is None:
            event = self._unsent[answer.choice] = pb.GenerateEvent()
            event.delta.choice = answer.choice
        if self._cached_tokens is None:
            self._cached_tokens = output.cached_tokens
        before = answer.tokens
        answer.read(output, event.delta)
        self._stopwatch.step(answer.choice, output.scheduled_at, len(self.job.prompt_ids), answer.tokens - before)
        if answer.finish_reason:
            self._stopwatch.finish(answer.choice, answer.finish_reason, len(self.job.prompt_ids))
            request = self._unfinished.pop(answer.choice)
            del self._mailbox.readers[request.id]
            if not output.finish_reason:
                self._engine.cancel(request.id)
