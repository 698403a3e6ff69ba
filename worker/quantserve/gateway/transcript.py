"""What a client has been given of an answer, kept as the request that would continue from there."""

from __future__ import annotations

from quantserve.gateway.usage import Meter
from quantserve_proto import inference_pb2 as pb
from quantserve_proto.relay_pb2 import RelayRequest


class Transcript:
    def __init__(self, request: pb.GenerateRequest, cache_salt: bytes, key_priority: int) -> None:
        self.relay = RelayRequest(cache_salt=cache_salt, key_priority=key_priority)
        self.relay.request.CopyFrom(request)  # the constructor takes four times as long
        self.begun = False  # the client has had its `start`
        self.had_tokens = False
        self._name = request.model
        self._progress = self.relay.progress
        self._tokens = 0
        self._metered_tokens = 0  # an answer that is made twice counts once

    def begin(self, start: pb.Start, meter: Meter) -> None:
        """Make the event fit for the client."""
        self.begun = True
        self._meter = meter
        meter.add("prompt", start.prompt_tokens)
        start.model = self._name

    def keep_state(self, start: pb.Start) -> None:
        if not self.relay.resume_state:
            self.relay.resume_state = start.resume_state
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
        self.relay.resume_state = b""
        self._progress.clear()
        self._tokens = 0
