"""Each key's limits and usage, as OpenAI's SDK and Prometheus see them."""

import asyncio
import json
import socket
from contextlib import AsyncExitStack, asynccontextmanager

import openai
import pytest
from grpc import StatusCode, aio

from quantserve.bench.serving import free_ports
from quantserve.gateway import keys, peers, usage
from quantserve_proto import inference_pb2 as pb
from tests.support.counting import Counting, replicas
from tests.support.gateway import chat_model, gateway_for, gateway_thread, in_loop, listing_of, until
from tests.support.scripted import scripted_server
from tests.support.tokenizers import save_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

REQUEST = {"model": "chat", "prompt": "Count", "max_tokens": 6}  # 7 tokens, with the prompt's one


@pytest.fixture
def gateways(tmp_path, monkeypatch):
    """Pods that know each other, with the keys `team`, whose limits are given, and `other`."""
    monkeypatch.setattr(keys, "RELOAD_SECONDS", 0.01)
    monkeypatch.setattr(peers, "ANSWER_SECONDS", 60)
    (tmp_path / "team").write_text("key")
    (tmp_path / "other").write_text("other")

    @asynccontextmanager
    async def start(replica, pods=1, more_peers=(), **limits):
        (tmp_path / ".limits").write_text(json.dumps({"team": limits}))
        ports = free_ports(pods)
        options = {"api_keys_dir": str(tmp_path), "key_limits_file": str(tmp_path / ".limits")}
        options["peer"] = tuple(f"127.0.0.1:{port}" for port in (*ports, *more_peers))
        async with replicas(replica) as [endpoint], AsyncExitStack() as stack:
            fronts = [
                await stack.enter_async_context(gateway_for(chat_model(endpoint), internal_port=port, **options))
                for port in ports
            ]
            if limits.keys() - {"priority"}:
                await until(lambda: all(front.gateway.peers.addresses for front in fronts))
            yield fronts
            for front in fronts:
                front.stop.set()

    return start


def by_key(front, name, **labels):
    return front.gateway.server.registry.get_sample_value(f"quantserve_gateway_key_{name}", {"key": "team"} | labels)


async def limit_headers(front, **request):
    try:
        reply = await front.openai.completions.with_raw_response.create(**REQUEST | request)
    except openai.RateLimitError as error:
        assert (error.code, error.type) == ("rate_limit_exceeded", "rate_limit_error")
        reply = error.response
    named = {name.removeprefix("x-ratelimit-"): value for name, value in reply.headers.items()}
    return {name: value for name, value in named.items() if name.endswith(("-tokens", "-requests", "-after"))}


@in_loop
async def test_max_concurrent_holds_over_all_pods_and_both_protocols(gateways):
    replica = Counting(pauses_after=1)
    async with gateways(replica, pods=2, maxConcurrent=3) as (one, two):
        burst = [front.openai.completions.create(**REQUEST, stream=True) for front in (one, two) * 4]
        results = await asyncio.gather(*burst, return_exceptions=True)
        streams = [each for each in results if not isinstance(each, openai.RateLimitError)]
        assert len(streams) == replica.open == 3
        assert await limit_headers(one) == {"limit-requests": "3", "remaining-requests": "0", "retry-after": "1"}
        with pytest.raises(aio.AioRpcError) as raised:
            await two.grpc.Generate(pb.GenerateRequest(**REQUEST), metadata=[("x-api-key", "key")]).read()
        assert raised.value.code() == StatusCode.RESOURCE_EXHAUSTED
        assert raised.value.trailing_metadata()["x-ratelimit-limit-requests"] == "3"
        assert by_key(one, "requests_total", result="limited") + by_key(two, "requests_total", result="limited") == 7

        assert [model.id async for model in one.openai.models.list()] == ["chat"]
        streams.append(await one.openai.with_options(api_key="other").completions.create(**REQUEST, stream=True))
        for stream in streams:
            await stream.close()
        await until(lambda: by_key(one, "requests_active") == by_key(two, "requests_active") == 0)
        replica.go_on.set()
        assert await limit_headers(two, prompt=["a"] * 5) == {"limit-requests": "3", "remaining-requests": "2"}


@in_loop
async def test_tokens_count_for_a_minute_over_all_pods(gateways, monkeypatch):
    now = 1000
    monkeypatch.setattr(usage, "monotonic", lambda: now)
    async with gateways(Counting(), pods=2, tokensPerMinute=10) as (one, two):
        assert await limit_headers(one) == {"limit-tokens": "10", "remaining-tokens": "10", "reset-tokens": "0s"}
        now += 20
        assert await limit_headers(two) == {"limit-tokens": "10", "remaining-tokens": "3", "reset-tokens": "40s"}
        now += 5
        refused = {"limit-tokens": "10", "remaining-tokens": "0", "reset-tokens": "55s", "retry-after": "35"}
        assert await limit_headers(one) == await limit_headers(two) == refused
        now += 35
        assert (await limit_headers(one))["remaining-tokens"] == "3"


