"""A serialized request on its way to a replica."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from typing import Any

from google.protobuf.message import Message
from grpc import aio

from quantserve.api.backend import PIECES_METADATA
from quantserve_proto import inference_pb2 as pb

Metadata = Sequence[tuple[str, str | bytes]]

RELAY = "Relay"
_METHODS: dict[str, tuple[str, type[Message]]] = {
    RELAY: ("/quantserve.internal.Relay/Generate", pb.GenerateEvent),
    "Embed": ("/quantserve.v1.Inference/Embed", pb.EmbedResponse),
    "Rerank": ("/quantserve.v1.Inference/Rerank", pb.RerankResponse),
    "Tokenize": ("/quantserve.v1.Inference/Tokenize", pb.TokenizeResponse),
    "Detokenize": ("/quantserve.v1.Inference/Detokenize", pb.DetokenizeResponse),
}
_PIECE_BYTES = 1 << 19


def send_whole(channel: aio.Channel, method: str, request: bytes, metadata: Metadata) -> Any:
    path, reply = _METHODS[method]
    kind = channel.unary_stream if method == RELAY else channel.unary_unary
    return kind(path, response_deserializer=reply.FromString)(request, metadata=metadata)


def send_in_pieces(channel: aio.Channel, method: str, request: Sequence[bytes], metadata: Metadata) -> Any:
    """At both ends gRPC copies a message on the event loop, so a large request goes as many small ones."""

    async def pieces() -> AsyncIterator[bytes]:
        # Writing to a call that was refused would replace the replica's error with gRPC's own.
        if PIECES_METADATA not in await call.initial_metadata():
            await call.code()
            return
        for part in request:
            for start in range(0, len(part), _PIECE_BYTES):
                yield part[start : start + _PIECE_BYTES]

    path, reply = _METHODS[method]
    kind = channel.stream_stream if method == RELAY else channel.stream_unary
    call = kind(path, response_deserializer=reply.FromString)(pieces(), metadata=(*metadata, (PIECES_METADATA, "1")))
    return call
