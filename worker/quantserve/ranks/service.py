"""The life of a rank in a process of its own: call the leader, then do as it says."""

from __future__ import annotations

import logging
import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from quantserve.errors import QuantServeError, RankFailure
from quantserve.escaping import EscapingFormatter
from quantserve.plan.fetch import fetch_weights
from quantserve.ranks.channel import Channel
from quantserve.ranks.rank import Rank

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 1


def serve_rank(leader: tuple[str, int], key: str, index: int, device: str) -> NoReturn:
    """Ends the process when the leader hangs up, even from the middle of a collective."""
    handler = logging.StreamHandler()
    handler.setFormatter(EscapingFormatter(f"rank {index}: %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    channel = Channel.connect(leader, key)
    channel.send((index, socket.gethostname(), os.getpid()))
    orders: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()
    launched: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()

    def beat() -> None:
        channel.send(("alive", None))
        time.sleep(_HEARTBEAT_SECONDS)

    def repeat(action: Callable[[], None]) -> NoReturn:
        try:
            while True:
                action()
        except BaseException as error:
            _report(channel, index, error)

    # A thread waits for results, so that this one can launch the next step meanwhile.
    for action in (beat, lambda: orders.put(channel.receive()), lambda: channel.send(("result", launched.get()()))):
        threading.Thread(target=repeat, args=(action,), daemon=True).start()

    rank: Rank | None = None

    def obey() -> None:
        nonlocal rank
        method, arguments = orders.get()
        if rank is None:
            plan, hosts = arguments
            if hosts[index] != hosts["leader"]:
                fetch_weights(plan)
            neighbours = sum(hosts[other] == hosts[index] for other in range(len(plan.ranks)))
            rank = Rank(plan, index, device, neighbours=neighbours, address=channel.own_address)
            channel.send(("reply", None))
        elif method != "launch":
            channel.send(("reply", getattr(rank, method)(*arguments)))
        elif wait := rank.launch(*arguments):
            launched.put(wait)

    repeat(obey)


def _report(channel: Channel, index: int, error: BaseException) -> NoReturn:
    try:
        if not isinstance(error, ConnectionError):
            if not isinstance(error, QuantServeError):
                log.error("Failed", exc_info=error)
                error = RankFailure(f"Rank {index} on {socket.gethostname()} failed: {error!r}")
            channel.send(("error", error))
    finally:
        os._exit(1)
