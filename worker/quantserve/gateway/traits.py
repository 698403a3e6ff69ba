"""All that the gateway reads in a request to choose its replica."""

from __future__ import annotations

from dataclasses import dataclass

from quantserve.api.features import needed_features
from quantserve.gateway.canary import Request, conversation_of
from quantserve.gateway.routing import Affinity
from quantserve_proto import inference_pb2 as pb


@dataclass(frozen=True, kw_only=True)
class Traits:
    features: frozenset[str] = frozenset()
    affinity: Affinity | None = None
    conversation: bytes | None = None

    @classmethod
    def of(cls, request: Request, affinity_salt: bytes, conversation_salt: bytes | None) -> Traits:
        """`conversation_salt` is None while there is no canary."""
        return cls(
            features=needed_features(request),
            affinity=Affinity.of(request, affinity_salt) if isinstance(request, pb.GenerateRequest) else None,
            conversation=None if conversation_salt is None else conversation_of(request, conversation_salt),
        )
