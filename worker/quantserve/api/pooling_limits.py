"""What a request to embed or rerank may ask for, in either protocol."""

from __future__ import annotations

from quantserve.errors import InvalidRequest
from quantserve_proto import inference_pb2 as pb

MAX_TEXTS = 2048  # as at OpenAI
_MAX_NAME_CHARACTERS = 4096


def check_embed(request: pb.EmbedRequest) -> None:
    _check_common(request, len(request.inputs), "input")
    for index, each in enumerate(request.inputs):
        if each.text and each.token_ids:
            param = f"input[{index}]"
            raise InvalidRequest(f"{param} must be either text or token ids, and not both.", param)
    if request.truncation_side not in ("", "left", "right"):
        raise InvalidRequest("truncation_side must be left or right.", "truncation_side")


def check_rerank(request: pb.RerankRequest) -> None:
    _check_common(request, len(request.documents), "documents")
    if not request.query:
        raise InvalidRequest("The query is empty. Say what to rank the documents by.", "query")


def _check_common(request: pb.EmbedRequest | pb.RerankRequest, texts: int, param: str) -> None:
    if len(request.model) > _MAX_NAME_CHARACTERS:
        raise InvalidRequest("model is too long to be a model's name.", "model")
    check_text_count(texts, param)
    if request.HasField("truncate_prompt_tokens") and (kept := request.truncate_prompt_tokens) < 1 and kept != -1:
        message = "truncate_prompt_tokens must be 1 or more, or -1 for as many as fit."
        raise InvalidRequest(message, "truncate_prompt_tokens")


def check_text_count(count: int, param: str) -> None:
    if not 1 <= count <= MAX_TEXTS:
        raise InvalidRequest(f"{param} must have from 1 to {MAX_TEXTS} entries, not {count}.", param)
