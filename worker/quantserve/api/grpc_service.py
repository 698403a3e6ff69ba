"""The gRPC services over a Backend."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet
from grpc.aio import ServicerContext

from quantserve.api.backend import PIECES_METADATA, PRIORITY_METADATA, SALT_METADATA, Caller, Resumable
from quantserve.api.errors import ApiError
from quantserve.api.front import CLIENT_LEFT, CallContext, Front, choose_request_id, upload_deadline
from quantserve.api.limits import check_counts, check_generate, check_input, check_size, too_large
from quantserve.api.offload import joined, parse_request
from quantserve.api.options import ServerOptions
from quantserve.api.packed import MessageT, Received, pack_if_large
from quantserve.api.pooling_limits import check_embed, check_rerank
from quantserve.errors import InvalidRequest
from quantserve_proto import inference_pb2 as pb
from quantserve_proto.relay_pb2 import RelayRequest

INFERENCE = "quantserve.v1.Inference"
_RELAY = "quantserve.internal.Relay"
_RESUME_BYTES = 8 << 20  # a resumed request also brings the ids of its prompt and of its answers so far

T = TypeVar("T")
_Method = Callable[[CallContext, ServicerContext], Awaitable[Any]]


class GrpcService:
    def __init__(self, front: Front) -> None:
        self._front = front

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        # To gRPC each takes a stream, so that we can refuse a caller, or give up on it, before its message has come.
        stream, unary = grpc.stream_stream_rpc_method_handler, grpc.stream_unary_rpc_method_handler
        inference = {
            "Generate": self._handler(stream, "Generate", self._generate),
            "Embed": self._handler(unary, "Embed", self._embed),
            "Rerank": self._handler(unary, "Rerank", self._rerank),
            "Tokenize": self._handler(unary, "Tokenize", self._tokenize),
            "Detokenize": self._handler(unary, "Detokenize", self._detokenize),
            "ListModels": self._handler(unary, "ListModels", self._list_models),
        }
        relay = {"Generate": self._handler(stream, "Relay", self._relay)}
        return [
            grpc.method_handlers_generic_handler(INFERENCE, inference),
            grpc.method_handlers_generic_handler(_RELAY, relay),
        ]

    def _handler(self, kind: Callable[..., Any], route: str, method: _Method) -> Any:
        async def handle(messages: object, context: ServicerContext) -> Any:
            metadata = dict(context.invocation_metadata() or ())
            request_id = choose_request_id(metadata.get("x-request-id", ""))
            headers = {"x-request-id": request_id}
            try:
                async with self._front.call("grpc", route, metadata, request_id, headers) as call:
                    context.set_trailing_metadata(tuple(headers.items()))
                    return await method(call, context)
            except ApiError as error:
                error.drop_tracebacks()
                code, message, trailers = error.grpc_status()
                await context.abort(code, message, (*trailers, *headers.items()))

        return kind(handle, response_serializer=lambda message: message.SerializeToString())

    async def _generate(self, call: CallContext, context: ServicerContext) -> None:
        request = await _receive(call, context, _read_generate)
        async for event in await call.own(call.backend.generate(request, call.caller)):
            if event.WhichOneof("kind"):  # HTTP/2 pings are this protocol's keep-alives
                await _write(context, event)

    async def _relay(self, call: CallContext, context: ServicerContext) -> None:
        if not isinstance(call.backend, Resumable):
            raise ApiError(403, "Only replicas answer this internal service.")
        request = await _receive(call, context, _read_relay)
        async for event in await call.own(call.backend.relay(request, call.caller)):
            await _write(context, event)

    async def _embed(self, call: CallContext, context: ServicerContext) -> Any:
        request = await _receive(call, context, _read_embed)
        return await call.backend.embed(request, _client_of(call, context))

    async def _rerank(self, call: CallContext, context: ServicerContext) -> Any:
        request = await _receive(call, context, _read_rerank)
        return await call.backend.rerank(request, _client_of(call, context))

    async def _tokenize(self, call: CallContext, context: ServicerContext) -> Any:
        request = await _receive(call, context, _read_tokenize)
        return await call.backend.tokenize(request, call.caller)

    async def _detokenize(self, call: CallContext, context: ServicerContext) -> Any:
        request = await _receive(call, context, _read_detokenize)
        return await call.backend.detokenize(request, call.caller)

    async def _list_models(self, call: CallContext, context: ServicerContext) -> Any:
        await _receive(call, context, _read_list_models)
        return pb.ListModelsResponse(models=await call.backend.list_models(call.caller))


class UnknownMethods(grpc.GenericRpcHandler):
    """Logs and counts the calls that no handler before it takes. gRPC answers them."""

    def __init__(self, front: Front) -> None:
        self._front = front

    def service(self, details: grpc.HandlerCallDetails) -> None:
        offered = dict(details.invocation_metadata or ()).get("x-request-id", "")
        self._front.record("grpc", "other", 404, 0, choose_request_id(offered))


def largest_message(options: ServerOptions) -> int:
    return min(options.max_body_bytes + _RESUME_BYTES, 2**31 - 1)


async def _receive(call: CallContext, context: ServicerContext, parse: Callable[[bytes, ServerOptions], T]) -> T:
    async with upload_deadline():
        if PIECES_METADATA in dict(context.invocation_metadata() or ()) and isinstance(call.backend, Resumable):
            raw = await _read_pieces(context, call.options)
        else:
            raw = await context.read()
    if raw is grpc.aio.EOF:
        raise InvalidRequest("The call has no request.")
    return await parse_request(parse, raw, call.options)


async def _read_pieces(context: ServicerContext, options: ServerOptions) -> bytes:
    await context.send_initial_metadata([(PIECES_METADATA, "1")])
    pieces, size = [], 0
    while (piece := await context.read()) is not grpc.aio.EOF:
        size += len(piece)
        if size <= largest_message(options):  # the rest is read too, or the gateway would not get our error
            pieces.append(piece)
    if size > largest_message(options):
        raise too_large(options.max_body_bytes)
    return await joined(pieces)


def _client_of(call: CallContext, context: ServicerContext) -> Caller:
    """Only a replica is called on behalf of another."""
    metadata = dict(context.invocation_metadata() or ())
    if not isinstance(call.backend, Resumable) or SALT_METADATA not in metadata:
        return call.caller
    priority = metadata.get(PRIORITY_METADATA, "0")
    if not re.fullmatch(r"-?[0-9]{1,19}", priority):
        raise InvalidRequest(f"{PRIORITY_METADATA} must be a whole number.")
    return call.caller.on_behalf_of(metadata[SALT_METADATA], int(priority))


async def _write(context: ServicerContext, event: pb.GenerateEvent) -> None:
    try:
        await context.write(event)
    except grpc.aio.BaseError:
        raise ApiError(CLIENT_LEFT, "The client left.") from None


def _read_generate(raw: bytes, options: ServerOptions) -> Received[pb.GenerateRequest]:
    request = _read_public(pb.GenerateRequest, raw, options)
    check_generate(request, options)
    return pack_if_large(request)


def _read_embed(raw: bytes, options: ServerOptions) -> Received[pb.EmbedRequest]:
    request = _read_public(pb.EmbedRequest, raw, options)
    check_embed(request)
    return pack_if_large(request)


def _read_rerank(raw: bytes, options: ServerOptions) -> Received[pb.RerankRequest]:
    request = _read_public(pb.RerankRequest, raw, options)
    check_rerank(request)
    return pack_if_large(request)


def _read_tokenize(raw: bytes, options: ServerOptions) -> Received[pb.TokenizeRequest]:
    request = _read_public(pb.TokenizeRequest, raw, options)
    check_input(request, options)
    return pack_if_large(request)


def _read_detokenize(raw: bytes, options: ServerOptions) -> pb.DetokenizeRequest:
    request = _read_public(pb.DetokenizeRequest, raw, options)
    check_counts(request)
    return request


def _read_list_models(raw: bytes, options: ServerOptions) -> pb.ListModelsRequest:
    return _read_public(pb.ListModelsRequest, raw, options)


def _read_relay(raw: bytes, options: ServerOptions) -> Received[RelayRequest]:
    """A gateway of a later release may add to the envelope, but sends in the request only what we listed."""
    relayed = _parse(RelayRequest, raw)
    check_size(relayed.request.ByteSize(), options.max_body_bytes)
    _refuse_unknown_fields(relayed.request)
    check_generate(relayed.request, options)
    return pack_if_large(relayed)


def _read_public(request_type: type[MessageT], raw: bytes, options: ServerOptions) -> MessageT:
    check_size(len(raw), options.max_body_bytes)
    request = _parse(request_type, raw)
    _refuse_unknown_fields(request)
    return request


def _parse(request_type: type[MessageT], raw: bytes) -> MessageT:
    try:
        return request_type.FromString(raw)
    except DecodeError:
        raise InvalidRequest(f"The request is not a valid {request_type.__name__}.") from None


def _refuse_unknown_fields(request: Message) -> None:
    """Protobuf would drop what a client with a newer proto asks for."""
    known = type(request)()
    known.CopyFrom(request)
    known.DiscardUnknownFields()
    if known.ByteSize() != request.ByteSize():
        field = next(_unknown_fields(request), "one of the fields")
        message = f"This server does not know {field}. Leave it out, or use this release's inference.proto."
        raise InvalidRequest(message, code="unsupported_parameter")


def _unknown_fields(message: Message) -> Iterator[str]:
    for unknown in UnknownFieldSet(message):
        yield f"field {unknown.field_number} of {message.DESCRIPTOR.name}"
    for field, values in message.ListFields():
        if field.message_type and not field.message_type.GetOptions().map_entry:
            for value in values if field.is_repeated else [values]:
                yield from _unknown_fields(value)
