"""One answer, from as many replicas as it takes. Events are relayed as they are."""

from __future__ import annotations

import asyncio
import logging
import time
from contextlib import aclosing

from quantserve.api.backend import Caller, Events
from quantserve.api.errors import ApiError
from quantserve.gateway.placement import Placement
from quantserve.gateway.replica import Attempt, Replica
from quantserve.gateway.sending import RELAY
from quantserve.gateway.transcript import Transcript
from quantserve.gateway.usage import Usage
from quantserve_proto import inference_pb2 as pb

log = logging.getLogger(__name__)


class Answer:
    def __init__(self, placement: Placement, transcript: Transcript, caller: Caller, usage: Usage) -> None:
        self._placement = placement
        self._transcript = transcript
        self._caller = caller
        self._usage = usage
        self._arrived = time.monotonic()
        self._is_shown = False  # the client has had some of it
        self._unsent: list[pb.GenerateEvent] = []  # of this attempt
        self._usage_event: pb.GenerateEvent | None = None

    async def events(self) -> Events:
        placement, transcript = self._placement, self._transcript
        with placement:
            while self._usage_event is None:
                replica = await placement.next()
                if replica is None:
                    if transcript.begun:
                        yield pb.GenerateEvent()
                    continue
                try:
                    async with aclosing(self._attempt(replica)) as events:
                        async for event in events:
                            yield event
                except ApiError as error:
                    if self._usage_event is None:
                        self._recover(replica, error)
            placement.tally.succeeded()
        for event in self._unsent:
            yield event
            await asyncio.sleep(0)
        yield self._usage_event

    async def _attempt(self, replica: Replica) -> Events:
        placement = self._placement
        relay = self._transcript.serialized(placement.adapter, allow_other_weights=placement.allows_other_weights)
        # If a canary fails before the client has had any of its answer, any revision can make a new one.
        keeps_back = placement.tally.on_canary and self._caller.reads_whole and not self._is_shown
        unsent = self._unsent = []
        is_first = True
        call = replica.call(RELAY, relay, self._caller)
        with Attempt(replica, call):
            async for event in call:
                replica.heard = True
                kind = event.WhichOneof("kind")
                if kind == "usage":
                    self._usage_event = event
                elif kind == "start":
                    if self._take_start(replica, event.start):
                        yield event
                elif kind is None:
                    yield event
                elif not (event.delta.token_ids or event.delta.finish_reason):
                    unsent.append(event)  # an echo waits for its tokens, or another replica would repeat it
                else:
                    if is_first:
                        self._time_first_token()
                        is_first = False
                    self._transcript.add(event.delta)
                    if keeps_back:
                        unsent.append(event)
                        continue
                    self._is_shown = True
                    for piece in unsent:
                        yield piece
                        await asyncio.sleep(0)
                    unsent.clear()
                    yield event
        if self._usage_event is None:
            raise ApiError(503, "The replica's answer broke off.")

    def _take_start(self, replica: Replica, start: pb.Start) -> bool:
        """Whether it is the first, which is the only one that the client gets."""
        placement, transcript = self._placement, self._transcript
        placement.accepted(replica, start.fingerprint)
        transcript.keep_state(start)
        if transcript.begun:
            placement.pool.resumes.inc()
            log.info("Request %s goes on at %s", self._caller.request_id, replica.endpoint.address)
            return False
        transcript.begin(start, self._usage.meter(self._caller.key_name, placement.pool.listing.id))
        return True

    def _time_first_token(self) -> None:
        self._placement.tally.first_token()
        if not self._transcript.had_tokens:
            self._placement.pool.first_token.observe(time.monotonic() - self._arrived)

    def _recover(self, replica: Replica, error: ApiError) -> None:
        self._placement.failed(replica, error)
        if self._placement.allows_other_weights and not self._is_shown:
            self._placement.begin_again()
            self._transcript.forget()
