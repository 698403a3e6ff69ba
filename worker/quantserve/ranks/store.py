"""The key-value store through which torch.distributed's ranks find each other.

torch's own TCPStore obeys whoever connects, and a stranger who writes to it can take a rank's place.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import tempfile
import threading
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist

from quantserve.collectives.rendezvous import TIMEOUT
from quantserve.ranks.channel import Channel, ChannelServer


@dataclass(frozen=True)
class StoreFile:
    path: str

    def connect(self) -> dist.Store:
        return dist.FileStore(self.path)


@dataclass(frozen=True)
class StorePort:
    address: tuple[str, int]
    key: str = field(repr=False)

    def connect(self) -> dist.Store:
        return _RemoteStore(Channel.connect(self.address, self.key))


StoreLocation = StoreFile | StorePort


def open_store(address: str, *, one_machine: bool) -> tuple[StoreLocation, object]:
    """Where the ranks meet, and what keeps it open."""
    if one_machine and os.path.isdir("/proc/self/fd"):
        # No port and no DNS query; and having no name, it is gone with this process.
        file = tempfile.TemporaryFile()  # noqa: SIM115
        return StoreFile(f"/proc/{os.getpid()}/fd/{file.fileno()}"), file
    store = dist.HashStore()
    store.set_timeout(TIMEOUT)
    key = secrets.token_hex()
    server = ChannelServer((address, 0), key, partial(_serve, store))
    return StorePort(server.address, key), server


def _serve(store: dist.Store, channel: Channel) -> None:
    """If a call fails, as when a key never comes, the channel closes and the caller's rank fails."""
    with contextlib.suppress(OSError):
        while True:
            method, arguments = channel.receive()
            channel.send(getattr(store, method)(*arguments))


class _RemoteStore(dist.Store):
    """torch calls these from C++, on several threads, for as long as its process groups live."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel
        self._calling = threading.Lock()

    def set(self, key: str, value: str | bytes) -> None:
        self._call("set", key, value)

    def get(self, key: str) -> bytes:
        return self._call("get", key)

    def add(self, key: str, value: int) -> int:
        return self._call("add", key, value)

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        return self._call("compare_set", key, expected_value, desired_value)

    def check(self, keys: list[str]) -> bool:
        return self._call("check", keys)

    def wait(self, keys: list[str], timeout: timedelta = TIMEOUT) -> None:
        self._call("wait", keys, timeout)

    def delete_key(self, key: str) -> bool:
        return self._call("delete_key", key)

    def num_keys(self) -> int:
        return self._call("num_keys")

    def _call(self, method: str, *arguments: Any) -> Any:
        with self._calling:
            self._channel.send((method, arguments))
            return self._channel.receive()
