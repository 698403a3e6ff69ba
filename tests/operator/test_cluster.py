"""Whom a change wakes, and what is found afterwards."""

import asyncio
from collections import defaultdict
from contextlib import asynccontextmanager

from quantserve.kube import MODELS, PODS, ApiError
from quantserve_operator import store
from quantserve_operator.cluster import Cluster
from quantserve_operator.kinds import CONFIG_MAPS, NODES
from quantserve_operator.model import GROUP, MODEL, ROLE, Key
from tests.support.gateway import in_loop, until
from tests.support.operator import settings


def body(name, namespace="a", **rest):
    metadata = {"name": name, "namespace": namespace, "uid": f"{namespace}/{name}", "resourceVersion": "1"}
    return {"metadata": metadata | {"generation": 1, "creationTimestamp": "2030"}, "spec": {}} | rest


def pod(model, node):
    made = body(f"{model}-0", spec={"nodeName": node})
    made["metadata"]["labels"] = {MODEL: model, GROUP: "g", ROLE: "leader"}
    return made


class Api:
    def __init__(self, items):
        self.items = items
        self.events = defaultdict(asyncio.Queue)

    async def pages(self, kind, namespace, query):
        for item in self.items.get(kind, []):
            yield {"items": [item], "metadata": {}}
        yield {"items": [], "metadata": {"resourceVersion": "1"}}

    async def watch(self, kind, *_):
        while not isinstance(event := await self.events[kind].get(), Exception):
            yield event
            self.events[kind].task_done()
        raise event

    async def change(self, kind, item, change="MODIFIED"):
        self.events[kind].put_nowait((change, item))
        await self.events[kind].join()


@asynccontextmanager
async def watching(items):
    api, woken = Api(items), set()
    cluster = Cluster(api, settings(), woken.add, print)
    running = asyncio.create_task(cluster.run())
    await cluster.listed()
    assert woken >= cluster.model_keys == set(map(Key.of, items[MODELS]))
    woken.clear()
    yield api, cluster, woken
    running.cancel()


@in_loop
async def test_a_node_wakes_only_its_own_models_and_only_when_it_is_to_go():
    items = {
        MODELS: [body("x"), body("y")],
        PODS: [pod("x", "one"), pod("y", "two")],
        NODES: [body("one"), body("two")],
    }
    async with watching(items) as (api, cluster, woken):
        await api.change(NODES, body("one", status={"heartbeat": 2}))
        assert woken == set()
        await api.change(NODES, body("one", spec={"unschedulable": True}))
        assert woken == {Key("a", "x")}
        assert [name for name, taints in cluster.removal_taints(items[PODS]).items() if taints] == ["one"]


@in_loop
async def test_a_name_concerns_its_holders_namespace_until_its_entry_is_removed():
    heir, stranger = body("heir", spec={"servedNames": ["chat"]}), body("chat", "b")
    record = body("names", data={"chat": "a/chat", "other": "a/other"})
    items = {MODELS: [body("chat"), heir, stranger, body("other")], CONFIG_MAPS: [record]}
    async with watching(items) as (api, cluster, woken):
        await api.change(MODELS, body("chat"), "DELETED")
        assert woken == {Key("a", "chat"), Key.of(heir)}
        assert [claimant.key for claimant in cluster.names(heir)[0].claimants] == [Key.of(heir)]
        woken.clear()
        await api.change(CONFIG_MAPS, record | {"data": {"other": "a/other"}})
        assert woken == {Key.of(heir), Key.of(stranger)}


@in_loop
async def test_what_a_broken_watch_missed_is_made_up_by_a_list(monkeypatch):
    monkeypatch.setattr(store, "_RETRY_SECONDS", 0)
    async with watching({MODELS: [body("kept"), body("deleted")]}) as (api, cluster, woken):
        api.items[MODELS] = [body("kept"), body("added")]
        api.events[MODELS].put_nowait(ApiError(410, "too old"))
        await until(lambda: cluster.model(Key("a", "deleted")) is None)
        assert woken == {Key("a", "deleted"), Key("a", "added")}