@in_loop
async def test_the_sdk_waits_as_told_and_then_succeeds(gateways):
    replica = Counting(pauses_after=1)
    async with gateways(replica, maxConcurrent=1) as [front]:
        first = await front.openai.completions.create(**REQUEST, stream=True)
        second = asyncio.create_task(front.openai.with_options(max_retries=30).completions.create(**REQUEST))
        await until(lambda: by_key(front, "requests_total", result="limited"))
        replica.go_on.set()
        assert len([chunk async for chunk in first]) == (await second).usage.completion_tokens == 6


@in_loop
async def test_a_pod_that_is_down_stops_no_request(gateways):
    with socket.socket() as down:
        down.bind(("127.0.0.1", 0))
        async with gateways(Counting(), more_peers=[down.getsockname()[1]], maxConcurrent=1) as [front]:
            assert await limit_headers(front) == {"limit-requests": "1", "remaining-requests": "0"}


@in_loop
async def test_usage_counts_resumed_and_abandoned_answers_once(gateways):
    replica = Counting(dies_after=4)
    async with gateways(replica) as [front]:
        assert await limit_headers(front) == {}
        replica.pauses_after = 2
        async with await front.openai.completions.create(**REQUEST, stream=True) as stream:
            await anext(stream), await anext(stream)
        await until(lambda: by_key(front, "requests_total", result="cancelled"))
        assert by_key(front, "requests_total", result="ok") == 1
        for kind, tokens in {"prompt": 2, "completion": 8}.items():
            assert by_key(front, "tokens_total", type=kind) == tokens
            assert by_key(front, "model_tokens_total", model="chat@team", type=kind) == tokens
            assert by_key(front, "tokens_total", key="other", type=kind) == 0  # or `rate` would miss its first


@in_loop
async def test_keys_and_priorities_change_with_no_restart(gateways, tmp_path):
    replica = Counting()
    async with gateways(replica, priority=1) as [front]:
        await limit_headers(front, extra_body={"priority": -9})
        (tmp_path / ".limits").write_text(json.dumps({"renamed": {"priority": 2, "maxConcurrent": 5}}))
        (tmp_path / "team").rename(tmp_path / "renamed")
        await until(lambda: by_key(front, "requests_active") is None)
        assert (await limit_headers(front))["limit-requests"] == "5"
        assert replica.key_priorities == [1, 2]


@in_loop
async def test_a_key_that_fills_the_waiting_room_keeps_only_itself_out(tmp_path):
    for key in ("key", "other"):
        (tmp_path / key).write_text(key)
    options = {"api_keys_dir": str(tmp_path), "max_held_requests": 2}
    async with replicas(Counting()) as [one], gateway_for(chat_model(), **options) as front:
        held = []
        for key in ("key", "key", "other"):
            held.append(asyncio.create_task(front.openai.with_options(api_key=key).completions.create(**REQUEST)))
            await until(lambda: front.metric("requests_held") == len(held))
        with pytest.raises(openai.InternalServerError, match="3 requests wait for it already"):
            await front.openai.completions.create(**REQUEST)
        await front.list(one)
        assert len(await asyncio.gather(*held)) == 3


def test_each_key_reaches_the_engine_as_one_tenant_whatever_it_sends(tmp_path):
    """What the scheduler does with tenants is in tests/engine/test_fair_share.py."""
    folder, model = tmp_path / "keys", tmp_path / "model"
    for each in (folder, model):
        each.mkdir()
    save_tokenizer(model)
    for name, text in {"busy": "busy", "other": "other", ".limits": '{"other": {"priority": 2}}'}.items():
        (folder / name).write_text(text)
    options = {"api_keys_dir": str(folder), "key_limits_file": str(folder / ".limits")}
    with scripted_server(model, api_key=("key",)) as replica, gateway_thread(listing_of(replica), **options) as front:
        replica.engine.script = [7]
        for key, tricks in [("busy", {}), ("busy", {"cache_salt": "x", "priority": -9}), ("other", {})]:
            with openai.OpenAI(base_url=f"{front.url}/v1", api_key=key) as client:
                client.completions.create(model="tiny", prompt="a", max_tokens=1, extra_body=tricks)
        busy, tricky, other = replica.engine.requests
    assert busy.tenant == tricky.tenant != other.tenant
    assert [each.tenant_priority for each in (busy, tricky, other)] == [0, 0, 2]
