"""The gateway over real sockets, in front of replicas that count aloud and fail on cue."""

import asyncio
import hashlib
from dataclasses import replace

import openai
import pytest
from grpc import StatusCode, aio

from quantserve.api.errors import ApiError
from quantserve.errors import InvalidRequest
from quantserve.gateway import placement
from quantserve.gateway.discovery import Listing
from quantserve_proto import inference_pb2 as pb
from tests.support.counting import WHOLE, Counting, begin, count, replicas
from tests.support.gateway import chat_model, gateway_for, in_loop, until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of /v1/completions


@pytest.mark.parametrize("dies_after", [0, 1, 5, 11, 12])
@in_loop
async def test_an_answer_goes_on_elsewhere_from_any_point(dies_after):
    first = Counting(dies_after=dies_after, pauses_after=dies_after)
    async with replicas(first, Counting()) as (one, two), gateway_for(chat_model(one)) as front:
        answer = asyncio.create_task(count(front, n=2))
        await until(lambda: first.open)
        await front.list(two)
        first.go_on.set()
        assert await answer == [WHOLE, WHOLE]
        assert (front.metric("resumes_total"), front.metric("requests_total", result="ok")) == (1, 1)


@in_loop
async def test_a_resumed_answer_keeps_its_keys_salt(tmp_path):
    for key in ("key", "other"):
        (tmp_path / key).write_text(key)
    dying = Counting(dies_after=4)
    async with replicas(dying) as [one], gateway_for(chat_model(one), api_keys_dir=str(tmp_path)) as front:
        assert await count(front) == [WHOLE]
        front.openai = front.openai.with_options(api_key="other")
        assert await count(front) == [WHOLE]
    begun, resumed, others, others_resumed = dying.salts
    assert begun == resumed != others == others_resumed
    assert hashlib.sha256(b"key").digest() not in begun, "a worker could try guesses at the key"


@in_loop
async def test_a_resumed_answer_keeps_its_priority():
    dying = Counting(dies_after=4)
    async with replicas(dying) as [one], gateway_for(chat_model(one)) as front:
        await front.openai.completions.create(model="chat", prompt="x", max_tokens=6, extra_body={"priority": -2})
    assert dying.priorities == [-2, -2]


@in_loop
async def test_an_answer_passes_over_replicas_that_refuse_it_or_may_cut_it_short():
    first = Counting(dies_after=2, pauses_after=2)
    strict = Counting(refusal=InvalidRequest("Too many images."))
    shorter = Counting(max_model_len=48)
    async with replicas(first, strict, shorter) as (one, *others), gateway_for(chat_model(one)) as front:
        answer = await begin(front, first)
        await front.list(*others)
        first.go_on.set()
        assert await answer == [WHOLE]
    assert (strict.requests, shorter.requests) == (1, 1)


@in_loop
async def test_an_answer_waits_for_a_full_replica_rather_than_take_a_shorter_context(monkeypatch):
    monkeypatch.setattr(placement, "HEARTBEAT_SECONDS", 0.05)
    first = Counting(dies_after=2, pauses_after=2)
    full, shorter = Counting(refusal=ApiError(429, "Full.", retry_after=1)), Counting(max_model_len=48)
    async with replicas(first, full, shorter) as (one, *others), gateway_for(chat_model(one)) as front:
        answer = await begin(front, first)
        await front.list(*others)
        first.go_on.set()
        await until(lambda: full.requests)
        full.refusal = None
        assert await answer == [WHOLE]
    assert not shorter.requests


@in_loop
async def test_an_answer_that_every_replica_refuses_ends_with_the_refusal():
    first = Counting(dies_after=2, pauses_after=2)
    strict = Counting(refusal=InvalidRequest("Too many images."))
    async with replicas(first, strict) as (one, two), gateway_for(chat_model(one)) as front:
        answer = await begin(front, first)
        await front.list(two)
        first.go_on.set()
        with pytest.raises(openai.APIError, match="Too many images"):
            await answer


@in_loop
async def test_a_poisonous_request_is_resumed_only_twice():
    backends = [Counting(dies_after=1) for _ in range(5)]
    async with replicas(*backends) as endpoints, gateway_for(chat_model(*endpoints)) as front:
        with pytest.raises(openai.InternalServerError, match="3 replicas failed") as raised:
            await front.openai.with_options(max_retries=2).completions.create(model="chat", prompt="x", max_tokens=6)
        assert raised.value.code == "too_many_resumes"
        assert sum(backend.requests for backend in backends) == 3


@in_loop
async def test_another_model_never_continues_an_answer():
    old, new = Counting(dies_after=2, pauses_after=2), Counting(fingerprint="other")
    async with replicas(old, new) as (one, two), gateway_for(chat_model(one)) as front:
        answer = await begin(front, old)
        await front.list(two)
        old.go_on.set()
        with pytest.raises(openai.APIError, match="has changed"):
            await answer
        assert new.requests == 0


