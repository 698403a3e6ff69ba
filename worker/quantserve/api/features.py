"""What a replica can do, and what a request needs of it.

Replicas outlive an upgrade of the gateway, and protobuf drops the fields that it does not know. So each replica lists
its features in ListModels, and gets no request that needs another. A field added to GenerateRequest or TokenizeRequest
is a feature with no change here. One added to a message inside them needs a name of its own in both functions.
A newer method is a feature too. Whether the model is one that answers it is `Model.task`.
"""

from __future__ import annotations

from google.protobuf.message import Message

from quantserve_proto import inference_pb2 as pb

PIECES = "request_in_pieces"  # no request needs it: an older replica is sent a large one whole
_LAST_ORIGINAL_FIELD = 28  # every release knows the fields up to this number
_METHODS: dict[type[Message], str] = {pb.EmbedRequest: "embed", pb.RerankRequest: "rerank"}


def own_features() -> list[str]:
    fields = [field.name for field in pb.GenerateRequest.DESCRIPTOR.fields if field.number > _LAST_ORIGINAL_FIELD]
    return [*fields, *_METHODS.values(), PIECES]


def needed_features(request: Message) -> frozenset[str]:
    if type(request) in _METHODS:
        return frozenset([_METHODS[type(request)]])
    # ListFields would also decode the prompt, which may be huge.
    newer = [field for field in request.DESCRIPTOR.fields if field.number > _LAST_ORIGINAL_FIELD]
    return frozenset(field.name for field in newer if _is_set(request, field.name, field.has_presence))


def _is_set(request: Message, name: str, has_presence: bool) -> bool:
    return request.HasField(name) if has_presence else bool(getattr(request, name))
