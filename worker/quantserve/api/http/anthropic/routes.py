"""The routes of the Messages API."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response

from quantserve.api.errors import renaming
from quantserve.api.front import CallContext
from quantserve.api.http.answering import answer
from quantserve.api.http.anthropic import convert, schema
from quantserve.api.http.anthropic.replies import MessageReply
from quantserve.api.http.bodies import Body
from quantserve.api.http.exchange import parse_body
from quantserve.api.http.framing import JsonReply

BODIES: dict[str, type[Body]] = {
    "/v1/messages": schema.MessagesRequest,
    "/v1/messages/count_tokens": schema.CountTokensRequest,
}
router = APIRouter()


@router.post("/v1/messages")
async def create_message(request: Request) -> Response:
    return await answer(request, convert.read_message, MessageReply)


@router.post("/v1/messages/count_tokens")
async def count_tokens(request: Request) -> Response:
    call: CallContext = request.state.call
    question = await parse_body(request, convert.read_count)
    with renaming(convert.FIELD_NAMES):
        found = await call.backend.tokenize(question, call.caller)
    return JsonReply({"input_tokens": len(found.token_ids)})
