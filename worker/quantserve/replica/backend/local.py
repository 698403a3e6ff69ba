"""The Backend over this process's own engine."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from google.protobuf.message import DecodeError
from prometheus_client import CollectorRegistry

from quantserve.api.backend import Caller, Events
from quantserve.api.errors import ApiError, model_not_found
from quantserve.api.limits import check_ranges
from quantserve.api.options import ChatOptions
from quantserve.errors import InvalidRequest
from quantserve.replica.backend.job import JobMaker, check_token_ids
from quantserve.replica.backend.mailbox import Mailbox
from quantserve.replica.backend.metrics import Metrics, Stopwatch
from quantserve.replica.backend.run import Run
from quantserve_proto import inference_pb2 as pb
from quantserve_proto.relay_pb2 import Progress, RelayRequest, ResumeState

if TYPE_CHECKING:
    from quantserve.replica.replica import Replica

log = logging.getLogger(__name__)

_TOKENIZE_LIMIT = 1 << 18  # callers tokenize to learn that a text is too long, so this exceeds most contexts


class LocalBackend:
    def __init__(
        self, replica: Replica, served_names: Sequence[str], options: ChatOptions, registry: CollectorRegistry
    ) -> None:
        self._engine = replica.engine
        self._fingerprint = replica.fingerprint
        self._names = list(served_names)
        self._max_queued = options.max_queued_requests
        self._created = int(time.time())
        self._jobs = JobMaker(replica, options)
        self._metrics = Metrics(registry, replica.engine, self._names[0])
        self._preparing = 0  # answers that are admitted, and that the engine has not seen yet
        self._runs: set[Run] = set()
        if self._jobs.prompts.tokenizer is None:
            log.warning("The model has no tokenizer, so it takes only token ids. --tokenizer names one.")
        elif self._jobs.prompts.template is None:
            log.warning("The model has no chat template, so chat requests will fail. --chat-template gives one.")

    @cached_property
    def _mailbox(self) -> Mailbox:
        return Mailbox()  # on first use, because it belongs to the event loop

    def generate(self, request: pb.GenerateRequest, caller: Caller) -> Events:
        return self._stream(request, None, {}, caller.cache_salt, resumable=False)

    def relay(self, request: RelayRequest, caller: Caller) -> Events:
        state = self._read_state(request.resume_state) if request.resume_state else None
        # The caller's own salt goes first, so that no key can name its way into another's cache.
        salt = caller.cache_salt + request.cache_salt
        return self._stream(request.request, state, request.progress if state else {}, salt, resumable=True)

    async def tokenize(self, request: pb.TokenizeRequest, caller: Caller) -> pb.TokenizeResponse:
        self._check_name(request.model)
        jobs, limit = self._jobs, max(_TOKENIZE_LIMIT, self._engine.max_model_len)
        with self._place_in_queue(1):
            files = await jobs.images.load(request.messages)
            ids, _ = await asyncio.to_thread(lambda: jobs.images.place(jobs.prompts.encode(request, limit), files))
        return pb.TokenizeResponse(token_ids=ids, max_model_len=self._engine.max_model_len)

    async def detokenize(self, request: pb.DetokenizeRequest, caller: Caller) -> pb.DetokenizeResponse:
        self._check_name(request.model)
        tokenizer = self._jobs.prompts.need_tokenizer("tokens")
        if len(request.token_ids) > (limit := max(_TOKENIZE_LIMIT, self._engine.max_model_len)):
            raise InvalidRequest(f"tokens may have at most {limit} entries.", "tokens")
        check_token_ids(request.token_ids, self._engine.vocab_size, "tokens")
        return pb.DetokenizeResponse(text=await asyncio.to_thread(tokenizer.decode, request.token_ids, False))

    async def list_models(self, caller: Caller) -> list[pb.Model]:
        limit = self._engine.max_model_len
        return [
            pb.Model(name=name, created=self._created, max_model_len=limit, fingerprint=self._fingerprint)
            for name in self._names
        ]

    async def _stream(
        self,
        request: pb.GenerateRequest,
        state: ResumeState | None,
        progress: Mapping[int, Progress],
        cache_salt: bytes,
        resumable: bool,
    ) -> Events:
        self._check_name(request.model)
        with self._place_in_queue(request.n or 1):
            run = await self._prepare(request, state, progress, cache_salt)
        self._runs.add(run)
        try:
            run.submit()
            state = run.job.state
            start = pb.Start(id=state.id, model=request.model or self._names[0], fingerprint=self._fingerprint)
            if resumable:
                start.resume_state = state.SerializeToString()
            yield pb.GenerateEvent(start=start)
            async with aclosing(run.events()) as events:
                async for event in events:
                    yield event
        finally:
            run.cancel()
            self._runs.discard(run)

    async def _prepare(
        self,
        request: pb.GenerateRequest,
        state: ResumeState | None,
        progress: Mapping[int, Progress],
        cache_salt: bytes,
    ) -> Run:
        stopwatch, mailbox = Stopwatch(self._metrics), self._mailbox
        files = await self._jobs.images.load(request.messages)

        def prepare() -> Run:
            job = self._jobs.make(request, files, state, cache_salt)
            return Run(job, progress, self._jobs.prompts.tokenizer, self._engine, mailbox, stopwatch)

        return await asyncio.to_thread(prepare)

    @contextmanager
    def _place_in_queue(self, answers: int) -> Iterator[None]:
        admitted = self._preparing + sum(run.unfinished for run in self._runs)
        if admitted - self._engine.stats.running >= self._max_queued:
            message = f"{self._max_queued} requests are already waiting (--max-queued-requests). Try again shortly."
            raise ApiError(429, message, code="queue_full", retry_after=1)
        self._preparing += answers
        try:
            yield
        finally:
            self._preparing -= answers

    def _check_name(self, name: str) -> None:
        if name and name not in self._names:
            raise model_not_found(name)

    def _read_state(self, raw: bytes) -> ResumeState:
        try:
            state = ResumeState.FromString(raw)
        except DecodeError:
            raise InvalidRequest("The resume state is damaged.", "resume_state") from None
        if state.fingerprint != self._fingerprint:
            raise ApiError(409, "This replica holds another model than the one that began the answer.")
        check_ranges(state.defaults)
        return state
