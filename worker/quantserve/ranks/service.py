"""The life of a rank in a process of its own: call the leader, then do as it says."""

from __future__ import annotations

import logging
import os
import queue
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np
import torch

from quantserve.engine.step import Step
from quantserve.errors import QuantServeError, RankFailure
from quantserve.escaping import EscapingFormatter
from quantserve.plan.fetch import fetch_weights
from quantserve.ranks.channel import Channel
from quantserve.ranks.orders import Assignment, Heartbeat, Hello, MethodCall, Returned
from quantserve.runner.device import advising, check_can_join
from quantserve.runner.rank import Rank
from quantserve.runner.read_back import Wait

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 1


def serve_rank(leader: tuple[str, int], key: str, index: int, device: str) -> NoReturn:
    """Ends the process when the leader hangs up, even from the middle of a collective."""
    handler = logging.StreamHandler()
    handler.setFormatter(EscapingFormatter(f"rank {index}: %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    _Service(Channel.connect(leader, key), index, device).run()


class _Service:
    def __init__(self, channel: Channel, index: int, device: str) -> None:
        self._channel = channel
        self._index = index
        self._device = device
        self._read_counts: Callable[[], Mapping[int, np.ndarray]] = dict  # none until it has a rank
        self._orders: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._launched: queue.SimpleQueue[Wait] = queue.SimpleQueue()

    def run(self) -> NoReturn:
        self._channel.send(Hello(index=self._index, host=socket.gethostname(), process=os.getpid()))
        for action in (self._beat, self._receive_order, self._send_result):
            threading.Thread(target=self._repeat, args=(action,), daemon=True).start()
        self._repeat(self._obey)

    def _beat(self) -> None:
        self._channel.send(Heartbeat(self._read_counts()))
        time.sleep(_HEARTBEAT_SECONDS)

    def _receive_order(self) -> None:
        self._orders.put(self._channel.receive())

    def _send_result(self) -> None:
        """On a thread of its own, so that the next step can be launched while this one is awaited."""
        wait = self._launched.get()
        self._channel.send(wait())

    def _obey(self) -> None:
        match order := self._orders.get():
            case Step():
                launch = self._rank.prepare(order)
                wait = launch()
                if self._rank.is_last:
                    self._launched.put(wait)
            case MethodCall():
                method = getattr(self._rank, order.method)
                with advising(f"in a rank's {order.method}"):
                    reply = method(*order.arguments, **order.keywords)
                self._channel.send(Returned(reply))
            case Assignment():
                self._become(order)
                self._channel.send(Returned(None))

    def _become(self, assignment: Assignment) -> None:
        host = assignment.hosts[self._index]
        plan = assignment.plan
        check_can_join(torch.device(self._device), len(plan.ranks))
        if host != assignment.leader_host:  # the leader's paths mean nothing here
            fetch_weights(plan, [self._index])
        neighbours = assignment.hosts.count(host)
        self._rank: Rank = Rank(
            plan, self._index, self._device, neighbours=neighbours, address=self._channel.own_address
        )
        self._read_counts = self._rank.expert_counts

    def _repeat(self, action: Callable[[], None]) -> NoReturn:
        try:
            while True:
                action()
        except ConnectionError:
            pass
        except QuantServeError as error:
            self._channel.send(error)
        except BaseException as error:
            log.exception("Failed")
            self._channel.send(RankFailure(f"Rank {self._index} on {socket.gethostname()} failed: {error!r}"))
        finally:
            os._exit(1)
