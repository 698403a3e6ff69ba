import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from quantserve.collectives.rendezvous import interface_of
from quantserve.errors import OptionError, RankFailure
from quantserve.ranks import channel, pods
from quantserve.ranks.channel import Channel, listen
from quantserve.ranks.pods import Members, PodGroup, follow_leader

LEADER = PodGroup(2, 0, "127.0.0.1", "127.0.0.1", "secret")


@pytest.fixture(autouse=True)
def free_port(monkeypatch):
    with listen("127.0.0.1") as taken:
        monkeypatch.setattr(pods, "HEARTBEAT_PORT", taken.getsockname()[1])


def test_a_member_asked_to_stop_has_the_leader_drain_and_leaves_with_it():
    draining = threading.Event()
    members = Members(LEADER, draining.set)
    with ThreadPoolExecutor() as pool:
        member = pool.submit(follow_leader, replace(LEADER, index=1), 1, lambda: True)
        assert draining.wait(20)
        assert not member.done()
        members.close(clean=True)
        assert member.result(20) is None


def test_a_member_fails_when_its_leader_does():
    draining = threading.Event()
    members = Members(LEADER, draining.set)
    with ThreadPoolExecutor() as pool:
        member = pool.submit(follow_leader, replace(LEADER, index=1), 1, lambda: True)
        assert draining.wait(20)
        members.close(clean=False)
        with pytest.raises(RankFailure, match="leader went away"):
            member.result(20)


def test_a_silent_stranger_holds_up_neither_members_nor_heartbeats(monkeypatch):
    monkeypatch.setattr(channel, "_HANDSHAKE_SECONDS", 3600)
    members = Members(LEADER, lambda: None)
    address = "127.0.0.1", pods.HEARTBEAT_PORT
    with socket.create_connection(address) as stranger:
        assert stranger.recv(1)  # the leader now waits for its proof
        member = Channel.connect(address, LEADER.key)
        assert member.receive() == ("alive", None)
    members.close(clean=True)
    member.close()


@pytest.mark.parametrize("token", ["", " \n"])
def test_a_group_with_an_empty_token_does_not_start(monkeypatch, token):
    group = {"GROUP_SIZE": "2", "GROUP_INDEX": "0", "LEADER_ADDRESS": "127.0.0.1", "POD_IP": "127.0.0.1"}
    for name, value in group.items():
        monkeypatch.setenv(f"QUANTSERVE_{name}", value)
    monkeypatch.setenv("RAY_AUTH_TOKEN", token)
    with pytest.raises(OptionError, match="RAY_AUTH_TOKEN is empty"):
        PodGroup.from_environment()


def test_a_caller_without_the_key_is_turned_away():
    with listen("127.0.0.1") as listener, ThreadPoolExecutor() as pool:
        accepted = pool.submit(Channel.accept, listener, "secret", 20)
        with pytest.raises(OSError):
            Channel.connect(listener.getsockname(), "guess")
        assert accepted.result() is None


def test_the_collectives_find_the_interface_of_an_ipv6_address(monkeypatch):
    table = f"{1:032} 01 80 10 80       lo\nfd{2:030} 04 40 00 82     eth0\n"
    monkeypatch.setattr("pathlib.Path.read_text", lambda path: table)  # as Linux writes /proc/net/if_inet6
    assert [interface_of(address) for address in ("fd00::2", "::1", "fd00::3")] == ["eth0", "lo", None]
