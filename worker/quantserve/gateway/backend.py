"""The cluster as a Backend."""

from __future__ import annotations

import hmac
from contextlib import aclosing
from typing import Any

from quantserve.api.backend import PRIORITY_METADATA, SALT_METADATA, Caller, Events
from quantserve.api.errors import ApiError
from quantserve.api.packed import Packed, Received, look_into
from quantserve.gateway.answer import Answer
from quantserve.gateway.directory import Directory
from quantserve.gateway.options import GatewayOptions
from quantserve.gateway.placement import Placement
from quantserve.gateway.replica import Attempt
from quantserve.gateway.sending import Metadata
from quantserve.gateway.traits import Traits
from quantserve.gateway.transcript import Transcript
from quantserve.gateway.usage import Usage
from quantserve_proto import inference_pb2 as pb


class GatewayBackend:
    def __init__(self, directory: Directory, options: GatewayOptions, usage: Usage) -> None:
        self._directory = directory
        self._options = options
        self._usage = usage

    async def generate(self, request: Received[pb.GenerateRequest], caller: Caller) -> Events:
        placement = await self._place(request, caller)
        transcript = Transcript(_packed(request), _salt_of(caller, placement), caller.priority)
        async with aclosing(Answer(placement, transcript, caller, self._usage).events()) as events:
            async for event in events:
                yield event

    async def embed(self, request: Received[pb.EmbedRequest], caller: Caller) -> pb.EmbedResponse:
        return await self._ask_to_pool("Embed", request, caller)

    async def rerank(self, request: Received[pb.RerankRequest], caller: Caller) -> pb.RerankResponse:
        return await self._ask_to_pool("Rerank", request, caller)

    async def tokenize(self, request: Received[pb.TokenizeRequest], caller: Caller) -> pb.TokenizeResponse:
        return await self._call(await self._place(request, caller), "Tokenize", request, caller)

    async def detokenize(self, request: pb.DetokenizeRequest, caller: Caller) -> pb.DetokenizeResponse:
        return await self._call(await self._place(request, caller), "Detokenize", request, caller)

    async def list_models(self, caller: Caller) -> list[pb.Model]:
        return self._directory.models(caller)

    async def _place(self, request: Received[Any], caller: Caller) -> Placement:
        placement = Placement(self._directory, self._options, request.model, caller)
        affinity_salt = _salt_of(caller, placement) + placement.adapter.encode()
        conversation_salt = caller.cache_salt if placement.pool.listing.canary else None
        placement.traits = await look_into(request, Traits.of, affinity_salt, conversation_salt)
        return placement

    async def _ask_to_pool(self, method: str, request: Received[Any], caller: Caller) -> Any:
        placement = await self._place(request, caller)
        client = (SALT_METADATA, _salt_of(caller, placement)), (PRIORITY_METADATA, str(caller.priority))
        response = await self._call(placement, method, request, caller, client)
        self._usage.meter(caller.key_name, placement.pool.listing.id).add("prompt", response.prompt_tokens)
        response.model = placement.name
        return response

    async def _call(
        self, placement: Placement, method: str, request: Received[Any], caller: Caller, metadata: Metadata = ()
    ) -> Any:
        packed = _packed(request)
        with placement:
            while True:
                if replica := await placement.next():
                    call = replica.call(method, packed.serialized(placement.adapter), caller, metadata)
                    try:
                        with Attempt(replica, call):
                            response = await call
                    except ApiError as error:
                        placement.failed(replica, error)
                    else:
                        placement.tally.succeeded()
                        return response


def _packed(request: Received[Any]) -> Packed[Any]:
    return request if isinstance(request, Packed) else Packed.of(request)


def _salt_of(caller: Caller, placement: Placement) -> bytes:
    """Keyed with a secret that no worker has, so that none can try guesses at a client's key against the salt."""
    return hmac.digest(placement.pool.listing.salt_key, caller.cache_salt, "sha256")
