"""A canary rollout: which conversations go to the new revision, and what counts against it."""

from __future__ import annotations

from collections.abc import Iterator
from hashlib import blake2b
from itertools import islice

from quantserve.api.errors import ApiError
from quantserve.gateway.discovery import Canary
from quantserve_proto import inference_pb2 as pb

Request = pb.GenerateRequest | pb.TokenizeRequest | pb.DetokenizeRequest | pb.EmbedRequest | pb.RerankRequest

_ENDS = 4096  # characters or tokens at each end of a text; more would only cost time
_PIECES = 512
_NOT_SERVING = ("starting", "shutting_down")


def conversation_of(request: Request, key_salt: bytes) -> bytes:
    """Equal for the turns of one chat. Any other request is a conversation of its own."""
    digest = blake2b(key_salt, digest_size=16)
    for piece in islice(_opening(request), _PIECES):
        digest.update(repr((len(piece), piece[:_ENDS], piece[-_ENDS:])).encode())
    return digest.digest()


def is_chosen(conversation: bytes, canary: Canary) -> bool:
    """A higher percentage only adds conversations, and the next revision is tried on others."""
    digest = blake2b(conversation + canary.revision.encode(), digest_size=8).digest()
    return int.from_bytes(digest) % 100 < canary.percent


def is_fault(error: ApiError) -> bool:
    """Whether the replica failed, as opposed to refusing."""
    return error.status >= 500 and error.code not in _NOT_SERVING


def _opening(request: Request) -> Iterator[str | list[int]]:
    if isinstance(request, pb.RerankRequest):
        yield request.query
    elif isinstance(request, pb.EmbedRequest):
        yield from (each.text or each.token_ids[-_ENDS:] for each in request.inputs)
    elif isinstance(request, pb.DetokenizeRequest):
        yield request.token_ids[-_ENDS:]
    elif request.messages:
        yield from _first_turn(request)
    else:
        yield request.prompt
        if isinstance(request, pb.GenerateRequest):
            yield request.token_ids[-_ENDS:]


def _first_turn(request: pb.GenerateRequest | pb.TokenizeRequest) -> Iterator[str]:
    """All before the first reply to the user. Agents open with the same user message, and put the task in a second."""
    was_asked = False
    for message in request.messages:
        if was_asked and message.role == "assistant":
            return
        was_asked = was_asked or message.role == "user"
        # Clients send one text now as `content`, and now as a part.
        if content := message.content:
            yield content
        yield from (part.text or part.image_url for part in message.parts)
