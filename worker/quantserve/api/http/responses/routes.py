"""The routes of the Responses API."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response

from quantserve.api.errors import ApiError
from quantserve.api.http.answering import answer
from quantserve.api.http.bodies import Body
from quantserve.api.http.responses import schema
from quantserve.api.http.responses.convert import read_response
from quantserve.api.http.responses.replies import ResponseReply

BODIES: dict[str, type[Body]] = {"/v1/responses": schema.ResponsesRequest}
router = APIRouter()


@router.post("/v1/responses")
async def create_response(request: Request) -> Response:
    return await answer(request, read_response, ResponseReply)


@router.api_route("/v1/responses/resp_{rest:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False)
async def stored_response(request: Request) -> Response:
    raise ApiError(404, schema.STATELESS, code="response_not_found")
