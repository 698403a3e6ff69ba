"""A signal or a cancellation must end a wait, at whatever moment it arrives."""

import _thread
import asyncio
import contextlib
import signal
import threading
import time
from types import SimpleNamespace

import pytest

from quantserve.api.options import ServerOptions
from quantserve.api.server import Server
from quantserve.api.thread import ServerThread
from quantserve.engine.messages import Output, Request
from quantserve.gateway import replica as gateway_replica
from quantserve.gateway.discovery import Endpoint
from quantserve.ranks.remote import RemoteRanks
from quantserve.replica.offline import run_requests
from quantserve.sampling import Sampling

PATIENCE = 20


class Signalled(BaseException):
    pass


@contextlib.contextmanager
def ended_by_a_quiet_signal(release):
    """The signal wakes no thread, like one that lands just before a wait. `release` ends a wait that missed it."""

    def handle(*_):
        raise Signalled

    before = signal.signal(signal.SIGUSR1, handle)
    timers = threading.Timer(0.3, _thread.interrupt_main, [signal.SIGUSR1]), threading.Timer(PATIENCE, release)
    began = time.monotonic()
    try:
        with pytest.raises(Signalled):
            for timer in timers:
                timer.start()
            yield
    finally:
        for timer in timers:
            timer.cancel()
        signal.signal(signal.SIGUSR1, before)
    assert time.monotonic() - began < PATIENCE


def test_a_signal_reaches_a_drain(monkeypatch):
    with ServerThread(Server(ServerOptions(host="127.0.0.1", port=0, grpc_port=0))) as front:
        monkeypatch.setattr(Server, "in_flight", 1)
        with ended_by_a_quiet_signal(monkeypatch.undo):
            front.drain(600)
        monkeypatch.undo()


def test_a_signal_reaches_a_leader_that_waits_for_its_ranks():
    ranks = RemoteRanks(SimpleNamespace(stop=lambda: None))
    with ended_by_a_quiet_signal(ranks.close):
        ranks.result()


def test_a_signal_reaches_a_caller_that_waits_for_tokens():
    submitted, cancelled = {}, []
    engine = SimpleNamespace(
        submit=lambda request, outbox: submitted.update({request.id: outbox}), cancel=cancelled.append
    )
    with ended_by_a_quiet_signal(
        lambda: [outbox([Output(id, finish_reason="length")]) for id, outbox in submitted.items()]
    ):
        run_requests(engine, [Request(prompt=[1], sampling=Sampling(max_tokens=1))])
    assert cancelled == list(submitted)


@pytest.mark.parametrize("turns", range(1, 9))
def test_a_heartbeat_can_be_cancelled_while_its_replica_is_in_doubt(monkeypatch, turns):
    async def refused(replica):
        replica.doubt()
        return True

    monkeypatch.setattr(gateway_replica.Replica, "_beat", refused)
    monkeypatch.setattr(gateway_replica, "RETRY_SECONDS", 0)

    async def cancel_after_turns():
        replica = gateway_replica.Replica(Endpoint("replica", "127.0.0.1:1"), 10, lambda: None, lambda: None)
        watching = asyncio.create_task(replica.watch())
        for _ in range(turns):
            await asyncio.sleep(0)
        watching.cancel()
        replica.listed = False  # so that a heartbeat that missed it ends too
        await asyncio.wait([watching])
        return watching.cancelled()

    assert asyncio.run(cancel_after_turns())
