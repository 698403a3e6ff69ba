"""A served name on its way from one model to another."""

import asyncio
from dataclasses import replace

import pytest
from prometheus_client import CollectorRegistry

from quantserve.api.backend import Caller
from quantserve.gateway import directory as directory_module
from quantserve.gateway.directory import Directory
from quantserve.gateway.discovery import Listing
from quantserve.gateway.metrics import Metrics
from tests.support.counting import WHOLE, Counting, count, replicas
from tests.support.gateway import chat_model, gateway_for, in_loop, until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

CHAT = ("chat",)
STRANGER = Listing("stranger", "other", 0, local_names=CHAT)
OLD = Listing("old", "team", 1, names=CHAT, local_names=CHAT)
HEIR = Listing("heir", "team", 2, local_names=CHAT)


def test_each_form_of_a_name_leads_to_its_holder_all_through_a_hand_over():
    directory = Directory(Metrics(CollectorRegistry()), 10, spawn=None)
    forms = [("chat", None), ("chat@team", None), ("chat", {"team"})]
    letting_go = replace(OLD, local_names=("old",))
    for listings, expected in [
        ([OLD, HEIR], "old"),
        ([letting_go, HEIR], "old"),
        ([letting_go, replace(HEIR, names=CHAT)], "heir"),
        ([replace(OLD, names=()), replace(HEIR, names=CHAT)], "heir"),
        ([OLD, HEIR], "old"),
        ([HEIR], "heir"),  # deleted, and the operator has not spoken yet
    ]:
        directory.update([STRANGER, *listings])
        found = [directory.find(name, Caller(scope)).listing.name for name, scope in forms]
        assert found == [expected] * 3
        assert directory.find("chat", Caller({"other"})).listing is STRANGER

    directory.update([STRANGER, OLD])
    assert directory.find("chat", Caller({"other", "team"})).listing.name == "old"
    directory.update([STRANGER])
    assert directory.look_up("chat", Caller()) is None


def test_a_hand_over_is_bridged_where_another_namespace_holds_the_name(monkeypatch):
    directory = Directory(Metrics(CollectorRegistry()), 10, spawn=None)
    blue = Listing("blue", "other", 3, local_names=CHAT, ready=True)
    gave_up, green = replace(blue, local_names=("blue",)), Listing("green", "other", 4, local_names=CHAT)

    def answering(*listings):
        directory.update([OLD, *listings])
        assert directory.find("chat", Caller()).listing is OLD
        pool = directory.look_up("chat", Caller({"other"}))
        assert pool is directory.look_up("chat@other", Caller())
        return pool and pool.listing.name

    assert [answering(blue), answering(gave_up), answering(gave_up, green)] == ["blue"] * 3
    assert answering(gave_up, replace(green, ready=True)) == "green"
    monkeypatch.setattr(directory_module, "UNCLAIMED_SECONDS", 0)
    assert [answering(blue), answering(gave_up, green), answering(gave_up)] == ["blue", "blue", None]


@pytest.mark.parametrize("left", [[], [Listing("chat", "team")]], ids=["deleted", "renamed"])
@in_loop
async def test_a_held_request_follows_its_name(left):
    async with replicas(Counting()) as [one], gateway_for(chat_model()) as front:
        answer = asyncio.create_task(count(front))
        await until(lambda: front.metric("requests_held"))
        front.publish([*left, replace(HEIR, names=CHAT, endpoints=(one,))])
        assert await answer == [WHOLE]
        assert front.metric("requests_total", model="heir@team", result="ok") == 1
        assert not front.metric("requests_active")
