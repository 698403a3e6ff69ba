"""An adapter as a model name at the gateway."""

import asyncio
import json
from dataclasses import replace

import openai
import pytest
from prometheus_client import CollectorRegistry

from quantserve.api.backend import Caller
from quantserve.gateway.directory import Directory
from quantserve.gateway.discovery import Adapter, Listing
from quantserve.gateway.metrics import Metrics
from quantserve_proto import inference_pb2 as pb
from tests.support.counting import WHOLE, Counting, begin, replicas
from tests.support.gateway import chat_model, gateway_for, in_loop, until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

WANTED = {"adapters": {"legal": Adapter()}}
REFUSED = {"adapters": {"legal": Adapter(refusal="It matches no module.")}}


def holding(version="v1", **more):
    return Counting(adapters={"legal": version}, **more)


async def answered_by(front, model="legal", prompt="x"):
    reply = await front.openai.completions.create(model=model, prompt=prompt, max_tokens=6)
    assert (reply.model, reply.choices[0].text) == (model, WHOLE)
    return reply.system_fingerprint


async def listed(front):
    return {model.id: model.to_dict().get("parent") async for model in front.openai.models.list()}


@in_loop
async def test_it_goes_only_to_replicas_that_hold_it():
    older, namesake = Counting(features=[]), Counting(adapters={"own": "v1"})
    adapters = {"legal": Adapter(), "own": Adapter()}
    async with (
        replicas(older, holding(), namesake) as endpoints,
        gateway_for(chat_model(*endpoints, adapters=adapters), hold_seconds=0) as front,
    ):
        assert await asyncio.gather(*(answered_by(front, prompt=str(i)) for i in range(12))) == ["v1"] * 12
        with pytest.raises(openai.InternalServerError, match="none has loaded the adapter own"):
            await answered_by(front, "own")
        assert (older.requests, namesake.requests) == (0, 0)
        assert [await answered_by(front, name) for name in ("legal@team", "chat")] == ["v1", "same"]
        tokenized = await front.grpc.Tokenize(pb.TokenizeRequest(model="legal@team", prompt="!"))
        assert bytes(tokenized.token_ids) == b"legal!"


@in_loop
async def test_it_wakes_its_model_and_is_held_until_it_has_loaded():
    replica = Counting()
    async with replicas(replica) as [one], gateway_for(chat_model(**WANTED), heartbeat_timeout_seconds=2) as front:
        assert await listed(front) == {"chat": None, "legal": "chat"}
        answer = asyncio.create_task(answered_by(front))
        await until(lambda: front.metric("requests_held"))
        assert (await front.demand())["team/chat"]["active"] == 1
        await front.list(one, **WANTED)
        assert await answered_by(front, "chat") == "same"
        assert not answer.done()
        replica.adapters["legal"] = "v1"
        assert await answer == "v1"


@in_loop
async def test_a_refused_or_removed_one_says_so_also_to_those_who_waited():
    async with replicas(Counting(), holding()) as (one, two), gateway_for(chat_model(one)) as front:
        for status, error, words in [
            (REFUSED, openai.BadRequestError, "no module"),
            ({}, openai.NotFoundError, "legal"),
        ]:
            await front.list(one, **WANTED)
            held = asyncio.create_task(answered_by(front))
            await until(lambda: front.metric("requests_held"))
            await front.list(one, **status)
            for answer in (held, answered_by(front)):
                with pytest.raises(error, match=words):
                    await answer
            assert await listed(front) == {"chat": None}

        await front.list(one, two, **REFUSED)  # by one replica only
        assert (await answered_by(front), await listed(front)) == ("v1", {"chat": None, "legal": "chat"})


@in_loop
async def test_changes_since_the_last_heartbeat_fail_no_request():
    dropping, replacing = holding(), holding()
    async with (
        replicas(dropping, replacing) as endpoints,
        gateway_for(chat_model(*endpoints, **WANTED), heartbeat_timeout_seconds=600) as front,
    ):
        dropping.adapters, replacing.adapters = {}, {"legal": "v2"}
        assert await asyncio.gather(*(answered_by(front, prompt=str(i)) for i in range(12))) == ["v2"] * 12
        assert dropping.requests
        assert front.metric("revision_errors_total", revision="") == 0


@pytest.mark.parametrize("version", ["v1", "v2"])
@in_loop
async def test_its_stream_waits_for_a_replica_to_load_it_and_resumes_only_on_the_same_version(version):
    first, second = holding(dies_after=2, pauses_after=2), Counting()
    async with (
        replicas(first, second) as (one, two),
        gateway_for(chat_model(one, **WANTED), heartbeat_timeout_seconds=2) as front,
    ):
        answer = await begin(front, first, model="legal")
        await front.list(two, **WANTED)
        first.go_on.set()
        await until(lambda: front.metric("requests_held"))
        second.adapters["legal"] = version
        if version == "v1":
            assert await answer == [WHOLE]
        else:
            with pytest.raises(openai.APIError, match="has changed"):
                await answer
            assert not second.requests


@in_loop
async def test_its_stream_outlives_its_removal():
    replica = holding(pauses_after=2)
    async with replicas(replica) as [one], gateway_for(chat_model(one, **WANTED)) as front:
        answer = await begin(front, replica, model="legal")
        await front.list(one)
        replica.go_on.set()
        assert await answer == [WHOLE]


@in_loop
async def test_a_keys_scope_and_limits_hold_for_it(tmp_path):
    (tmp_path / "ours.team").write_text("key")
    (tmp_path / "theirs.other").write_text("scoped")
    (tmp_path / ".limits").write_text(json.dumps({"ours": {"tokensPerMinute": 7}}))
    options = {"api_keys_dir": str(tmp_path), "key_limits_file": str(tmp_path / ".limits")}
    async with replicas(holding()) as [one], gateway_for(chat_model(one, **WANTED), **options) as front:
        assert await answered_by(front) == "v1"
        with pytest.raises(openai.RateLimitError):
            await answered_by(front, "chat")
        front.openai = front.openai.with_options(api_key="scoped")
        assert await listed(front) == {}
        for name in ("legal", "legal@team"):
            with pytest.raises(openai.NotFoundError):
                await answered_by(front, name)


def test_a_name_that_another_namespace_holds_works_here_and_never_lingers():
    directory = Directory(Metrics(CollectorRegistry()), 10, spawn=None)
    holder = Listing("legal", "other", names=("legal",), local_names=("legal",))
    ours = replace(chat_model(ready=True, **WANTED), names=("chat",), created=1)
    directory.update([holder, ours])
    assert [model.name for model in directory.models(Caller())] == ["legal", "chat", "legal@team"]
    assert [model.name for model in directory.models(Caller({"team"}))] == ["chat", "legal"]
    directory.update([holder, replace(ours, local_names=("chat",), adapters={})])
    assert directory.look_up("legal@team", Caller()) is directory.look_up("legal", Caller({"team"})) is None
