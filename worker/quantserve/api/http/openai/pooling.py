"""The JSON of OpenAI's embeddings, and of reranking as vLLM and Cohere have it."""

from __future__ import annotations

from typing import Annotated, Any, Literal

import numpy as np
import pybase64
from pydantic import Field
from pydantic_core import to_json

from quantserve.api.http.bodies import Body, Count, Items, Object, Whole, bounds, parse
from quantserve.api.http.framing import Encoded, Json
from quantserve.api.options import ServerOptions
from quantserve.api.packed import Received, pack_if_large
from quantserve.api.pooling_limits import check_embed, check_rerank, check_text_count
from quantserve.errors import InvalidRequest
from quantserve.sampling import PRIORITY
from quantserve_proto import inference_pb2 as pb

Positive = Annotated[int, Field(ge=1, lt=2**31), Whole]


class PoolingBody(Body):
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, lt=2**31), Whole] | None = None
    priority: Annotated[int, bounds(PRIORITY), Whole] | None = None


class EmbeddingRequest(PoolingBody):
    input: str | Items[Count] | Items[str] | Items[Items[Count]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Positive | None = None
    prompt_name: str | None = None
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: Literal[True] | None = None


class Document(Object):
    text: str


class RerankRequest(PoolingBody):
    query: str
    documents: Items[str | Document]
    top_n: Annotated[Count, Whole] | None = None
    return_documents: bool | None = None
    max_tokens_per_doc: Annotated[Count, Whole] | None = None
    instruction: str | None = None


def read_embedding(raw: bytes, options: ServerOptions) -> tuple[Received[pb.EmbedRequest], bool]:
    """Also whether base64 is wanted."""
    body = parse(EmbeddingRequest, raw, options)
    inputs: Any = body.input
    if isinstance(inputs, str) or (inputs and isinstance(inputs[0], int)):
        inputs = [inputs]
    check_text_count(len(inputs), "input")
    if [] in inputs:  # in the proto that is an empty text
        param = f"input[{inputs.index([])}]"
        raise InvalidRequest(f"{param} has no token ids. Send some, or send text.", param)
    request = pb.EmbedRequest(
        model=body.model,
        inputs=[
            pb.EmbedInput(text=each) if isinstance(each, str) else pb.EmbedInput(token_ids=each) for each in inputs
        ],
        dimensions=body.dimensions,
        prompt_name=body.prompt_name,
        truncate_prompt_tokens=body.truncate_prompt_tokens,
        truncation_side=body.truncation_side,
        priority=body.priority,
    )
    check_embed(request)
    return pack_if_large(request), body.encoding_format == "base64"


def read_rerank(raw: bytes, options: ServerOptions) -> tuple[Received[pb.RerankRequest], bool]:
    """Also whether the documents are to be sent back."""
    body = parse(RerankRequest, raw, options)
    request = pb.RerankRequest(
        model=body.model,
        query=body.query,
        documents=[each if isinstance(each, str) else each.text for each in body.documents],
        top_n=body.top_n,
        truncate_prompt_tokens=body.truncate_prompt_tokens,
        max_tokens_per_doc=body.max_tokens_per_doc,
        priority=body.priority,
        instruction=body.instruction,
    )
    check_rerank(request)
    return pack_if_large(request), body.return_documents is not False


def documents_of(request: pb.RerankRequest) -> list[str]:
    return list(request.documents)


def embedding_reply(found: pb.EmbedResponse, request_id: str, as_base64: bool) -> Json:
    data = [
        {"object": "embedding", "index": index, "embedding": _encoded(embedding, as_base64)}
        for index, embedding in enumerate(found.embeddings)
    ]
    return {"id": request_id, "object": "list", "model": found.model, "data": data, "usage": _usage(found)}


def rerank_reply(found: pb.RerankResponse, request_id: str, documents: list[str] | None) -> Json:
    results = []
    for result in found.results:
        entry: Json = {"index": result.index, "relevance_score": result.relevance_score}
        if documents is not None:
            entry["document"] = {"text": Encoded(to_json(documents[result.index]))}
        results.append(entry)
    return {"id": request_id, "model": found.model, "results": results, "usage": _usage(found)}


def _encoded(embedding: pb.Embedding, as_base64: bool) -> Encoded:
    values = list(embedding.values)
    return Encoded(b'"%b"' % pybase64.b64encode(np.array(values, "<f4").tobytes()) if as_base64 else to_json(values))


def _usage(found: pb.EmbedResponse | pb.RerankResponse) -> Json:
    return {"prompt_tokens": found.prompt_tokens, "total_tokens": found.prompt_tokens}
