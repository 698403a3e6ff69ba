"""The helper behind `ProcessLauncher`: it imports torch once, and forks a process for each rank."""

from __future__ import annotations

import json
import os
import select
import signal
import sys
import traceback
from typing import Any

from quantserve.ranks.launcher import tell_parent
from quantserve.ranks.service import serve_rank

_POLL_SECONDS = 0.5
_NEVER_CONNECTED = 2  # an exit status; of any later end the leader learns through its channel


def main() -> None:
    children: list[int] = []
    try:
        while True:
            if select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
                if not (line := sys.stdin.readline()):
                    return
                job = json.loads(line)
                children += (_fork(job, index) for index in range(job["ranks"]))
            for pid in list(children):
                if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    children.remove(pid)
                    if os.waitstatus_to_exitcode(ended[1]) == _NEVER_CONNECTED:
                        tell_parent(error=f"A rank (process {pid}) could not reach the leader. See its output.")
    finally:
        _end(children)


def _fork(job: dict[str, Any], index: int) -> int:
    if pid := os.fork():
        return pid
    try:
        os.environ.clear()
        os.environ.update(job["environment"])
        os.chdir(job["folder"])
        serve_rank(tuple(job["leader"]), job["key"], index, f"cuda:{index}" if job["device"] == "cuda" else "cpu")
    except BaseException:
        traceback.print_exc()
    os._exit(_NEVER_CONNECTED)


def _end(children: list[int]) -> None:
    while children:
        os.kill(children[-1], signal.SIGKILL)
        os.waitpid(children.pop(), 0)


if __name__ == "__main__":
    main()
