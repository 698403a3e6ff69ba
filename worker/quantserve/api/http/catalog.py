"""What is served here: the models, in the dialect of whoever asks, and the release."""

from __future__ import annotations

import functools
import importlib.metadata
from datetime import UTC, datetime

from fastapi import APIRouter, Request, Response

from quantserve.api.errors import model_not_found
from quantserve.api.front import CallContext
from quantserve.api.http import anthropic
from quantserve.api.http.framing import Json, JsonReply
from quantserve_proto import inference_pb2 as pb

PATHS = ("/v1/models", "/version")
router = APIRouter()


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    models = await _models(request)
    if not anthropic.is_spoken(request.scope):
        return JsonReply({"object": "list", "data": models})
    ids = [model["id"] for model in models] or [None]
    return JsonReply({"data": models, "has_more": False, "first_id": ids[0], "last_id": ids[-1]})


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> Response:
    for model in await _models(request):
        if model["id"] == name:
            return JsonReply(model)
    raise model_not_found(name)


@router.get("/version")
async def version(request: Request) -> Response:
    return JsonReply({"version": _release()})


@functools.cache
def _release() -> str:
    return importlib.metadata.version("quantserve")


async def _models(request: Request) -> list[Json]:
    call: CallContext = request.state.call
    describe = _as_anthropic if anthropic.is_spoken(request.scope) else _as_openai
    return list(map(describe, await call.backend.list_models(call.caller)))


def _as_openai(model: pb.Model) -> Json:
    described = {"id": model.name, "object": "model", "created": model.created, "owned_by": "quantserve"}
    if model.parent:
        described["parent"] = model.parent
    if model.max_model_len:
        described["max_model_len"] = model.max_model_len
    return described


def _as_anthropic(model: pb.Model) -> Json:
    return {
        "id": model.name,
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(model.created, UTC),
        "lifecycle": "active",
        "max_input_tokens": model.max_model_len or None,
    }