@in_loop
async def test_a_broken_stream_waits_for_a_restart():
    first = Counting(dies_after=2, pauses_after=2)
    async with replicas(first, Counting()) as (one, two), gateway_for(chat_model(one)) as front:
        answer = await begin(front, first)
        await front.list()
        first.go_on.set()
        await until(lambda: front.metric("requests_held"))
        await front.list(two)
        assert await answer == [WHOLE]


@pytest.mark.parametrize("still_listed", [True, False])
@in_loop
async def test_heartbeats_notice_a_silent_replica(still_listed):
    first = Counting(pauses_after=2)
    async with replicas(first, Counting()) as (one, two):
        async with gateway_for(chat_model(one), heartbeat_timeout_seconds=1) as front:
            answer = await begin(front, first)
            await front.list(two, *[one][:still_listed])
            first.silent = True
            assert await answer == [WHOLE]
            assert (front.metric("resumes_total"), front.metric("replicas")) == (1, 1)
        first.go_on.set()


@in_loop
async def test_a_replica_too_busy_for_heartbeats_keeps_its_streams():
    busy = Counting(token_seconds=0.3)
    async with replicas(busy) as [one], gateway_for(chat_model(one), heartbeat_timeout_seconds=1) as front:
        answer = await begin(front, busy)
        busy.silent = True
        assert await answer == [WHOLE]
        assert (busy.requests, front.metric("replicas")) == (1, 0)
        busy.go_on.set()


@in_loop
async def test_a_retired_replica_finishes_its_streams():
    first = Counting(pauses_after=2)
    async with replicas(first) as [one], gateway_for(chat_model(one), heartbeat_timeout_seconds=2) as front:
        answer = await begin(front, first)
        await front.list()
        await asyncio.sleep(1)
        first.go_on.set()
        assert await answer == [WHOLE]
        assert front.metric("resumes_total") == 0


@in_loop
async def test_refusals_are_not_resumes():
    full = [Counting(refusal=ApiError(429, "Full.", code="full", retry_after=3)) for _ in range(2)]
    draining = [Counting(refusal=ApiError(503, "Draining.", code="draining")) for _ in range(3)]
    async with replicas(*full, *draining, Counting()) as endpoints, gateway_for(chat_model()) as front:
        await front.list(*endpoints[:2])
        with pytest.raises(openai.RateLimitError) as raised:
            await count(front)
        assert (raised.value.response.headers["retry-after"], [backend.requests for backend in full]) == ("3", [1, 1])
        await front.list(*endpoints)
        assert await asyncio.gather(*(count(front, prompt=str(i)) for i in range(12))) == [[WHOLE]] * 12
        assert front.metric("resumes_total") == 0


@in_loop
async def test_a_pod_that_is_not_the_models_replica_gets_no_request():
    class Nameless(Counting):
        async def list_models(self, caller):
            return []

    strangers = [Nameless(), Counting()]
    async with replicas(*strangers, Counting()) as (one, two, ours), gateway_for(chat_model()) as front:
        front.publish([chat_model(one, replace(two, key="another model's"), ours)])
        assert await asyncio.gather(*(count(front, prompt=str(i)) for i in range(8))) == [[WHOLE]] * 8
        assert ([stranger.requests for stranger in strangers], front.metric("replicas")) == ([0, 0], 1)


@in_loop
async def test_replicas_that_refuse_the_worker_key_fail_requests_at_once_and_are_counted():
    async with replicas(Counting()) as [one], gateway_for(chat_model()) as front:
        front.publish([chat_model(replace(one, key="from another render"))])
        with pytest.raises(openai.InternalServerError) as raised:
            await count(front)
        assert (raised.value.status_code, raised.value.code) == (503, "worker_key_refused")
        assert front.metric("worker_key_refusals_total") > 0
        await front.list(one)
        assert await count(front) == [WHOLE]


@in_loop
async def test_a_bad_request_keeps_its_error_and_is_tried_once():
    backends = [Counting(refusal=InvalidRequest("Too long.", "prompt", "context_length_exceeded")) for _ in range(2)]
    async with replicas(*backends) as endpoints, gateway_for(chat_model(*endpoints)) as front:
        with pytest.raises(openai.BadRequestError, match="Too long") as raised:
            await count(front)
        assert (raised.value.param, raised.value.code) == ("prompt", "context_length_exceeded")
        assert sum(backend.requests for backend in backends) == 1


@in_loop
async def test_a_client_that_leaves_frees_its_replica():
    replica = Counting(pauses_after=1)
    async with replicas(replica) as [one], gateway_for(chat_model(one)) as front:
        (await begin(front, replica)).cancel()
        await until(lambda: not replica.open and not front.metric("requests_active"))
        assert (front.metric("requests_total", result="cancelled"), front.metric("replicas")) == (1, 1)


