"""The reconciler and the election, against an API server that fails on demand. The e2e tests use a real one."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from kubernetes.client import Configuration

from quantserve.kube import MODELS, PODS, ApiError, Kube
from quantserve_operator import election
from quantserve_operator.builders.support import keys_secret, service
from quantserve_operator.decision.actions import Apply, CreateKeys, StartGroup
from quantserve_operator.decision.revisions import lacks_room
from quantserve_operator.election import Election
from quantserve_operator.executor import Executor
from quantserve_operator.kinds import CONFIG_MAPS
from quantserve_operator.main import Term
from quantserve_operator.metrics import Metrics
from quantserve_operator.model import Key
from quantserve_operator.slots import InspectionSlots
from quantserve_operator.status import Status
from tests.support.gateway import in_loop
from tests.support.operator import NOW, model, pods, revision, settings

PAIR = model(parallelism={"tensor": 2, "pods": 2})
START = [
    Apply(body=service(PAIR)),
    CreateKeys(secret=keys_secret(PAIR, settings())),
    StartGroup(revision="r", pods=pods(PAIR)),
]
OVER_QUOTA = (403, "Forbidden", "exceeded quota: team")


def failure(code, reason, message=""):
    return web.json_response({"reason": reason, "message": message}, status=code)


class Api:
    def __init__(self):
        self.objects = {}
        self.refusals = {}  # by a part of the path
        self.lost_replies = set()  # the ends of paths whose write succeeds, but whose reply is a timeout

    def names(self, plural):
        return [path.rpartition("/")[2] for path in self.objects if f"/{plural}/" in path]

    async def handle(self, request):
        body, path = json.loads(await request.text() or "{}"), request.path.removesuffix("/status")
        if request.method == "POST":
            body["metadata"] |= {"uid": str(len(self.objects)), "creationTimestamp": NOW.isoformat()}
            path += f"/{body['metadata'].get('name')}"
        if refusal := next((refusal for part, refusal in self.refusals.items() if part in path), None):
            return failure(*refusal)
        if request.method in ("GET", "DELETE"):
            found = self.objects.get(path) if request.method == "GET" else self.objects.pop(path, None)
            return web.json_response(found) if found else failure(404, "NotFound")
        if request.method == "POST" and path in self.objects:
            return failure(409, "AlreadyExists")
        self.objects[path] = body
        return failure(504, "Timeout") if path.endswith(tuple(self.lost_replies)) else web.json_response(body)


@pytest.fixture
def connect(monkeypatch):
    @asynccontextmanager
    async def connect():
        api, app = Api(), web.Application()
        app.router.add_route("*", "/{path:.*}", api.handle)
        async with TestServer(app) as server:
            configuration = Configuration(host=f"http://127.0.0.1:{server.port}")
            monkeypatch.setattr("quantserve.kube._load_configuration", lambda: configuration)
            kube = Kube()
            yield api, kube
            await kube.close()

    return connect


async def start(kube):
    return await Executor(kube, Key("system", "names"), InspectionSlots(1, list, print), Metrics()).run(
        PAIR, START, NOW
    )


@in_loop
async def test_a_full_quota_of_secrets_stops_no_pod(connect):
    async with connect() as (api, kube):
        api.refusals["/secrets/"] = OVER_QUOTA
        assert await start(kube) is None
        assert len(api.names("pods")) == 2


@pytest.mark.parametrize(
    ("part", "reason", "makes_room"),
    [("/services/", "SupportRejected", False), (START[-1].pods[1]["metadata"]["name"], "QuotaExceeded", True)],
)
@in_loop
async def test_only_a_quota_that_refuses_a_pod_is_lack_of_room(connect, part, reason, makes_room):
    async with connect() as (api, kube):
        api.refusals[part] = OVER_QUOTA
        cause = (await start(kube)).cause
        assert (cause.reason, lacks_room(cause), api.names("pods")) == (reason, makes_room, [])


@in_loop
async def test_a_timeout_leaves_no_part_of_a_group(connect):
    async with connect() as (api, kube):
        api.lost_replies.add("-1")
        with pytest.raises(ApiError):
            await start(kube)
        assert api.names("pods") == []


@in_loop
async def test_a_conflict_is_not_taken_for_an_object_that_exists(connect):
    async with connect() as (api, kube):
        (pod,) = pods(model())
        await kube.create(PODS, pod)
        await kube.create(PODS, pod)
        api.refusals["/pods/"] = (409, "Conflict", "Operation cannot be fulfilled on resourcequotas")
        with pytest.raises(ApiError, match="resourcequotas"):
            await kube.create(PODS, pod)


@in_loop
async def test_a_watch_that_lags_starts_no_second_group(connect):
    async with connect() as (api, kube):
        pinned = revision(model())
        status = Status(current_revision=pinned.name, revisions=[pinned]).to_json()
        metadata = {"name": "chat", "namespace": "team", "uid": "u", "generation": 1, "creationTimestamp": "2030"}
        body = {"metadata": metadata, "spec": {"model": "hf://org/model"}, "status": status}
        api.objects[MODELS.path("team", "chat")] = body
        api.objects[CONFIG_MAPS.path("system", "names")] = {"data": {}}
        reconciler = Term(kube, None, settings(), Metrics()).reconciler  # whose watches never run
        for _ in range(3):
            await reconciler(Key("team", "chat"))
            assert len(api.names("pods")) == 1


@in_loop
async def test_a_lease_passes_when_it_has_run_out_or_is_released(connect):
    now = [0]
    async with connect() as (_, kube):
        first, second = (Election(kube, Key("system", "lease"), name, lambda: now[0]) for name in "ab")
        for now[0] in (0, 10, 20):
            assert (await first.try_to_hold(), await second.try_to_hold()) == (True, False)
        now[0] = 34
        assert not await second.try_to_hold()
        now[0] = 36
        assert (await second.try_to_hold(), await first.try_to_hold()) == (True, False)
        await first.release()
        assert not await first.try_to_hold()
        await second.release()
        assert await first.try_to_hold()


@in_loop
async def test_a_leader_that_cannot_renew_stops_working_and_later_starts_afresh(connect, monkeypatch):
    monkeypatch.setattr(election, "_RETRY_SECONDS", 0.001)
    now, events = [0], asyncio.Queue()

    async def lead():
        events.put_nowait("began")
        try:
            await asyncio.Future()
        finally:
            events.put_nowait("stopped")

    async with connect() as (api, kube):
        running = asyncio.create_task(Election(kube, Key("system", "lease"), "a", lambda: now[0]).run(lead))
        assert await events.get() == "began"
        api.refusals["/leases/"] = (503, "ServiceUnavailable")
        now[0] = 11
        assert await events.get() == "stopped"
        api.refusals.clear()
        assert await events.get() == "began"
        running.cancel()
        await asyncio.wait([running])
        assert [lease["spec"]["holderIdentity"] for lease in api.objects.values()] == [""]
