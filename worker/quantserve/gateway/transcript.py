"""What a client has been given of an answer, kept as the request that would continue from there."""

from __future__ import annotations

from quantserve.api.packed import Packed
from quantserve.gateway.usage import Meter
from quantserve_proto import inference_pb2 as pb
from quantserve_proto.relay_pb2 import RelayRequest

_LENGTH_DELIMITED = 2


class Transcript:
    def __init__(self, request: Packed[pb.GenerateRequest], cache_salt: bytes, key_priority: int) -> None:
        self._relay = RelayRequest(cache_salt=cache_salt, key_priority=key_priority)
        self._request = request  # which `self._relay` lacks
        self.begun = False  # the client has had its `start`
        self.had_tokens = False
        self._name = request.model
        self._progress = self._relay.progress
        self._tokens = 0
        self._metered_tokens = 0  # an answer that is made twice counts once

    def serialized(self, adapter: str, *, allow_other_weights: bool) -> list[bytes]:
        """The RelayRequest, in pieces. An empty `adapter` is the base, whatever the client calls it."""
        self._relay.allow_other_weights = allow_other_weights
        request = self._request.serialized(adapter)
        return [_request_header(sum(map(len, request))), *request, self._relay.SerializeToString()]

    def begin(self, start: pb.Start, meter: Meter) -> None:
        """Make the event fit for the client."""
        self.begun = True
        self._meter = meter
        meter.add("prompt", start.prompt_tokens)
        start.model = self._name

    def keep_state(self, start: pb.Start) -> None:
        if not self._relay.resume_state:
            self._relay.resume_state = start.resume_state
        start.resume_state = b""

    def add(self, delta: pb.Delta) -> None:
        self.had_tokens = True
        progress = self._progress[delta.choice]
        progress.token_ids.extend(delta.token_ids)
        if delta.finish_reason:
            progress.finished = True
        self._tokens += len(delta.token_ids)
        if self._tokens > self._metered_tokens:
            self._meter.add("completion", self._tokens - self._metered_tokens)
            self._metered_tokens = self._tokens

    def forget(self) -> None:
        """The next replica makes a new answer."""
        self._relay.resume_state = b""
        self._progress.clear()
        self._tokens = 0


def _request_header(length: int) -> bytes:
    """What protobuf writes before a RelayRequest's `request`: the field's tag, and its length as a varint."""
    header = [RelayRequest.REQUEST_FIELD_NUMBER << 3 | _LENGTH_DELIMITED]
    while length > 0x7F:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length])
