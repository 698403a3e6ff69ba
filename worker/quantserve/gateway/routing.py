"""Prefix affinity, bounded by load. It keeps no state, so every gateway prefers the same replicas."""

from __future__ import annotations

import math
import random
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from hashlib import blake2b
from itertools import islice

from quantserve_proto import inference_pb2 as pb

MAX_LOAD = 1.25  # times the mean
HEAD_BYTES = 256  # about 64 tokens: a shorter shared prefix saves next to nothing
PIECE_LENGTH = 8192  # of each text in an opening; more would only cost time
PIECES = 512


@dataclass(frozen=True)
class Affinity:
    head: bytes = b""  # equal for prompts that begin alike
    opening: bytes = b""  # equal for the turns of one conversation

    @classmethod
    def of(cls, request: pb.GenerateRequest, cache_salt: bytes = b"") -> Affinity:
        """Prompts under different salts share no cache, so nothing draws them to one replica."""
        cache_salt += request.cache_salt.encode()
        opening = "\0".join(text[:PIECE_LENGTH] for text in islice(_opening_texts(request), PIECES)).encode()
        opening += array("I", request.token_ids[: PIECE_LENGTH // 4]).tobytes()
        return cls(cache_salt + opening[:HEAD_BYTES], _digest(cache_salt + opening))


def choose(loads: Mapping[str, int], affinity: Affinity | None) -> str:
    """Pick among replicas, given as id -> calls in flight, by rendezvous hashing.

    Prompts that begin alike share a replica while it has room. The overflow is spread by conversation, so that one
    system prompt for all traffic still leaves each conversation on the replica that has its history.
    A request with no affinity, such as a batch to embed, goes to the least loaded.
    """
    if affinity is None:
        return min(loads, key=lambda replica: (loads[replica], random.random()))
    room = math.ceil(MAX_LOAD * (sum(loads.values()) + 1) / len(loads))
    home = max(loads, key=lambda replica: _digest(replica.encode() + affinity.head))
    if loads[home] < room:
        return home
    others = (replica for replica, load in loads.items() if load < room)
    return max(others, key=lambda replica: _digest(replica.encode() + affinity.opening))


def _opening_texts(request: pb.GenerateRequest) -> Iterator[str]:
    """What later turns of a conversation repeat: everything up to the end of the user's first message."""
    if prompt := request.prompt:  # each reading decodes it
        yield prompt
    for tool in request.tools:
        yield from (tool.name, tool.description)
    for message in request.messages:
        yield message.content
        yield from (part.text or part.image_url for part in message.parts)
        if message.role == "user":
            return


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=8).digest()
