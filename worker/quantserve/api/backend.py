"""What the HTTP routes and the gRPC service need from whatever answers them. Its types are the proto's own."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field, replace
from typing import Protocol, runtime_checkable

from quantserve.api.packed import Received
from quantserve_proto import inference_pb2 as pb
from quantserve_proto.relay_pb2 import RelayRequest

HEARTBEAT_SECONDS = 2.0
# The metadata in which a gateway gives Embed and Rerank what a RelayRequest says of the client's key.
SALT_METADATA = "quantserve-cache-salt-bin"
PRIORITY_METADATA = "quantserve-key-priority"
# From a gateway: the call's messages are pieces of one request. From the replica, in reply: send them.
PIECES_METADATA = "quantserve-pieces"

Events = AsyncGenerator[pb.GenerateEvent, None]


@dataclass(frozen=True)
class Caller:
    namespaces: frozenset[str] | None = None  # whose models the caller's key may use; None means everyone's
    request_id: str = ""
    key_name: str = ""  # the gateway's keys have names
    cache_salt: bytes = field(default=b"", repr=False)  # callers share cached prefixes only if these are equal
    tenant: bytes = field(default=b"", repr=False)  # who gets a fair share. Empty where there is only one key
    priority: int = 0  # the tenant's; lower goes first
    reads_whole: bool = False  # the client sees nothing of an answer before its end

    def on_behalf_of(self, cache_salt: bytes, priority: int) -> Caller:
        """The gateway, as the client that it calls for."""
        # The caller's own salt goes first, so that no key can name its way into another's cache.
        caller = replace(self, cache_salt=self.cache_salt + cache_salt)
        if self.tenant:  # one key of several must not pose as many tenants
            return caller
        return replace(caller, tenant=cache_salt, priority=priority)


class Backend(Protocol):
    """Requests have passed the front's limits when they arrive, and a large one is `Packed`.

    Any method may raise ApiError or InvalidRequest.
    """

    def generate(self, request: Received[pb.GenerateRequest], caller: Caller) -> Events:
        """Yield one `start`, then `delta`s, then one `usage`.

        An error before `start` becomes the HTTP status, and a later one an error event. After `start`, a stream with
        nothing to say yields an empty event about every HEARTBEAT_SECONDS. When the client leaves, the generator is
        cancelled or closed.
        """

    async def embed(self, request: Received[pb.EmbedRequest], caller: Caller) -> pb.EmbedResponse: ...

    async def rerank(self, request: Received[pb.RerankRequest], caller: Caller) -> pb.RerankResponse: ...

    async def tokenize(self, request: Received[pb.TokenizeRequest], caller: Caller) -> pb.TokenizeResponse: ...

    async def detokenize(self, request: pb.DetokenizeRequest, caller: Caller) -> pb.DetokenizeResponse: ...

    async def list_models(self, caller: Caller) -> list[pb.Model]: ...


@runtime_checkable
class Resumable(Protocol):
    """A replica's backend. Only a server with such a backend answers the internal Relay service."""

    def relay(self, request: Received[RelayRequest], caller: Caller) -> Events: ...
