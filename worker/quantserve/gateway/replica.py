"""The connection to one replica, and the heartbeat that tells whether anyone is at its other end."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any

from grpc import StatusCode, aio

from quantserve.api.backend import Caller
from quantserve.api.errors import ApiError
from quantserve.api.features import PIECES
from quantserve.api.packed import LARGE_BYTES
from quantserve.gateway.discovery import Endpoint
from quantserve.gateway.sending import Metadata, send_in_pieces, send_whole
from quantserve_proto import inference_pb2 as pb
from quantserve_proto.inference_pb2_grpc import InferenceStub

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.25
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", 256 << 20),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 2000),
    ("grpc.enable_http_proxy", 0),  # a cluster-wide proxy is for the hub, not for pods
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),  # a new channel must mean a new connection
)


class Replica:
    def __init__(
        self, endpoint: Endpoint, timeout: float, on_answering: Callable[[], None], on_refused_key: Callable[[], None]
    ) -> None:
        self.endpoint = endpoint
        self.info = pb.Model()  # from its latest heartbeat
        self._adapters: dict[str, pb.Model] = {}
        self.listed = True
        self.answering = False
        self.refuses_key = False
        self.heard = False  # set by whoever reads an event from it
        self.calls: set[aio.Call] = set()
        self._timeout = timeout
        self._on_answering = on_answering
        self._on_refused_key = on_refused_key
        self._doubted = asyncio.Event()
        self._connect()

    def model(self, adapter: str) -> pb.Model | None:
        """What it holds under an adapter's name; with no name, its base."""
        return self._adapters.get(adapter) if adapter else self.info

    def metadata(self, caller: Caller) -> tuple[tuple[str, str], ...]:
        return ("authorization", f"Bearer {self.endpoint.key}"), ("x-request-id", caller.request_id)

    def call(self, method: str, request: Sequence[bytes], caller: Caller, metadata: Metadata = ()) -> Any:
        """`request` is serialized, in any number of pieces."""
        metadata = (*self.metadata(caller), *metadata)
        if sum(map(len, request)) > LARGE_BYTES and PIECES in self.info.features:
            return send_in_pieces(self._channel, method, request, metadata)
        return send_whole(self._channel, method, b"".join(request), metadata)

    def doubt(self) -> None:
        """Take no requests until the next heartbeat, which is brought forward."""
        self.answering = False
        self._doubted.set()

    async def watch(self) -> None:
        """Send heartbeats for as long as the replica is listed or still finishes calls."""
        try:
            while self.listed or self.calls:
                self.heard = False
                # One miss may be our own pause, so it takes two; and a replica that still streams is only busy.
                if not await self._beat() and not await self._beat() and not self.heard:
                    await self._give_up()
                await asyncio.sleep(RETRY_SECONDS)
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._timeout / 5):
                        await self._doubted.wait()
        finally:
            await self._channel.close()

    def _connect(self) -> None:
        self._channel = aio.insecure_channel(self.endpoint.address, _CHANNEL_OPTIONS)
        self._inference = InferenceStub(self._channel)

    async def _beat(self) -> bool:
        """False if the replica is silent. A refusal is a sign of life: a draining replica keeps its streams."""
        try:
            reply = await self._inference.ListModels(
                pb.ListModelsRequest(), metadata=self.metadata(Caller()), timeout=self._timeout / 2
            )
        except aio.AioRpcError as error:
            if self.listed and (self.answering or not self._doubted.is_set()):
                why = "it refuses the worker key" if error.code() == StatusCode.UNAUTHENTICATED else error.details()
                log.warning("Replica %s takes no requests: %s", self.endpoint.address, why)
            self.doubt()
            self.refuses_key = error.code() == StatusCode.UNAUTHENTICATED
            if self.refuses_key:
                self._on_refused_key()
            return error.code() != StatusCode.DEADLINE_EXCEEDED
        self.refuses_key = False
        if not (reply and reply.models):  # a model's author may run any image
            self.doubt()
            return True
        self.info = reply.models[0]
        # It would answer to one of its base's names with the base, even if an adapter had that name too.
        base_names = {model.name for model in reply.models if not model.parent}
        before, self._adapters = self._adapters, {m.name: m for m in reply.models if m.name not in base_names}
        self._doubted.clear()
        if not self.answering or self._adapters.keys() != before.keys():
            self.answering = True
            self._on_answering()
        return True

    async def _give_up(self) -> None:
        if self.calls:
            log.warning("Replica %s is silent: leaving %d calls to it", self.endpoint.address, len(self.calls))
        silent = self._channel
        self._connect()
        for call in self.calls:
            call.cancel()
        await silent.close()


class Attempt:
    """One call to a replica, as a context: it counts as load, ends with the block, and fails only by ApiError."""

    def __init__(self, replica: Replica, call: aio.Call) -> None:
        self._replica = replica
        self._call = call

    def __enter__(self) -> None:
        self._replica.calls.add(self._call)

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._replica.calls.discard(self._call)
        self._call.cancel()
        if isinstance(error, aio.AioRpcError):
            failure = ApiError.from_grpc(error)
        elif isinstance(error, asyncio.CancelledError) and not _task_is_cancelled():
            failure = ApiError(503, "The replica fell silent.")  # gRPC reports a cancelled call this way
        else:
            return
        if failure.status == 401:  # our key, not the client's: another pod has this address now
            failure = ApiError(503, "The replica refused the gateway's key.", code="replica_failed")
        if failure.status == 503:
            self._replica.doubt()
        raise failure from error


def _task_is_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
