"""A replica's pods live and die together: each member holds a tether to the leader."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from quantserve.errors import OptionError, RankFailure
from quantserve.ranks.channel import Channel, ChannelServer
from quantserve.ranks.launcher import Helper

log = logging.getLogger(__name__)

TETHER_PORT = 8002
_BEAT_SECONDS = 0.5
_SILENCE_SECONDS = 60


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
            size, index = int(env["QUANTSERVE_GROUP_SIZE"]), int(env["QUANTSERVE_GROUP_INDEX"])
            return cls(size, index, env["QUANTSERVE_LEADER_ADDRESS"], env["QUANTSERVE_POD_IP"], env["RAY_AUTH_TOKEN"])
        except (KeyError, ValueError) as error:
            raise OptionError(f"The pod's group is described wrongly ({error!r}). Let the operator set it.") from None


class Members:
    """The leader's ends of the tethers."""

    def __init__(self, group: PodGroup, on_drain: Callable[[], None]) -> None:
        self.group = group
        self.ray_address: str | None = None
        self._on_drain = on_drain
        self._tethers: list[Channel] = []
        self._lost = False
        self._closed = threading.Event()
        self._server = ChannelServer((group.own_address, TETHER_PORT), group.key, self._admit)
        self._heartbeat = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._heartbeat.start()

    def check(self) -> None:
        if self._lost:
            raise RankFailure("Another pod of this replica went away. See its status and log.")

    def close(self, *, clean: bool) -> None:
        self._closed.set()
        self._heartbeat.join()
        self._server.close()
        if clean:
            self._tell("done", None)
        for tether in self._tethers:
            tether.close()

    def _admit(self, tether: Channel) -> None:
        self._tethers.append(tether)
        with contextlib.suppress(OSError):
            while tether.receive() == "drain":
                self._on_drain()
        self._lost = True

    def _beat(self) -> None:
        while not self._closed.wait(_BEAT_SECONDS):
            self._tell("alive", self.ray_address)

    def _tell(self, kind: str, value: str | None) -> None:
        for tether in self._tethers:
            with contextlib.suppress(OSError):
                tether.send((kind, value))


def follow_leader(group: PodGroup, ranks: int, stop_asked: Callable[[], bool]) -> None:
    """Be a member until the leader has drained. Asked to stop, it asks the leader to drain, and stays."""
    log.info("Pod %d of %d is calling its leader at %s", group.index, group.size, group.leader)
    while (tether := _call(group)) is None:
        if stop_asked():
            return
        time.sleep(_BEAT_SECONDS)
    tether.set_timeout(_SILENCE_SECONDS)
    node: Helper | None = None
    asked = False
    try:
        while (message := tether.receive())[0] != "done":
            if message[1] and node is None:
                node = Helper("quantserve.ranks.ray_node")
                node.send({"address": message[1], "own_address": group.own_address, "ranks": ranks})
            if node is not None:
                node.check()
            if stop_asked() and not asked:
                asked = True
                tether.send("drain")
    except OSError as error:
        raise RankFailure(f"The leader went away ({error}). Its log says why.") from None
    finally:
        tether.close()
        if node is not None:
            node.stop()


def _call(group: PodGroup) -> Channel | None:
    try:
        return Channel.connect((group.leader, TETHER_PORT), group.key)
    except OSError:
        return None
