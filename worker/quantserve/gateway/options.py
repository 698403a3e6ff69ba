"""The gateway's own flags."""

from __future__ import annotations

import re
from dataclasses import dataclass

from quantserve.errors import OptionError
from quantserve.settings import option


@dataclass(frozen=True)
class GatewayOptions:
    namespace: tuple[str, ...] = option((), "A namespace whose models to serve; may repeat. Default: all.")
    api_keys_dir: str | None = option(None, "A folder of keys, one a file, named NAME or NAME.NAMESPACE[.NAMESPACE].")
    key_limits_file: str | None = option(None, "JSON: each key's maxConcurrent, tokensPerMinute and priority, by NAME.")
    peer: tuple[str, ...] = option((), "HOST:PORT of the internal port of gateways that share the limits; may repeat.")
    worker_key_secret: str = option("quantserve/quantserve-worker-key", "NAMESPACE/NAME of the worker keys' Secret.")
    internal_port: int = option(9090, "The port of /metrics, and of what the operator reads.", minimum=0)
    hold_seconds: float = option(300.0, "How long a request may wait for a replica.", minimum=0)
    max_held_requests: int = option(1024, "The most requests that may wait for one model.", minimum=0)
    heartbeat_timeout_seconds: float = option(10.0, "Silence after which a replica's streams move on.", minimum=0.1)
    drain_delay_seconds: float = option(10.0, "After SIGTERM, how long to go on taking connections.", minimum=0)
    drain_seconds: float = option(300.0, "After that, how long requests may take to finish.", minimum=0)

    def __post_init__(self) -> None:
        if self.api_keys_dir == "":
            raise OptionError("--api-keys-dir is empty. Give a folder, or leave the flag out.")
        if self.key_limits_file is not None and not self.api_keys_dir:
            raise OptionError("--key-limits-file needs --api-keys-dir, whose files give the keys their names.")
        if not all(re.fullmatch(r".+:\d+", peer) for peer in self.peer):
            raise OptionError("--peer must be HOST:PORT.")
        if not re.fullmatch(r"[^/]+/[^/]+", self.worker_key_secret):
            raise OptionError("--worker-key-secret must be NAMESPACE/NAME.")
