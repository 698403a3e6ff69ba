"""A large request stays serialized in a process that serves, and only child processes look inside.

Protobuf holds the interpreter lock while it parses, copies or serializes a message, and while it reads a text from one.
For 32 MiB each of these takes 20 to 200 ms, mostly to map new memory.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

from google.protobuf.message import Message

from quantserve.api.offload import in_process

T = TypeVar("T")
MessageT = TypeVar("MessageT", bound=Message)

LARGE_BYTES = 2 << 20


@dataclass(frozen=True)
class Packed(Generic[MessageT]):
    """A request that has passed the front's limits."""

    kind: type[MessageT]
    model: str  # kept apart, so that the gateway can route by it and replace it
    pieces: tuple[bytes, ...]  # joined, they are the rest of the request

    @classmethod
    def of(cls, request: MessageT) -> Packed[MessageT]:
        named: Any = request
        model = getattr(request, "model", "")
        if not model:
            return cls(type(request), "", (request.SerializeToString(),))
        named.model = ""
        serialized = request.SerializeToString()
        named.model = model
        return cls(type(request), model, (serialized,))

    @property
    def is_large(self) -> bool:
        return sum(map(len, self.pieces)) > LARGE_BYTES

    def serialized(self, model: str) -> list[bytes]:
        """In pieces, under this name. Protobuf merges messages that follow each other."""
        if not model:
            return list(self.pieces)
        return [self.kind(model=model).SerializeToString(), *self.pieces]

    def unpack(self) -> MessageT:
        return self.kind.FromString(b"".join(self.serialized(self.model)))


Received: TypeAlias = MessageT | Packed[MessageT]


def pack_if_large(request: MessageT) -> Received[MessageT]:
    return Packed.of(request) if request.ByteSize() > LARGE_BYTES else request


async def look_into(request: Received[MessageT], function: Callable[..., T], *arguments: Any) -> T:
    """Calls `function` with the message and the arguments, in a child process if the request is packed."""
    if isinstance(request, Packed):
        return await in_process(_call_unpacked, request, function, arguments)
    return function(request, *arguments)


def _call_unpacked(request: Packed[Any], function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    return function(request.unpack(), *arguments)
