"""OpenAI's routes. `exchange.Admission` has admitted each request and read its body."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response

from quantserve.api.front import CallContext
from quantserve.api.http.answering import answer
from quantserve.api.http.bodies import Body
from quantserve.api.http.exchange import parse_body
from quantserve.api.http.framing import JsonReply
from quantserve.api.http.openai import convert, schema
from quantserve.api.http.openai.replies import ChatReply, CompletionReply

BODIES: dict[str, type[Body]] = {
    "/v1/chat/completions": schema.ChatRequest,
    "/v1/completions": schema.CompletionRequest,
    "/tokenize": schema.TokenizeRequest,
    "/detokenize": schema.DetokenizeRequest,
}
router = APIRouter()


@router.post("/v1/chat/completions")
async def chat_completions(request: Request) -> Response:
    return await answer(request, convert.read_chat, ChatReply)


@router.post("/v1/completions")
async def completions(request: Request) -> Response:
    return await answer(request, convert.read_completion, CompletionReply)


@router.post("/tokenize")
async def tokenize(request: Request) -> Response:
    call: CallContext = request.state.call
    found = await call.backend.tokenize(await parse_body(request, convert.read_tokenize), call.caller)
    tokens = list(found.token_ids)
    return JsonReply({"count": len(tokens), "max_model_len": found.max_model_len, "tokens": tokens})


@router.post("/detokenize")
async def detokenize(request: Request) -> Response:
    call: CallContext = request.state.call
    found = await call.backend.detokenize(await parse_body(request, convert.read_detokenize), call.caller)
    return JsonReply({"prompt": found.text})
