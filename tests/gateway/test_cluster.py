"""Discovery against an API server that misbehaves on demand. The e2e tests use a real one."""

import asyncio
import base64
import hashlib
import hmac
import json
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from quantserve.gateway.cluster import ClusterDiscovery
from quantserve.gateway.discovery import Canary
from quantserve.kube import Kube
from tests.support.gateway import in_loop, until


def model(name, spec=(), **status):
    metadata = {"uid": name, "name": name, "namespace": "a", "creationTimestamp": "2026-01-01T00:00:00Z"}
    return {"metadata": metadata | {"resourceVersion": "2", "generation": 3}, "spec": dict(spec), "status": status}


def pod(uid, ip="127.0.0.1", ready="True", **metadata):
    return {
        "metadata": {"uid": uid, "namespace": "a", "resourceVersion": "2", "ownerReferences": [{"uid": "chat"}]}
        | metadata,
        "spec": {"containers": [{"ports": [{"name": "grpc", "containerPort": 8001}]}, {}]},
        "status": {"podIP": ip, "conditions": [{"type": "Ready", "status": ready}]},
    }


def secret(**entries):
    data = {entry: base64.b64encode(key.encode()).decode() for entry, key in entries.items()}
    return {"metadata": {"uid": "secret", "resourceVersion": "2"}, "data": data}


class Api:
    def __init__(self, models, pods):
        self.items = {"quantmodels": models, "pods": pods, "secrets": [secret(key="master")]}
        self.events = {kind: asyncio.Queue() for kind in self.items}
        self.status = 200
        self.published = []

    async def handle(self, request):
        assert request.headers["Authorization"] == "Bearer token"
        kind = request.path.rsplit("/", 1)[1]
        if self.status != 200:
            return web.Response(status=self.status)
        if "watch" not in request.query:
            return web.json_response({"metadata": {"resourceVersion": "1"}, "items": self.items[kind]})
        reply = web.StreamResponse()
        await reply.prepare(request)
        while True:  # it never ends on time, like a dead connection
            await reply.write(json.dumps(await self.events[kind].get()).encode() + b"\n")

    def replicas(self):
        return [endpoint.id for listing in self.published[-1] for endpoint in listing.endpoints]


