"""Run Ray so that it contacts nothing outside its cluster, and leaves nothing behind."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any, NoReturn

OBJECT_STORE_BYTES = 80 * 2**20  # near Ray's minimum: no tensor goes through it
# Ray's workers read these. On our own cluster they inherit them, and on a user's they get them in `runtime_env`.
ALL_CORES = {"RAY_NUM_THREADS_ENV_VARS": ""}  # or Ray sets OMP_NUM_THREADS to the one CPU that a rank reserves
ALL_GPUS = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}  # NCCL's fast paths need to see the other GPUs


class RaySandbox:
    """Takes over the process: it changes the environment, and exits when standard input closes."""

    def __init__(self, own_address: str, *, own_cluster: bool = True) -> None:
        # Ray's socket paths begin with this one, and may not be longer than 107 bytes.
        short = len(tempfile.gettempdir()) < 20
        self.folder = Path(tempfile.mkdtemp(prefix="qs-", dir=None if short else "/tmp"))
        self.user_home = str(Path.home())
        self._leaving = threading.Lock()
        os.environ.update(
            ALL_CORES | ALL_GPUS,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_USAGE_STATS_REPORT_URL="disabled",  # one report is sent even when they are off
            RAY_memory_monitor_refresh_ms="0",  # the kernel's limit decides, not Ray's guess at it
        )
        if own_cluster:
            # With this file in its home, Ray does not ask metadata services which cloud it is in.
            (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
            os.environ.update(HOME=str(self.folder), RAY_TMPDIR=str(self.folder), RAY_AUTH_MODE="token")
            os.environ["RAY_AUTH_TOKEN"] = os.environ.get("RAY_AUTH_TOKEN", "").strip() or secrets.token_hex()
        os.environ.pop("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", None)

        import ray._private.services

        # Ray finds its address by connecting a socket to a public DNS server. We tell this process the address,
        # and its children not to look. `ray start` refuses that setting if it sees it at import.
        ray._private.services.node_ip_address_from_perspective = lambda *_: own_address
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        threading.Thread(target=self._leave_with_parent, daemon=True).start()

    def leave(self, status: int) -> NoReturn:
        import psutil  # Ray brings its own copy

        with self._leaving:
            children: list[Any] = psutil.Process().children(recursive=True)
            for child in children:
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            psutil.wait_procs(children, timeout=1)
            shutil.rmtree(self.folder, ignore_errors=True)
            os._exit(status)

    def _leave_with_parent(self) -> None:
        sys.stdin.read()
        self.leave(0)
