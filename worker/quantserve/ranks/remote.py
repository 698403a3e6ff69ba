"""The leader's side of ranks that run in other processes."""

from __future__ import annotations

import queue
import secrets
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from quantserve.engine.step import StepResult, Work
from quantserve.errors import QuantServeError, RankFailure
from quantserve.plan import Plan
from quantserve.ranks.channel import Channel, encode, listen
from quantserve.ranks.launcher import Launcher, LaunchSpec
from quantserve.waiting import take

_TICK_SECONDS = 0.5
_SILENCE_WHILE_SERVING = 7
_SILENCE_WHILE_LOADING = 300  # importing and compiling can hold a rank's interpreter for long


class RemoteRanks:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._channels: dict[int, Channel] = {}
        self._names: dict[int, str] = {}
        self._replies: dict[int, queue.SimpleQueue[Any]] = {}
        self._results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._silence: dict[int, float] = {}
        self._patience = _SILENCE_WHILE_LOADING
        self._failure: QuantServeError | None = None
        self._failing = threading.Lock()

    def start(self, plan: Plan, device: str, address: str, check_pods: Callable[[], None]) -> None:
        count, key = len(plan.ranks), secrets.token_hex()
        hosts: dict[int | str, str] = {"leader": socket.gethostname()}
        with listen(address) as listener:
            self._launcher.start(LaunchSpec(listener.getsockname()[:2], key, count, device))
            while len(self._channels) < count:
                self._launcher.check()
                check_pods()
                if channel := Channel.accept(listener, key, _TICK_SECONDS):
                    index, hosts[index], pid = channel.receive()
                    self._channels[index], self._replies[index] = channel, queue.SimpleQueue()
                    self._names[index] = f"Rank {index} (process {pid} on {hosts[index]})"
        self._silence = dict.fromkeys(self._channels, 0.0)
        for index in self._channels:
            threading.Thread(target=self._listen, args=(index,), name=f"rank-{index}", daemon=True).start()
        threading.Thread(target=self._watch, name="rank-watch", daemon=True).start()
        self.call("create", plan, hosts)

    def submit(self, step: list[Work]) -> None:
        self._patience = _SILENCE_WHILE_SERVING
        self._broadcast("launch", (step,))

    def result(self) -> StepResult:
        return self._take(self._results)

    def call(self, method: str, *arguments: Any) -> list[Any]:
        self._broadcast(method, arguments)
        return [self._take(self._replies[index]) for index in range(len(self._replies))]

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure

    def close(self) -> None:
        # The launcher goes first: Ray would report ranks that left by themselves as crashed.
        self._fail(RankFailure("The engine has been shut down."), before_hanging_up=self._launcher.stop)
        self._launcher.stop()

    def _broadcast(self, method: str, arguments: tuple[Any, ...]) -> None:
        self.check()
        frame = encode((method, arguments))
        for channel in self._channels.values():
            try:
                channel.send_encoded(frame)
            except OSError:
                return  # its listener is about to say why

    def _take(self, source: queue.SimpleQueue[Any]) -> Any:
        value = take(source)
        self.check()
        return value

    def _listen(self, index: int) -> None:
        try:
            while True:
                kind, value = self._channels[index].receive()
                self._silence[index] = 0
                if kind == "result":
                    self._results.put(value)
                elif kind == "reply":
                    self._replies[index].put(value)
                elif kind == "error":
                    # A broken collective is usually the effect of another rank's death: let the cause speak first.
                    time.sleep(_TICK_SECONDS if isinstance(value, RankFailure) else 0)
                    return self._fail(value)
        except OSError:
            self._fail(RankFailure(f"{self._names[index]} died. If it was killed for memory, give it more."))

    def _watch(self) -> None:
        # Counts its own ticks, not the clock, so that a leader that was itself paused blames nobody.
        while self._failure is None:
            time.sleep(_TICK_SECONDS)
            for index in self._silence:
                self._silence[index] += _TICK_SECONDS
                if self._silence[index] > self._patience:
                    self._fail(
                        RankFailure(f"{self._names[index]} has been silent for {self._patience} s. Check its node.")
                    )

    def _fail(self, error: QuantServeError, before_hanging_up: Callable[[], None] = lambda: None) -> None:
        with self._failing:
            if self._failure is not None:
                return
            self._failure = error
        for waiting in (self._results, *self._replies.values()):
            waiting.put(None)
        before_hanging_up()
        for channel in self._channels.values():
            channel.close()
