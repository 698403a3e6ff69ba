import time

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from quantserve_operator.metrics import Metrics
from quantserve_operator.scaling import NO_DEMAND, Autoscaler, Demand, Scaler, ask_demand
from quantserve_operator.spec import Autoscaling
from quantserve_operator.status import Status
from tests.support.gateway import in_loop
from tests.support.operator import model


def scaler(replicas=0, minimum=0):
    return Scaler(Autoscaling(min_replicas=minimum, max_replicas=4, target_in_flight=10, idle_seconds=60), replicas, 0)


def sizes(scaler, demands):
    found = []
    for now, demand in demands.items():
        scaler.observe(demand, now)
        found.append(scaler.replicas(now))
    return found


def test_up_at_once_and_down_after_the_idle_time():
    demands = {0: NO_DEMAND, 1: Demand(1, 0), 2: Demand(999, 0), 30: Demand(11, 0), 63: Demand(0, 1), 91: Demand(0, 29)}
    assert sizes(scaler(), demands | {123: Demand(0, 61)}) == [0, 1, 4, 4, 2, 1, 0]


def test_a_request_between_two_looks_keeps_the_model_awake():
    assert sizes(scaler(1), {59: Demand(0, 0.5), 118: Demand(0, 59.5), 119: Demand(0, 60.5)}) == [1, 1, 0]


def test_a_new_operator_keeps_the_size_for_the_idle_time_and_then_the_minimum():
    assert sizes(scaler(3, minimum=1), {59: NO_DEMAND, 61: NO_DEMAND}) == [3, 1]


def test_gateways_add_up():
    assert Demand(2, 0) + Demand(3, 0) + Demand(0, 9) == Demand(5, 0)


@pytest.mark.parametrize(("other_gateway", "shrinks"), [({}, True), (None, False)])
def test_nothing_shrinks_while_a_gateway_is_silent(other_gateway, shrinks):
    busy = model(autoscaling={"minReplicas": 0, "maxReplicas": 4}, status=Status(desired_replicas=4))
    woken = []
    autoscaler = Autoscaler(None, "", woken.append, Metrics())
    assert autoscaler.replicas(busy, proven=True) == 4
    autoscaler.observe([{"team/chat": Demand(0, 9999)}, other_gateway], time.monotonic() + 3600)
    assert bool(woken) == shrinks


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ('{"a/b": {"active": 2, "idle_seconds": 0, "later": 1}}', {"a/b": Demand(2, 0)}),
        ("<html>", None),
        ("[]", None),
        ('{"a/b": {"active": 2}}', None),
        ('{"a/b": {"active": 1e999, "idle_seconds": NaN}}', None),
    ],
)
@in_loop
async def test_a_malformed_reply_is_silence(reply, answer):
    async def handle(_):
        return web.Response(text=reply)

    app = web.Application()
    app.router.add_get("/internal/demand", handle)
    async with TestServer(app) as gateway, aiohttp.ClientSession() as http:
        assert await ask_demand(http, "127.0.0.1", gateway.port) == answer
