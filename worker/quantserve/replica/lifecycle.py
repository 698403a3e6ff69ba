"""The life of a `serve` process: bind, load, serve, and drain when asked to stop."""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import signal
import time
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

from quantserve.api.logs import configure_logging
from quantserve.api.options import ChatOptions, ServerOptions
from quantserve.errors import OptionError
from quantserve.heap import YOUNG_OBJECTS
from quantserve.options import EngineOptions
from quantserve.ranks.pods import Members, PodGroup, follow_leader
from quantserve.replica.adapters.wanted import WantedFile

if TYPE_CHECKING:
    from quantserve.replica.adapters.live import LiveAdapters

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_STUCK_SECONDS = 300  # no step takes this long
_ERROR_DRAIN_SECONDS = 2  # for error events to reach clients


class _Abandoned(BaseException):
    """Told to stop before there was anything to drain."""


class _Signals:
    def __init__(self, *, abandons: bool) -> None:
        self.received: int | None = None
        self.abandons = abandons
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._handle)

    def _handle(self, number: int, _: FrameType | None) -> None:
        self.received = number if number == signal.SIGINT else self.received or number
        if self.abandons:
            self.abandons = False
            raise _Abandoned


def run_pod(
    options: EngineOptions, server: ServerOptions, chat: ChatOptions, names: Sequence[str], drain_seconds: float
) -> None:
    configure_logging(server.log_format)
    group = PodGroup.from_environment()
    ranks = options.tensor_parallel_size * options.pipeline_parallel_size
    if group and ranks % group.size:
        raise OptionError(f"{ranks} ranks cannot be spread evenly over {group.size} pods. Change the parallelism.")
    if group and group.index:
        signals = _Signals(abandons=False)
        follow_leader(group, ranks // group.size, lambda: signals.received is not None)
        return
    with _watching_members(group) as members, contextlib.suppress(_Abandoned):
        _LeaderPod(options, server, chat, names, drain_seconds).run(members)


@contextlib.contextmanager
def _watching_members(group: PodGroup | None) -> Iterator[Members | None]:
    if group is None:
        yield None
        return
    members = Members(group, on_drain=lambda: os.kill(os.getpid(), signal.SIGTERM))
    try:
        yield members
    except BaseException:
        members.close(clean=False)
        raise
    members.close(clean=True)


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """Imports make many objects and free few, so collections would walk them again and again for nothing."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class _LeaderPod:
    def __init__(
        self, options: EngineOptions, server: ServerOptions, chat: ChatOptions, names: Sequence[str], drain: float
    ) -> None:
        self._began = time.monotonic()
        self._signals = _Signals(abandons=True)
        # Imported late: a member pod needs none of it, and a signal meanwhile must end us quietly.
        with _importing():
            from quantserve.api.server import Server

        self._options, self._server_options, self._chat, self._names = options, server, chat, names
        self._drain_seconds = drain
        self._server = Server(server, internal={"status": self._status, "live": self._live})
        self._phase = "Loading"
        self._replica: Any = None
        self._adapters: LiveAdapters | None = None

    def run(self, members: Members | None) -> None:
        with _importing():
            from quantserve.api.thread import ServerThread
            from quantserve.replica.adapters.live import LiveAdapters
            from quantserve.replica.backend.expert_metrics import ExpertMetrics
            from quantserve.replica.backend.local import LocalBackend
            from quantserve.replica.replica import Replica

        gc.set_threshold(YOUNG_OBJECTS)  # from here on, since torch is still to be imported
        with (
            ServerThread(self._server) as front,
            Replica(
                self._options, self._chat, members=members, has_server=True, on_verifying=self._verifying
            ) as replica,
        ):
            self._replica = replica
            backend = LocalBackend(replica, self._names, self._chat, self._server.registry)
            self._server.registry.register(ExpertMetrics(replica.plan, replica.expert_counts, self._names[0]))
            # What is alive now stays alive; without this, full collections would pause every stream to walk it.
            gc.collect()
            gc.freeze()
            self._signals.abandons = False
            if wanted_file := WantedFile.from_environment():
                self._adapters = LiveAdapters(replica, self._names)
            self._follow(wanted_file)
            self._phase = "Serving"
            front.serve(backend)
            self._announce()
            while self._signals.received is None and replica.engine.failure is None:
                time.sleep(_POLL_SECONDS)
                self._follow(wanted_file)
            if self._adapters:
                self._adapters.stop()
            self._phase = "Draining"
            if replica.engine.failure is not None:
                front.drain(_ERROR_DRAIN_SECONDS)
                raise replica.engine.failure
            log.info("Stopping, with %d requests in flight.", self._server.in_flight)
            front.drain(self._drain_seconds, cut_short=lambda: self._signals.received == signal.SIGINT)

    def _follow(self, file: WantedFile | None) -> None:
        if file and self._adapters and (wanted := file.read_if_changed()) is not None:
            self._adapters.want(wanted)

    def _announce(self) -> None:
        options = self._server_options
        host = f"[{options.host}]" if ":" in options.host else options.host
        log.info(
            "Ready in %.1f s. Serving %s at %s://%s:%d/v1, and gRPC on port %d.",
            time.monotonic() - self._began,
            ", ".join(self._names),
            "https" if options.ssl_certfile else "http",
            host,
            self._server.http_port,
            self._server.grpc_port,
        )

    def _verifying(self) -> None:
        self._phase = "Verifying"

    def _status(self) -> tuple[int, dict[str, Any]]:
        replica = self._replica
        return 200, {
            "phase": self._phase,
            "in_flight": self._server.in_flight,
            "fingerprint": replica and replica.fingerprint,
            "all_reduce_gbps": replica and replica.all_reduce_gbps,
            "verification": replica and replica.report and replica.report.summary(),
            "adapters": self._adapters.status() if self._adapters else [],
        }

    def _live(self) -> tuple[int, dict[str, Any]]:
        engine = self._replica and self._replica.engine
        if engine and engine.stalled_seconds > _STUCK_SECONDS:
            return 500, {"error": f"No step has finished for {engine.stalled_seconds:.0f} s."}
        if engine and engine.failure:  # this route needs no key, and an exception may quote a request
            return 500, {"error": "The engine has failed. The log has the cause."}
        return 200, {}
