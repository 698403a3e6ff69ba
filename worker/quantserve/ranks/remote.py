"""The leader's side of ranks that run in other processes."""

from __future__ import annotations

import queue
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Concatenate

import numpy as np

from quantserve.engine.ranks import Arguments, RankCalls, Reply
from quantserve.engine.step import Step, StepResult
from quantserve.errors import QuantServeError, RankFailure
from quantserve.plan import Plan
from quantserve.ranks.channel import Channel, encode, listen
from quantserve.ranks.launcher import Launcher, LaunchSpec
from quantserve.ranks.orders import Assignment, Heartbeat, Hello, MethodCall, Returned
from quantserve.waiting import take

_TICK_SECONDS = 0.5
_SILENCE_WHILE_SERVING = 7
_SILENCE_WHILE_LOADING = 300  # importing and compiling can hold a rank's interpreter for long


@dataclass(kw_only=True)
class _Peer:
    hello: Hello
    channel: Channel
    replies: queue.SimpleQueue[Any] = field(default_factory=queue.SimpleQueue)
    silent_seconds: float = 0.0
    expert_counts: Mapping[int, np.ndarray] = field(default_factory=dict)  # from its last heartbeat

    def __str__(self) -> str:
        return f"Rank {self.hello.index} (process {self.hello.process} on {self.hello.host})"


class RemoteRanks:
    """Implements `Ranks`."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._peers: list[_Peer] = []  # by rank, once all have called
        self._first_stage = 0  # how many ranks it has
        self._results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._patience = _SILENCE_WHILE_LOADING
        self._failure: QuantServeError | None = None
        self._failing = threading.Lock()

    def start(self, plan: Plan, address: str, check_pods: Callable[[], None]) -> None:
        key = secrets.token_hex()
        with listen(address) as listener:
            self._launcher.start(LaunchSpec(listener.getsockname()[:2], key, len(plan.ranks), plan.options.device))
            while len(self._peers) < len(plan.ranks):
                self._launcher.check()
                check_pods()
                if channel := Channel.accept(listener, key, _TICK_SECONDS):
                    self._peers.append(_Peer(hello=channel.receive(), channel=channel))
        self._peers.sort(key=lambda peer: peer.hello.index)
        self._first_stage = plan.tensor
        for peer in self._peers:
            threading.Thread(target=self._listen, args=(peer,), name=f"rank-{peer.hello.index}", daemon=True).start()
        threading.Thread(target=self._watch, name="rank-watch", daemon=True).start()
        hosts = [peer.hello.host for peer in self._peers]
        self._ask(Assignment(plan=plan, leader_host=socket.gethostname(), hosts=hosts))

    def submit(self, step: Step) -> None:
        if not step.pixels:
            self._send(step, self._peers)
            return
        self._send(step, self._peers[: self._first_stage])
        self._send(replace(step, pixels={}), self._peers[self._first_stage :])

    def result(self) -> StepResult:
        return self._take(self._results)

    def call(
        self,
        method: Callable[Concatenate[RankCalls, Arguments], Reply],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> list[Reply]:
        return self._ask(MethodCall(method=method.__name__, arguments=arguments, keywords=keywords))

    def expert_counts(self) -> dict[int, np.ndarray]:
        return {layer: counts for peer in self._peers for layer, counts in peer.expert_counts.items()}

    def begin_serving(self) -> None:
        self._patience = _SILENCE_WHILE_SERVING

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure

    def close(self) -> None:
        # The launcher goes first: Ray would report ranks that left by themselves as crashed.
        self._fail(RankFailure("The engine has been shut down."), before_hanging_up=self._launcher.stop)
        self._launcher.stop()

    def _ask(self, order: Assignment | MethodCall) -> list[Any]:
        self._send(order, self._peers)
        return [self._take(peer.replies) for peer in self._peers]

    def _send(self, message: object, peers: Iterable[_Peer]) -> None:
        self.check()
        frame = encode(message)
        for peer in peers:
            try:
                peer.channel.send_encoded(frame)
            except OSError:
                return  # its listener is about to say why

    def _take(self, source: queue.SimpleQueue[Any]) -> Any:
        value = take(source)
        self.check()
        return value

    def _listen(self, peer: _Peer) -> None:
        try:
            while True:
                message = peer.channel.receive()
                peer.silent_seconds = 0
                if isinstance(message, StepResult):
                    self._results.put(message)
                elif isinstance(message, Returned):
                    peer.replies.put(message.value)
                elif isinstance(message, Heartbeat):
                    peer.expert_counts = message.expert_counts
                elif isinstance(message, QuantServeError):
                    if isinstance(message, RankFailure):
                        # A broken collective is usually the effect of another rank's death: let the cause speak first.
                        time.sleep(_TICK_SECONDS)
                    self._fail(message)
                    return
        except OSError:
            self._fail(RankFailure(f"{peer} died. If it was killed for memory, give it more."))

    def _watch(self) -> None:
        # Counts its own ticks, not the clock, so that a leader that was itself paused blames nobody.
        while self._failure is None:
            time.sleep(_TICK_SECONDS)
            for peer in self._peers:
                peer.silent_seconds += _TICK_SECONDS
                if peer.silent_seconds > self._patience:
                    self._fail(RankFailure(f"{peer} has been silent for {self._patience} s. Check its node."))

    def _fail(self, error: QuantServeError, before_hanging_up: Callable[[], None] = lambda: None) -> None:
        with self._failing:
            if self._failure is not None:
                return
            self._failure = error
        self._results.put(None)
        for peer in self._peers:
            peer.replies.put(None)
        before_hanging_up()
        for peer in self._peers:
            peer.channel.close()