@in_loop
async def test_a_sleeping_model_is_listed_and_its_requests_are_held():
    async with replicas(Counting()) as [one], gateway_for(chat_model(), max_held_requests=2) as front:
        assert [model.id async for model in front.openai.models.list()] == ["chat"]
        assert await front.demand() == {}
        held = asyncio.gather(count(front), front.grpc.Tokenize(pb.TokenizeRequest(model="chat", prompt="a")))
        await until(lambda: front.metric("requests_held") == 2)
        assert await front.demand() == {"team/chat": {"active": 2, "idle_seconds": 0}}
        with pytest.raises(openai.InternalServerError, match="2 requests wait"):
            await count(front)
        await front.list(one)
        assert await held == [[WHOLE], pb.TokenizeResponse(token_ids=[97])]
        assert (await front.demand())["team/chat"]["idle_seconds"] > 0


@pytest.mark.parametrize("stream", [False, True])
@in_loop
async def test_a_held_client_that_leaves_is_no_longer_demand(stream):
    async with gateway_for(chat_model()) as front:
        held = asyncio.create_task(front.openai.completions.create(model="chat", prompt="x", stream=stream))
        await until(lambda: front.metric("requests_held"))
        held.cancel()
        await until(lambda: not front.metric("requests_active"))


@pytest.mark.parametrize(("hopeless", "hold_seconds"), [(False, 0.2), (True, 300)])
@in_loop
async def test_waiting_in_vain_ends_in_a_503(hopeless, hold_seconds):
    async with gateway_for(chat_model(state="it is broken", hopeless=hopeless), hold_seconds=hold_seconds) as front:
        with pytest.raises(openai.InternalServerError, match="it is broken") as raised:
            await count(front)
        assert (raised.value.status_code, raised.value.response.headers["retry-after"]) == (503, "5")


@in_loop
async def test_no_404_before_the_models_are_known():
    async with gateway_for(synced=False) as front:
        assert (await front.http.post("/v1/completions", json={"model": "chat", "prompt": "x"})).status_code == 503
        assert (await front.http.get("/health")).status_code == 503


@in_loop
async def test_names_and_scoped_keys(tmp_path):
    (tmp_path / "admin").write_text("key")
    (tmp_path / "theirs.other").write_text("scoped")
    ours, theirs = Counting(), Counting()
    async with replicas(ours, theirs) as (one, two):
        younger = Listing("copy", "other", 1, names=("chat", "chat@team"), local_names=("chat",), endpoints=(two,))
        async with gateway_for(younger, chat_model(one), api_keys_dir=str(tmp_path)) as front:
            for name in ("chat", "chat@team", "chat@other"):
                await count(front, model=name)
            assert (ours.requests, theirs.requests) == (2, 1)
            assert [model.id async for model in front.openai.models.list()] == ["chat", "copy@other"]

            front.openai = front.openai.with_options(api_key="scoped")
            assert [model.id async for model in front.openai.models.list()] == ["chat"]
            for name in ("chat", "copy@other"):
                await count(front, model=name)
            assert (ours.requests, theirs.requests) == (2, 3)
            for name in ("chat@team", "absent"):
                with pytest.raises(openai.NotFoundError):
                    await count(front, model=name)

            assert (await front.http.get("/v1/models")).status_code == 401
            with pytest.raises(aio.AioRpcError) as raised:
                await front.grpc.ListModels(pb.ListModelsRequest())
            assert raised.value.code() == StatusCode.UNAUTHENTICATED
            assert (await front.http.get("/metrics", headers={"Authorization": "Bearer key"})).status_code == 404


@in_loop
async def test_grpc_clients_see_neither_resume_state_nor_resuming():
    async with replicas(Counting(dies_after=4)) as [one], gateway_for(chat_model(one)) as front:
        start, *deltas, usage = [
            event async for event in front.grpc.Generate(pb.GenerateRequest(model="chat", prompt="x", max_tokens=6))
        ]
        assert start.start == pb.Start(id="id", model="chat", fingerprint="same", prompt_tokens=1)
        assert ("".join(event.delta.text for event in deltas), usage.usage.completion_tokens) == (WHOLE, 6)


@in_loop
async def test_a_stopping_gateway_finishes_streams_and_moves_connections_off():
    replica = Counting(pauses_after=2)
    async with (
        replicas(replica) as [one],
        gateway_for(chat_model(one), drain_delay_seconds=1, drain_seconds=300) as front,
    ):
        answer = await begin(front, replica)
        front.stop.set()
        await asyncio.sleep(0.05)
        late = await front.http.get("/v1/models")
        assert (late.status_code, late.headers.get("connection")) == (200, "close")
        assert (await front.http.get("/health")).status_code == 503
        await asyncio.sleep(1.2)
        assert not front.running.done()
        replica.go_on.set()
        assert await answer == [WHOLE]
