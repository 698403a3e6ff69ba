"""The cluster as a Backend. It relays events as they are, and notes just enough of them to resume."""

from __future__ import annotations

import asyncio
import hmac
import logging
import time
from typing import Any

from quantserve.api.backend import PRIORITY_METADATA, SALT_METADATA, Caller, Events
from quantserve.api.errors import ApiError
from quantserve.api.features import needed_features
from quantserve.api.offload import in_turn
from quantserve.gateway.directory import Directory
from quantserve.gateway.options import GatewayOptions
from quantserve.gateway.placement import Placement
from quantserve.gateway.replica import Attempt
from quantserve.gateway.routing import Affinity
from quantserve.gateway.usage import Meter, Usage
from quantserve_proto import inference_pb2 as pb
from quantserve_proto.relay_pb2 import RelayRequest

log = logging.getLogger(__name__)


class GatewayBackend:
    def __init__(self, directory: Directory, options: GatewayOptions, usage: Usage) -> None:
        self._directory = directory
        self._options = options
        self._usage = usage

    async def generate(self, request: pb.GenerateRequest, caller: Caller) -> Events:
        placement = Placement(self._directory, self._options, request.model, caller, needed_features(request))
        salt = _salt_of(caller, placement)
        placement.affinity = await in_turn(Affinity.of, request, salt)
        transcript = await in_turn(_Transcript, request, placement, salt, caller.priority)
        with placement:
            while transcript.usage is None:
                replica = await placement.next()
                if replica is None:
                    if transcript.begun:
                        yield pb.GenerateEvent()
                    continue
                accepted = False
                echo: list[pb.GenerateEvent] = []  # held until its tokens come, or another replica would repeat it
                try:
                    call = replica.relay.Generate(transcript.relay, metadata=replica.metadata(caller))
                    with Attempt(replica, call):
                        async for event in call:
                            replica.heard = True
                            kind = event.WhichOneof("kind")
                            if kind == "delta":
                                delta = event.delta
                                if not (delta.token_ids or delta.finish_reason):
                                    echo.append(event)
                                    continue
                                if echo:
                                    for piece in echo:
                                        yield piece
                                        await asyncio.sleep(0)
                                    echo.clear()
                                transcript.add(delta)
                            elif kind == "usage":
                                transcript.usage = event
                                continue
                            elif kind == "start":
                                accepted = True
                                if transcript.begun:
                                    placement.pool.resumes.inc()
                                    log.info("Request %s goes on at %s", caller.request_id, replica.endpoint.address)
                                    continue
                                placement.begin_answer(replica, event.start.fingerprint)
                                meter = self._usage.meter(caller.key_name, placement.pool.listing.id)
                                transcript.begin(event.start, meter)
                            yield event
                    if transcript.usage is None:
                        raise ApiError(503, "The replica's answer broke off.")
                except ApiError as error:
                    if transcript.usage is None:
                        placement.failed(replica, error, accepted=accepted)
        yield transcript.usage

    async def embed(self, request: pb.EmbedRequest, caller: Caller) -> pb.EmbedResponse:
        return await self._ask_to_pool("Embed", request, caller)

    async def rerank(self, request: pb.RerankRequest, caller: Caller) -> pb.RerankResponse:
        return await self._ask_to_pool("Rerank", request, caller)

    async def tokenize(self, request: pb.TokenizeRequest, caller: Caller) -> pb.TokenizeResponse:
        return await self._ask("Tokenize", request, caller)

    async def detokenize(self, request: pb.DetokenizeRequest, caller: Caller) -> pb.DetokenizeResponse:
        return await self._ask("Detokenize", request, caller)

    async def list_models(self, caller: Caller) -> list[pb.Model]:
        return self._directory.models(caller)

    async def _ask(self, method: str, request: pb.TokenizeRequest | pb.DetokenizeRequest, caller: Caller) -> Any:
        placement = Placement(self._directory, self._options, request.model, caller, needed_features(request))
        return await self._call(placement, method, request, caller)

    async def _ask_to_pool(self, method: str, request: pb.EmbedRequest | pb.RerankRequest, caller: Caller) -> Any:
        name = request.model
        placement = Placement(self._directory, self._options, name, caller, needed_features(request))
        client = (SALT_METADATA, _salt_of(caller, placement)), (PRIORITY_METADATA, str(caller.priority))
        response = await self._call(placement, method, request, caller, *client)
        self._usage.meter(caller.key_name, placement.pool.listing.id).add("prompt", response.prompt_tokens)
        response.model = name
        return response

    async def _call(self, placement: Placement, method: str, request: Any, caller: Caller, *metadata: Any) -> Any:
        with placement:
            request.model = ""
            while True:
                if replica := await placement.next():
                    call = getattr(replica.inference, method)(request, metadata=(*replica.metadata(caller), *metadata))
                    try:
                        with Attempt(replica, call):
                            return await call
                    except ApiError as error:
                        placement.failed(replica, error, accepted=False)


def _salt_of(caller: Caller, placement: Placement) -> bytes:
    """Keyed with a secret that no worker has, so that none can try guesses at a client's key against the salt."""
    return hmac.digest(placement.pool.listing.salt_key, caller.cache_salt, "sha256")


class _Transcript:
    """What the client has been given, kept as the request that would continue from there."""

    def __init__(self, request: pb.GenerateRequest, placement: Placement, cache_salt: bytes, key_priority: int) -> None:
        self.relay = RelayRequest(cache_salt=cache_salt, key_priority=key_priority)
        self.relay.request.CopyFrom(request)  # the constructor takes four times as long
        self.relay.request.model = ""  # the replica's own, whatever the client calls it
        self.begun = False
        self.usage: pb.GenerateEvent | None = None
        self._name = request.model
        self._placement = placement
        self._progress = self.relay.progress
        self._arrived = time.monotonic()

    def begin(self, start: pb.Start, meter: Meter) -> None:
        """Keep the resume state, and make the event fit for the client."""
        self.begun = True
        self._meter = meter
        meter.add("prompt", start.prompt_tokens)
        self.relay.resume_state, start.resume_state = start.resume_state, b""
        start.model = self._name

    def add(self, delta: pb.Delta) -> None:
        if not self._progress:
            self._placement.pool.first_token.observe(time.monotonic() - self._arrived)
        progress = self._progress[delta.choice]
        progress.token_ids.extend(delta.token_ids)
        self._meter.add("completion", len(delta.token_ids))
        if delta.finish_reason:
            progress.finished = True
