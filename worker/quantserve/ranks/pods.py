"""A replica's pods live and die together: each member stays connected to the leader, which sends heartbeats."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from quantserve.errors import OptionError, RankFailure
from quantserve.ranks.channel import Channel, ChannelServer
from quantserve.ranks.launcher import Helper

log = logging.getLogger(__name__)

HEARTBEAT_PORT = 8002
_HEARTBEAT_SECONDS = 0.5
_HEARTBEAT_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class PodGroup:
    """What the operator tells a pod through its environment."""

    size: int
    index: int
    leader: str
    own_address: str
    key: str = field(repr=False)

    def __post_init__(self) -> None:
        if not self.key.strip():  # anyone could then prove it, and have the leader unpickle their bytes
            raise OptionError("RAY_AUTH_TOKEN is empty. Give every pod of the group the same random token.")

    @classmethod
    def from_environment(cls) -> PodGroup | None:
        env = os.environ
        if env.get("QUANTSERVE_GROUP_SIZE", "1") == "1":
            return None
        try:
            return cls(
                size=int(env["QUANTSERVE_GROUP_SIZE"]),
                index=int(env["QUANTSERVE_GROUP_INDEX"]),
                leader=env["QUANTSERVE_LEADER_ADDRESS"],
                own_address=env["QUANTSERVE_POD_IP"],
                key=env["RAY_AUTH_TOKEN"],
            )
        except (KeyError, ValueError) as error:
            raise OptionError(f"The pod's group is described wrongly ({error!r}). Let the operator set it.") from None


class PodMembers(Protocol):
    """What starting the ranks needs of the other pods."""

    @property
    def group(self) -> PodGroup: ...

    def announce(self, ray_address: str) -> None:
        """Have them join the Ray cluster at this address."""

    def check(self) -> None:
        """Raise if one is lost."""


class Members:
    """The leader's connections to the other pods. Implements `PodMembers`."""

    def __init__(self, group: PodGroup, on_drain: Callable[[], None]) -> None:
        self.group = group
        self.ray_address: str | None = None
        self._on_drain = on_drain
        self._channels: list[Channel] = []
        self._lost = False
        self._closed = threading.Event()
        self._server = ChannelServer((group.own_address, HEARTBEAT_PORT), group.key, self._serve_member)
        self._heartbeat = threading.Thread(target=self._send_heartbeats, name="heartbeat", daemon=True)
        self._heartbeat.start()

    def announce(self, ray_address: str) -> None:
        self.ray_address = ray_address

    def check(self) -> None:
        if self._lost:
            raise RankFailure("Another pod of this replica went away. See its status and log.")

    def close(self, *, clean: bool) -> None:
        self._closed.set()
        self._heartbeat.join()
        self._server.close()
        if clean:
            self._broadcast("done", None)
        for channel in self._channels:
            channel.close()

    def _serve_member(self, channel: Channel) -> None:
        self._channels.append(channel)
        with contextlib.suppress(OSError):
            while channel.receive() == "drain":
                self._on_drain()
        self._lost = True

    def _send_heartbeats(self) -> None:
        while not self._closed.wait(_HEARTBEAT_SECONDS):
            self._broadcast("alive", self.ray_address)

    def _broadcast(self, kind: str, value: str | None) -> None:
        for channel in self._channels:
            with contextlib.suppress(OSError):
                channel.send((kind, value))


def follow_leader(group: PodGroup, ranks: int, stop_asked: Callable[[], bool]) -> None:
    """Be a member until the leader has drained. Asked to stop, it asks the leader to drain, and stays."""
    log.info("Pod %d of %d is calling its leader at %s", group.index, group.size, group.leader)
    while (channel := _connect(group)) is None:
        if stop_asked():
            return
        time.sleep(_HEARTBEAT_SECONDS)
    channel.set_timeout(_HEARTBEAT_TIMEOUT_SECONDS)
    node: Helper | None = None
    drain_sent = False
    try:
        while True:
            kind, ray_address = channel.receive()
            if kind == "done":
                return
            if ray_address and node is None:
                node = Helper("quantserve.ranks.ray_node")
                node.send({"address": ray_address, "own_address": group.own_address, "ranks": ranks})
            if node is not None:
                node.check()
            if stop_asked() and not drain_sent:
                drain_sent = True
                channel.send("drain")
    except OSError as error:
        raise RankFailure(f"The leader went away ({error}). Its log says why.") from None
    finally:
        channel.close()
        if node is not None:
            node.stop()


def _connect(group: PodGroup) -> Channel | None:
    try:
        return Channel.connect((group.leader, HEARTBEAT_PORT), group.key)
    except OSError:
        return None
