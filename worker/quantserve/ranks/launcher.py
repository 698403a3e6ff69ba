"""Starts ranks through a helper process, which takes them all down when its input closes.

So they cannot outlive a leader that was killed, and Ray's signal handlers, environment and
global state stay out of the caller's process.
"""

from __future__ import annotations

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Protocol

from quantserve.errors import RankFailure

_EXIT_SECONDS = 10
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class LaunchSpec:
    """The ranks to start, and how they reach the leader."""

    leader: tuple[str, int]
    key: str
    ranks: int
    device: str  # cpu or cuda


class Launcher(Protocol):
    def start(self, spec: LaunchSpec) -> None:
        """Have each rank run `serve_rank`. Returns at once."""

    def check(self) -> None:
        """Raise if they will never come."""

    def stop(self) -> None: ...


class Helper:
    """A module of ours run as a child: JSON lines go to its input, and come back on a pipe of their own."""

    def __init__(
        self, module: str, on_message: Callable[[dict[str, Any]], None] | None = None, pass_fds: Sequence[int] = ()
    ) -> None:
        self._error: str | None = None
        self._on_message = on_message
        read_end, write_end = os.pipe()
        # A source checkout may be importable only through this process's path.
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(write_end)],
            stdin=subprocess.PIPE,
            pass_fds=[write_end, *pass_fds],
            env=environment,
            start_new_session=True,  # Ctrl-C is for the leader, which drains first
            text=True,
        )
        os.close(write_end)
        self._reader = threading.Thread(target=self._read, args=(read_end,), daemon=True)
        self._reader.start()

    def send(self, message: dict[str, Any]) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # `check` says why
            print(json.dumps(message), file=self._process.stdin, flush=True)

    def check(self) -> None:
        status = self._process.poll()
        if status is not None:
            self._reader.join(1)  # it may have said why before it ended
        if self._error is not None:
            raise RankFailure(self._error)
        if status is not None:
            raise RankFailure(f"The process that starts the ranks ended with status {status}. See its output.")

    def stop(self) -> None:
        assert self._process.stdin is not None
        if self._process.stdin.closed:
            return
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _read(self, descriptor: int) -> None:
        with open(descriptor) as lines:
            for message in map(json.loads, lines):
                if "error" in message:
                    self._error = message["error"]
                elif self._on_message is not None:
                    self._on_message(message)


def read_from_parent() -> dict[str, Any]:
    """The next message that `Helper.send` sent. The helper exits if its input has closed."""
    line = sys.stdin.readline()
    if not line:
        sys.exit()
    return json.loads(line)


def tell_parent(**message: Any) -> None:
    """The helper's side of its pipe."""
    os.write(int(sys.argv[1]), json.dumps(message).encode() + b"\n")


class ProcessLauncher(Helper):
    """Plain processes on this machine. It can start one set of ranks after another."""

    def __init__(self, module: str = "quantserve.ranks.forker") -> None:
        super().__init__(module)

    def start(self, spec: LaunchSpec) -> None:
        self.send({**asdict(spec), "environment": dict(os.environ), "folder": os.getcwd()})


class RayLauncher(Helper):
    """Actors in a placement group: on the cluster at `address`, or on a new one of `nodes` nodes."""

    def __init__(self, address: str | None, nodes: int, on_started: Callable[[str], None]) -> None:
        super().__init__("quantserve.ranks.ray_driver", lambda message: on_started(message["address"]))
        self._cluster = {"address": address, "nodes": nodes}

    def start(self, spec: LaunchSpec) -> None:
        self.send({**asdict(spec), **self._cluster})


def count_cluster_gpus(address: str, own_address: str) -> float:
    replies: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    helper = Helper("quantserve.ranks.ray_survey", replies.put)
    try:
        helper.send({"address": address, "own_address": own_address})
        while True:
            try:
                helper.check()
            except RankFailure:
                if replies.empty():  # it ends once it has answered
                    raise
            with contextlib.suppress(queue.Empty):
                return replies.get(timeout=_POLL_SECONDS)["gpus"]
    finally:
        helper.stop()
