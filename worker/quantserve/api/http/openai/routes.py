"""OpenAI's routes. `exchange.Admission` has admitted each request and read its body."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response

from quantserve.api.front import CallContext
from quantserve.api.http.answering import answer
from quantserve.api.http.bodies import Body
from quantserve.api.http.exchange import parse_body
from quantserve.api.http.framing import JsonReply
from quantserve.api.http.openai import convert, pooling, schema
from quantserve.api.http.openai.replies import ChatReply, CompletionReply
from quantserve.api.offload import in_thread
from quantserve.api.packed import look_into

BODIES: dict[str, type[Body]] = {
    "/v1/chat/completions": schema.ChatRequest,
    "/v1/completions": schema.CompletionRequest,
    "/v1/embeddings": pooling.EmbeddingRequest,
    "/v1/rerank": pooling.RerankRequest,
    "/v2/rerank": pooling.RerankRequest,
    "/rerank": pooling.RerankRequest,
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


@router.post("/v1/embeddings")
async def embeddings(request: Request) -> Response:
    call: CallContext = request.state.call
    asked, as_base64 = await parse_body(request, pooling.read_embedding)
    found = await call.backend.embed(asked, call.caller)
    return JsonReply(await in_thread(pooling.embedding_reply, found, call.caller.request_id, as_base64))


@router.post("/v1/rerank")
@router.post("/v2/rerank")  # Cohere's SDK
@router.post("/rerank")  # vLLM's clients
async def rerank(request: Request) -> Response:
    call: CallContext = request.state.call
    asked, returns_documents = await parse_body(request, pooling.read_rerank)
    found = await call.backend.rerank(asked, call.caller)
    documents = await look_into(asked, pooling.documents_of) if returns_documents else None
    return JsonReply(await in_thread(pooling.rerank_reply, found, call.caller.request_id, documents))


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