@pytest.fixture
def discovering(tmp_path, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr("kubernetes.config.kube_config.KUBE_CONFIG_DEFAULT_LOCATION", str(tmp_path / "config"))

    @asynccontextmanager
    async def start(api, watch_seconds=30):
        app = web.Application()
        app.router.add_get("/{path:.*}", api.handle)
        async with TestServer(app) as server:
            config = {
                "current-context": "test",
                "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
                "clusters": [{"name": "test", "cluster": {"server": str(server.make_url(""))}}],
                "users": [{"name": "test", "user": {"token": "token"}}],
            }
            (tmp_path / "config").write_text(json.dumps(config))
            kube = Kube()
            discovery = ClusterDiscovery(kube, ["a"], "system/worker-key", watch_seconds)
            task = asyncio.create_task(discovery.run(api.published.append))
            await until(lambda: api.published)
            yield
            assert task.cancel()
            await kube.close()

    return start


@in_loop
async def test_only_ready_leaders_that_the_model_owns_get_requests(discovering):
    pods = [
        pod("ready"),
        pod("six", ip="::1"),
        pod("loading", ready="False"),
        pod("draining", deletionTimestamp="2026-01-01T00:00:00Z"),
        pod("of-a-deleted-namesake", ownerReferences=[{"uid": "earlier"}]),
        pod("from-elsewhere", namespace="b"),
    ]
    api = Api([model("chat", {"servedNames": ["won", "lost"]}, servedNames=["won"])], pods)
    async with discovering(api):
        [[listing]] = api.published
    assert (listing.names, listing.local_names) == (("won",), ("won", "lost"))
    assert [endpoint.address for endpoint in listing.endpoints] == ["127.0.0.1:8001", "[::1]:8001"]
    assert listing.endpoints[0].key == hmac.new(b"master", b"a/chat", "sha256").hexdigest()


@in_loop
async def test_a_revision_that_is_not_routed_gets_no_request(discovering):
    pods = [pod(revision, labels={"quantserve.dev/revision": revision}) for revision in ("gated", "new", "old")]
    canary = {"revision": "new", "percent": 10, "startedAt": "then"}
    api = Api([model("chat", routedRevisions=["old", "new"], canary=canary)], pods)
    async with discovering(api):
        [[listing]] = api.published
        assert [endpoint.revision for endpoint in listing.endpoints] == ["new", "old"]
        assert listing.canary == Canary(revision="new", percent=10, started_at="then")
        api.events["quantmodels"].put_nowait({"type": "MODIFIED", "object": model("chat", routedRevisions=[])})
        await until(lambda: api.replicas() == [])


@in_loop
async def test_adapters_are_names_of_their_model(discovering):
    adapters = [
        {"name": "held", "state": "Loading"},
        {"name": "bad", "state": "Refused", "message": "It is another base's."},
        {"name": "badly-replaced", "state": "Refused", "message": "It is damaged.", "previous": {"id": "1"}},
    ]
    api = Api([model("chat", servedNames=["chat"], adapterNames=["held", "removed"], adapters=adapters)], [])
    async with discovering(api):
        [[listing]] = api.published
    assert (listing.names, listing.local_names) == (("chat", "held"), ("chat", "held", "bad", "badly-replaced"))
    assert [adapter.refusal for adapter in listing.adapters.values()] == ["", "It is another base's.", ""]


@in_loop
async def test_each_pod_gets_the_key_that_it_was_made_with(discovering):
    def made_with(worker_key):
        """As every release's operator names a pod's Secret."""
        key_id = hashlib.sha256(hmac.new(worker_key, b"name", "sha256").hexdigest().encode()).hexdigest()[:5]
        source = {"secretKeyRef": {"name": f"chat-keys-{key_id}", "key": "api-key"}}
        made = pod(worker_key.decode())
        made["spec"]["containers"][1]["env"] = [{"name": "QUANTSERVE_API_KEY", "valueFrom": source}]
        return made

    def keys_fit():
        [listing] = api.published[-1]
        return [each.key == hmac.new(each.id.encode(), b"a/chat", "sha256").hexdigest() for each in listing.endpoints]

    api = Api([model("chat")], [made_with(key) for key in (b"1st\n", b"2nd", b"3rd")])
    api.items["secrets"] = [secret(key="2nd", previous="1st\n")]
    async with discovering(api):
        assert keys_fit() == [True, True, False]
        api.events["secrets"].put_nowait({"type": "MODIFIED", "object": secret(key="3rd")})
        await until(lambda: all(keys_fit()))


@in_loop
async def test_models_that_cannot_wake_are_not_waited_for(discovering):
    def invalid(generation):
        return [{"type": "Progressing", "status": "False", "reason": "RolloutFailed", "observedGeneration": generation}]

    models = [
        model("new"),
        model("stopped", {"replicas": 0}),
        model("asleep", {"replicas": 0, "autoscaling": {}}),
        model("invalid", conditions=invalid(3)),
        model("just-mended", conditions=invalid(2)),
        model("badly-edited", conditions=invalid(3), lastGoodRevision="1"),
    ]
    api = Api(models, [])
    async with discovering(api):
        assert [listing.name for listing in api.published[-1] if listing.hopeless] == ["stopped", "invalid"]


@in_loop
async def test_events_are_followed_and_an_outage_loses_nothing(discovering):
    api = Api([model("chat")], [pod("one")])
    async with discovering(api):
        api.events["pods"].put_nowait({"type": "ADDED", "object": pod("two")})
        api.events["pods"].put_nowait({"type": "DELETED", "object": pod("one")})
        await until(lambda: api.replicas() == ["two"])

        api.status, api.items["pods"] = 403, [pod("three")]
        api.events["pods"].put_nowait({"type": "ERROR", "object": {"code": 410, "message": "too old"}})
        await asyncio.sleep(0.7)
        assert api.replicas() == ["two"]
        api.status = 200
        await until(lambda: api.replicas() == ["three"])


@in_loop
async def test_a_silent_watch_is_replaced(discovering):
    api = Api([model("chat")], [])
    async with discovering(api, watch_seconds=1):
        api.items["pods"] = [pod("unannounced")]
        await until(lambda: api.replicas() == ["unannounced"])
