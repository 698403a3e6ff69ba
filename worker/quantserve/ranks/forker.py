"""The helper behind `ProcessLauncher`: it imports torch once, and forks a process for each rank."""

from __future__ import annotations

import os
import select
import signal
import sys
import traceback
from typing import Any

from quantserve.ranks.launcher import read_from_parent, tell_parent
from quantserve.ranks.service import serve_rank

_POLL_SECONDS = 0.5
_NEVER_CONNECTED = 2  # an exit status; of any later end the leader learns through its channel


def main() -> None:
    children: list[int] = []
    try:
        while True:
            readable, _, _ = select.select([sys.stdin], [], [], _POLL_SECONDS)
            if readable:
                spec = read_from_parent()
                for index in range(spec["ranks"]):
                    children.append(_fork(spec, index))
            _reap(children)
    finally:
        _kill(children)


def _fork(spec: dict[str, Any], index: int) -> int:
    if pid := os.fork():
        return pid
    try:
        os.environ.clear()
        os.environ.update(spec["environment"])
        os.chdir(spec["folder"])
        device = f"cuda:{index}" if spec["device"] == "cuda" else "cpu"
        serve_rank(tuple(spec["leader"]), spec["key"], index, device)
    except BaseException:
        traceback.print_exc()
    os._exit(_NEVER_CONNECTED)


def _reap(children: list[int]) -> None:
    for pid in list(children):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if not ended:
            continue
        children.remove(pid)
        if os.waitstatus_to_exitcode(status) == _NEVER_CONNECTED:
            tell_parent(error=f"A rank (process {pid}) could not reach the leader. See its output.")


def _kill(children: list[int]) -> None:
    for pid in reversed(children):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


if __name__ == "__main__":
    main()
