"""OpenAI's routes. `exchange.Admission` has admitted each request and read its body."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from fastapi import APIRouter, Request, Response

from quantserve.api.errors import model_not_found
from quantserve.api.front import CallContext
from quantserve.api.http import convert, schema
from quantserve.api.http.exchange import EventStream, json_response, take_body
from quantserve.api.http.replies import ChatReply, CompletionReply, Reply
from quantserve.api.limits import check_generate, check_input
from quantserve.api.options import ServerOptions
from quantserve_proto import inference_pb2 as pb

BODIES: dict[str, type[schema.Body]] = {
    "/v1/chat/completions": schema.ChatRequest,
    "/v1/completions": schema.CompletionRequest,
    "/tokenize": schema.TokenizeRequest,
    "/detokenize": schema.DetokenizeRequest,
}
PATHS = frozenset({*BODIES, "/v1/models"})


def openai_routes(options: ServerOptions) -> APIRouter:
    router = APIRouter()

    async def answer(
        call: CallContext, body: schema.GenerationBody, requests: Iterable[pb.GenerateRequest], reply_type: type[Reply]
    ) -> Response:
        streams = []
        for request in requests:
            check_generate(request, options)
            streams.append(await call.own(call.backend.generate(request, call.caller)))
        starts = [(await anext(stream)).start for stream in streams]  # a refusal until here is an HTTP status
        reply = reply_type(body, starts[0], streams, request.HasField("logprobs"))
        return EventStream(reply.chunks()) if body.stream else json_response(await reply.whole())

    @router.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = convert.parse(schema.ChatRequest, take_body(request), options)
        converted = convert.chat_request(body)
        body.messages.clear()  # or a waiting request would hold its image files once more
        return await answer(request.state.call, body, [converted], ChatReply)

    @router.post("/v1/completions")
    async def completions(request: Request) -> Response:
        body = convert.parse(schema.CompletionRequest, take_body(request), options)
        return await answer(request.state.call, body, convert.completion_requests(body, options), CompletionReply)

    @router.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        call: CallContext = request.state.call
        question = convert.tokenize_request(convert.parse(schema.TokenizeRequest, take_body(request), options))
        check_input(question, options)
        found = await call.backend.tokenize(question, call.caller)
        tokens = list(found.token_ids)
        return json_response({"count": len(tokens), "max_model_len": found.max_model_len, "tokens": tokens})

    @router.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        call: CallContext = request.state.call
        body = convert.parse(schema.DetokenizeRequest, take_body(request), options)
        found = await call.backend.detokenize(
            pb.DetokenizeRequest(model=body.model, token_ids=body.tokens), call.caller
        )
        return json_response({"prompt": found.text})

    @router.get("/v1/models")
    async def list_models(request: Request) -> Response:
        return json_response({"object": "list", "data": await _models(request.state.call)})

    @router.get("/v1/models/{name:path}")
    async def retrieve_model(request: Request, name: str) -> Response:
        for model in await _models(request.state.call):
            if model["id"] == name:
                return json_response(model)
        raise model_not_found(name)

    return router


async def _models(call: CallContext) -> list[dict[str, Any]]:
    return [
        {"id": model.name, "object": "model", "created": model.created, "owned_by": "quantserve"}
        | ({"max_model_len": model.max_model_len} if model.max_model_len else {})
        for model in await call.backend.list_models(call.caller)
    ]
