"""Opens a packed request. A child process refuses it or takes out what is large, and the rest is parsed here."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from quantserve.api.offload import in_thread
from quantserve.api.packed import MessageT, Packed, Received, look_into
from quantserve.replica.backend.data_urls import DATA, file_in
from quantserve.replica.backend.images import image_parts
from quantserve.replica.backend.prompts import Prompts, check_characters, token_limit
from quantserve.replica.pooling.prompts import check_text_length
from quantserve.text.template import prompt_too_long
from quantserve.text.tokenizer import probe_pieces
from quantserve_proto import inference_pb2 as pb
from quantserve_proto.relay_pb2 import RelayRequest


@dataclass(frozen=True, kw_only=True)
class _Parts:
    rest: Any  # the request, without the next two
    files: list[bytes]  # of its data URLs
    prompt: list[str]  # in pieces


async def unpack_prompt(
    request: Received[MessageT], prompts: Prompts, max_model_len: int
) -> tuple[MessageT, list[bytes] | None]:
    """Of a request to generate, relay or tokenize. Also the files, if they have left its data URLs."""
    if not isinstance(request, Packed):
        return request, None
    parts = await look_into(request, _take_apart, max_model_len)
    if parts.prompt:
        await in_thread(_put_back_prompt, parts, prompts, max_model_len)
    return parts.rest, parts.files


async def unpack_texts(request: Received[MessageT], max_length: int) -> MessageT:
    """Of a request to embed or rerank."""
    if not isinstance(request, Packed):
        return request
    await look_into(request, _check_texts, max_length)
    return await in_thread(request.unpack)


def _take_apart(whole: pb.GenerateRequest | pb.TokenizeRequest | RelayRequest, max_model_len: int) -> _Parts:
    request = _inner(whole)
    prompt = []
    is_resumed = isinstance(whole, RelayRequest) and whole.resume_state
    if not is_resumed:  # it fitted the replica that began it
        check_characters(request, max_model_len)
        prompt = list(probe_pieces(request.prompt))
        request.prompt = ""
    files = []
    for part in image_parts(request.messages):
        if (url := part.image_url).startswith(DATA):
            files.append(file_in(url))
            part.image_url = DATA
    return _Parts(rest=whole, files=files, prompt=prompt)


def _put_back_prompt(parts: _Parts, prompts: Prompts, max_model_len: int) -> None:
    request = _inner(parts.rest)
    limit = token_limit(request, max_model_len)
    if prompts.need_tokenizer("prompt").pieces_exceed(parts.prompt, limit):
        raise prompt_too_long(limit, "prompt")
    request.prompt = "".join(parts.prompt)


def _inner(whole: pb.GenerateRequest | pb.TokenizeRequest | RelayRequest) -> pb.GenerateRequest | pb.TokenizeRequest:
    return whole.request if isinstance(whole, RelayRequest) else whole


def _check_texts(request: pb.EmbedRequest | pb.RerankRequest, max_length: int) -> None:
    if isinstance(request, pb.EmbedRequest):
        texts = {f"input[{index}]": each.text for index, each in enumerate(request.inputs)}
    else:
        texts = {"instruction": request.instruction, "query": request.query}
        texts |= {f"documents[{index}]": text for index, text in enumerate(request.documents)}
    for param, text in texts.items():
        check_text_length(text, param, max_length)
