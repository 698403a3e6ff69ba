"""The Backend over this process's own engine."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from google.protobuf.message import DecodeError
from prometheus_client import CollectorRegistry

from quantserve.api.backend import HEARTBEAT_SECONDS, Caller, Events
from quantserve.api.errors import ApiError, model_not_found
from quantserve.api.features import own_features
from quantserve.api.offload import in_thread
from quantserve.api.options import ChatOptions
from quantserve.api.packed import Packed, Received
from quantserve.engine.messages import Image
from quantserve.errors import InvalidRequest
from quantserve.replica.backend import pooling
from quantserve.replica.backend.choice import Choice
from quantserve.replica.backend.completion import Completion, check_token_ids
from quantserve.replica.backend.events import EventFeed
from quantserve.replica.backend.image_memory import ImageLease, ImageMemory
from quantserve.replica.backend.mailbox import AsyncMailbox
from quantserve.replica.backend.metrics import ReplicaMetrics, Stopwatch
from quantserve.replica.backend.prepare import CompletionMaker, CompletionMakers
from quantserve.replica.backend.prompts import LONGEST_TOKENIZED, check_characters
from quantserve.replica.backend.unpacking import unpack_prompt, unpack_texts
from quantserve.replica.pooling.results import check_task
from quantserve.replica.variants import Variant
from quantserve.sampling import PARAMETERS
from quantserve_proto import inference_pb2 as pb
from quantserve_proto.relay_pb2 import Progress, RelayRequest, ResumeState

if TYPE_CHECKING:
    from quantserve.replica.replica import Replica

log = logging.getLogger(__name__)


class LocalBackend:
    def __init__(
        self, replica: Replica, served_names: Sequence[str], options: ChatOptions, registry: CollectorRegistry
    ) -> None:
        self._engine = replica.engine
        self._plan = replica.plan
        self._pooling_prompts = replica.pooling_prompts
        self._variants = replica.variants
        self._names = list(served_names)
        self._max_queued = options.max_queued_requests
        self._created = int(time.time())
        self._tokenize_limit = max(LONGEST_TOKENIZED, replica.engine.max_model_len)
        self._tokenizer = replica.tokenizer
        self._makers = CompletionMakers(replica, options, replica.generation)
        if self._pooling_prompts is None:
            self._makers[None].index_vocabulary()
        self._images = self._makers[None].images
        self._image_memory = ImageMemory(options)
        self._metrics = ReplicaMetrics(registry, replica.engine, self._names[0])
        self._feeds: dict[EventFeed | pooling.TimedBatch, bytes] = {}  # with their tenants
        self._preparing: Counter[bytes] = Counter()  # choices, by tenant
        if replica.tokenizer is None:
            log.warning("The model has no tokenizer, so it takes only token ids. --tokenizer names one.")
        elif replica.template is None and self._pooling_prompts is None:
            log.warning("The model has no chat template, so chat requests will fail. --chat-template gives one.")

    @cached_property
    def _mailbox(self) -> AsyncMailbox:
        return AsyncMailbox(self._engine)  # on first use, because it belongs to the event loop

    def generate(self, request: Received[pb.GenerateRequest], caller: Caller) -> Events:
        return self._stream(request, caller)

    def relay(self, request: Received[RelayRequest], caller: Caller) -> Events:
        return self._stream(request, caller)

    async def embed(self, request: Received[pb.EmbedRequest], caller: Caller) -> pb.EmbedResponse:
        return await self._pool("embed", request, caller, pooling.embed_prompts, pooling.embed_response)

    async def rerank(self, request: Received[pb.RerankRequest], caller: Caller) -> pb.RerankResponse:
        return await self._pool("rerank", request, caller, pooling.rerank_prompts, pooling.rerank_response)

    async def tokenize(self, request: Received[pb.TokenizeRequest], caller: Caller) -> pb.TokenizeResponse:
        maker = self._maker_for(request.model)
        images = self._images
        with self._place_in_queue(1, caller.tenant), ImageLease(self._image_memory) as lease:
            opened: pb.TokenizeRequest
            opened, taken = await unpack_prompt(request, maker.prompts, self._engine.max_model_len)
            files = await images.load(opened.messages, lease.count_file_bytes, taken)
            await in_thread(check_characters, opened, self._engine.max_model_len)
            template_ids = await in_thread(maker.prompts.encode, opened, self._tokenize_limit)
            ids, _ = await in_thread(images.place, template_ids, files)
            for file in files:
                await self._image_memory.run_decoder(images.check, file)
        return pb.TokenizeResponse(token_ids=ids, max_model_len=self._engine.max_model_len)

    async def detokenize(self, request: pb.DetokenizeRequest, caller: Caller) -> pb.DetokenizeResponse:
        tokenizer = self._maker_for(request.model).prompts.need_tokenizer("tokens")
        if len(request.token_ids) > self._tokenize_limit:
            raise InvalidRequest(f"tokens may have at most {self._tokenize_limit} entries.", "tokens")
        check_token_ids(request.token_ids, self._engine.vocab_size, "tokens")
        return pb.DetokenizeResponse(text=await in_thread(tokenizer.decode, request.token_ids, False))

    async def list_models(self, caller: Caller) -> list[pb.Model]:
        variants = dict.fromkeys(self._names, self._variants[None]) | self._variants.served
        return [
            pb.Model(
                name=name,
                created=self._created,
                max_model_len=self._engine.max_model_len,
                fingerprint=variant.fingerprint,
                features=own_features(),
                parent="" if name in self._names else self._names[0],
                task=self._plan.task,
            )
            for name, variant in variants.items()
        ]

    async def _pool(
        self,
        task: str,
        received: Received[Any],
        caller: Caller,
        make_prompts: Callable[..., Any],
        make_response: Callable[..., Any],
    ) -> Any:
        self._maker_for(received.model)
        check_task(self._plan, task)
        stopwatch = Stopwatch(self._metrics)
        with self._place_in_queue(1, caller.tenant):
            request: Any = await unpack_texts(received, self._engine.max_model_len)
            prompts = await in_thread(make_prompts, request, self._plan, self._pooling_prompts)
        batch = pooling.TimedBatch(self._mailbox, prompts, caller, request.priority, stopwatch)
        self._feeds[batch] = caller.tenant
        try:
            pooled = await batch.run()
        finally:
            del self._feeds[batch]
        response = await in_thread(make_response, request, self._plan, pooled)
        response.model = request.model or self._names[0]
        response.prompt_tokens = sum(len(prompt.ids) for prompt in prompts)
        return response

    async def _stream(self, received: Received[Any], caller: Caller) -> Events:
        """Of a GenerateRequest or a RelayRequest."""
        stopwatch = Stopwatch(self._metrics)
        if isinstance(received, Packed):  # unpacking measures the prompt, and these two refusals come first
            self._maker_for(received.model)
            check_task(self._plan, "generate")
        request: Any
        request, taken = await unpack_prompt(received, self._makers[None].prompts, self._engine.max_model_len)
        relayed = None
        if isinstance(request, RelayRequest):
            relayed, request = request, request.request
            caller = caller.on_behalf_of(relayed.cache_salt, relayed.key_priority)
        with self._using(request.model) as maker, ImageLease(self._image_memory) as lease:
            check_task(self._plan, "generate")
            state = None
            progress: Mapping[int, Progress] = {}
            if relayed is not None and relayed.resume_state:
                state = _read_state(relayed, maker.variant)
                progress = relayed.progress
            with self._place_in_queue(request.n or 1, caller.tenant):
                files = await self._images.load(request.messages, lease.count_file_bytes, taken)
                completion, choices = await in_thread(self._prepare, maker, request, files, state, progress, caller)
                if files:
                    async with aclosing(_wait_for_room(lease, completion.pixel_bytes)) as heartbeats:
                        async for heartbeat in heartbeats:
                            if state is not None:  # a new answer may yet be a 400, so it must not begin
                                yield heartbeat
                images = await self._decode(completion, files)
            feed = EventFeed(
                completion=completion,
                choices=choices,
                finished={index for index, each in progress.items() if each.finished},
                returns_stop_string=request.return_stop_string,
                mailbox=self._mailbox,
                stopwatch=stopwatch,
                on_engine_done=lease.release_pixels,  # a client that stops reading must not keep others waiting
            )
            self._feeds[feed] = caller.tenant
            try:
                await feed.submit(images)
                del received, taken, files, images  # now only the engine holds the pixels, and they go when it is done
                start = pb.Start(id=completion.id, model=request.model or self._names[0])
                start.fingerprint = maker.variant.fingerprint
                start.prompt_tokens = len(completion.prompt_ids)
                if relayed is not None:
                    start.resume_state = completion.resume_state
                yield pb.GenerateEvent(start=start)
                async with aclosing(feed.events()) as events:
                    async for event in events:
                        yield event
            finally:
                feed.cancel()
                del self._feeds[feed]

    def _prepare(
        self,
        maker: CompletionMaker,
        request: pb.GenerateRequest,
        files: list[bytes],
        state: ResumeState | None,
        progress: Mapping[int, Progress],
        caller: Caller,
    ) -> tuple[Completion, list[Choice]]:
        completion = maker.make(request, files, resumed=state, cache_salt=caller.cache_salt)
        completion = replace(completion, tenant=caller.tenant, tenant_priority=caller.priority)
        if caller.request_id:  # the prompts of a list arrive one by one, under one id
            completion = replace(completion, group=hash((caller.cache_salt, caller.request_id)))
        choices = []
        for index in range(completion.n):
            choice = Choice(completion, index, self._tokenizer)
            if state is not None:
                received = progress.get(index, Progress())
                check_token_ids(received.token_ids, self._engine.vocab_size, "progress")
                choice.resume(list(received.token_ids))
            choices.append(choice)
        return completion, choices

    async def _decode(self, completion: Completion, files: list[bytes]) -> list[Image]:
        decode = partial(self._images.decode, may_use_child=True)
        return [
            await self._image_memory.run_decoder(decode, file, span, completion.cache_salt)
            for file, span in zip(files, completion.image_spans, strict=True)
        ]

    @contextmanager
    def _place_in_queue(self, choices: int, tenant: bytes) -> Iterator[None]:
        admitted = self._metrics.preparing + sum(feed.unfinished for feed in self._feeds)
        if admitted - self._engine.stats.running >= self._max_queued and self._has_its_share(tenant):
            message = f"{self._max_queued} requests are already waiting (--max-queued-requests). Try again shortly."
            raise ApiError(429, message, code="queue_full", retry_after=1)
        self._metrics.preparing += choices
        self._preparing[tenant] += choices
        try:
            yield
        finally:
            self._metrics.preparing -= choices
            self._preparing -= Counter({tenant: choices})  # which drops a count of 0

    def _has_its_share(self, tenant: bytes) -> bool:
        """Of a full queue. One that has less is let in, so that no tenant can keep the others out."""
        choices = self._preparing.copy()
        for feed, owner in self._feeds.items():
            choices[owner] += feed.unfinished
        return choices[tenant] >= self._max_queued / len({tenant, *choices})

    @contextmanager
    def _using(self, name: str) -> Iterator[CompletionMaker]:
        """An adapter that is replaced or removed meanwhile goes on serving this request."""
        with self._variants.using(None if not name or name in self._names else name) as variant:
            if variant is None:
                raise model_not_found(name)
            yield self._makers.of(variant)

    def _maker_for(self, name: str) -> CompletionMaker:
        with self._using(name) as maker:
            return maker


def _read_state(relayed: RelayRequest, variant: Variant) -> ResumeState:
    try:
        state = ResumeState.FromString(relayed.resume_state)
    except DecodeError:
        raise InvalidRequest("The resume state is damaged.", "resume_state") from None
    may_take_over = relayed.allow_other_weights and state.vocabulary and state.vocabulary == variant.vocabulary
    if state.fingerprint != variant.fingerprint and not may_take_over:
        raise ApiError(409, "This replica holds another model than the one that began the answer.")
    # A model's own defaults may lie beyond what the API lets a client ask for.
    for name, parameter in PARAMETERS.items():
        if state.defaults.HasField(name):  # type: ignore[arg-type]
            parameter.checked(name, getattr(state.defaults, name))
    return state


async def _wait_for_room(lease: ImageLease, pixel_bytes: int) -> Events:
    """Heartbeats, until the pixels are reserved."""
    reserving = asyncio.create_task(lease.reserve_pixels(pixel_bytes))
    try:
        while True:
            await asyncio.wait([reserving], timeout=HEARTBEAT_SECONDS)
            if reserving.done():
                return
            yield pb.GenerateEvent()
    finally:
        reserving.cancel()
