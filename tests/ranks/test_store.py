"""Ranks on several machines meet at a store that obeys only those who have its key."""

import contextlib
import socket
import subprocess
import sys
from dataclasses import replace

import pytest

from quantserve.ranks.channel import encode
from quantserve.ranks.store import open_store

TWO_RANKS = """
import os, torch
from quantserve.collectives import rendezvous
from quantserve.ranks.store import StorePort

child = os.fork()
store = StorePort({address!r}, {key!r}).connect()
group = rendezvous.join(store, "127.0.0.1", int(child == 0), 2, 1, torch.device("cpu"))
assert group.all_reduce(torch.tensor([1.0 if child else 2.0])).item() == 3
os._exit(os.waitstatus_to_exitcode(os.wait()[1]) if child else 0)
"""


@pytest.fixture
def location():
    location, server = open_store("127.0.0.1", one_machine=False)
    yield location
    server.close()


def test_torch_forms_its_groups_through_the_store(location):
    script = TWO_RANKS.format(address=location.address, key=location.key)
    subprocess.run([sys.executable], input=script, text=True, check=True)


def test_the_store_obeys_nobody_without_its_key(location):
    with pytest.raises(OSError):
        replace(location, key="guess").connect()
    with socket.create_connection(location.address) as stranger, contextlib.suppress(ConnectionError):
        stranger.sendall(bytes(64) + encode(("set", ("planted", "x"))))  # a wrong proof, and then an order
        while stranger.recv(4096):
            pass
    assert location.connect().num_keys() == 0
