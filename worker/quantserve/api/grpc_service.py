"""The gRPC services over a Backend."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet
from grpc.aio import ServicerContext

from quantserve.api.backend import Resumable
from quantserve.api.errors import ApiError
from quantserve.api.front import CLIENT_LEFT, CallContext, Front, choose_request_id
from quantserve.api.limits import check_generate, check_input, check_size
from quantserve.errors import InvalidRequest
from quantserve_proto import inference_pb2 as pb
from quantserve_proto.relay_pb2 import RelayRequest

INFERENCE = "quantserve.v1.Inference"
_RELAY = "quantserve.internal.Relay"

_Method = Callable[[CallContext, Any, ServicerContext], Awaitable[Any]]


class GrpcService:
    def __init__(self, front: Front) -> None:
        self._front = front

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        stream, unary = grpc.unary_stream_rpc_method_handler, grpc.unary_unary_rpc_method_handler
        inference = {
            "Generate": self._handler(stream, "Generate", pb.GenerateRequest, self._generate),
            "Tokenize": self._handler(unary, "Tokenize", pb.TokenizeRequest, self._tokenize),
            "Detokenize": self._handler(unary, "Detokenize", pb.DetokenizeRequest, self._detokenize),
            "ListModels": self._handler(unary, "ListModels", pb.ListModelsRequest, self._list_models),
        }
        relay = {"Generate": self._handler(stream, "Relay", RelayRequest, self._relay)}
        return [
            grpc.method_handlers_generic_handler(INFERENCE, inference),
            grpc.method_handlers_generic_handler(_RELAY, relay),
        ]

    def _handler(self, kind: Callable[..., Any], route: str, request_type: Any, method: _Method) -> Any:
        # It takes bytes, so that nothing is parsed for a caller without a key.
        async def handle(raw: bytes, context: ServicerContext) -> Any:
            metadata = dict(context.invocation_metadata() or ())
            request_id = choose_request_id(metadata.get("x-request-id", ""))
            identity = (("x-request-id", request_id),)
            context.set_trailing_metadata(identity)
            try:
                async with self._front.call("grpc", route, metadata.get("authorization", ""), request_id) as call:
                    if request_type is not RelayRequest:
                        check_size(len(raw), self._front.options.max_body_bytes)
                    return await method(call, _parse(request_type, raw), context)
            except ApiError as error:
                error.drop_tracebacks()
                del raw  # gRPC keeps this frame in a reference cycle with the abort's exception
                code, message, trailers = error.grpc_status()
                await context.abort(code, message, trailers + identity)

        return kind(handle, response_serializer=lambda message: message.SerializeToString())

    async def _generate(self, call: CallContext, request: pb.GenerateRequest, context: ServicerContext) -> None:
        check_generate(request, self._front.options)
        async for event in await call.own(call.backend.generate(request, call.caller)):
            if event.WhichOneof("kind"):  # HTTP/2 pings are this protocol's keep-alives
                await _write(context, event)

    async def _relay(self, call: CallContext, request: RelayRequest, context: ServicerContext) -> None:
        if not isinstance(call.backend, Resumable):
            raise ApiError(403, "Only replicas answer this internal service.")
        check_size(request.request.ByteSize(), self._front.options.max_body_bytes)
        check_generate(request.request, self._front.options)
        async for event in await call.own(call.backend.relay(request, call.caller)):
            await _write(context, event)

    async def _tokenize(self, call: CallContext, request: pb.TokenizeRequest, context: ServicerContext) -> Any:
        check_input(request, self._front.options)
        return await call.backend.tokenize(request, call.caller)

    async def _detokenize(self, call: CallContext, request: pb.DetokenizeRequest, context: ServicerContext) -> Any:
        return await call.backend.detokenize(request, call.caller)

    async def _list_models(self, call: CallContext, request: pb.ListModelsRequest, context: ServicerContext) -> Any:
        return pb.ListModelsResponse(models=await call.backend.list_models(call.caller))


async def _write(context: ServicerContext, event: pb.GenerateEvent) -> None:
    try:
        await context.write(event)
    except grpc.aio.BaseError:
        raise ApiError(CLIENT_LEFT, "The client left.") from None


def _parse(request_type: Any, raw: bytes) -> Any:
    try:
        request = request_type.FromString(raw)
    except DecodeError:
        raise InvalidRequest(f"The request is not a valid {request_type.__name__}.") from None
    if request_type is not RelayRequest:  # a gateway of a later release may add to that one
        _refuse_unknown_fields(request)
    return request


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
