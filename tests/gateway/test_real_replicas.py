"""The gateway in front of `quantserve serve` processes. Reference kernels in float32 make answers comparable."""

import asyncio
import json
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal

import httpx
import pydantic
import pytest
from openai import AsyncOpenAI
from prometheus_client import CollectorRegistry

from quantserve import Engine
from quantserve.api.options import ChatOptions
from quantserve.errors import RankFailure
from quantserve.gateway.discovery import Canary, Endpoint
from quantserve.replica.backend.local import LocalBackend
from quantserve_proto import inference_pb2 as pb
from tests.support.answers import NO_THINKING, Answer, resumable_requests, save_talker
from tests.support.counting import replicas
from tests.support.dialects import MessageStream, ResponseStream
from tests.support.gateway import chat_model, gateway_for, in_loop
from tests.support.serve_process import serve_process

HELLO = [{"role": "user", "content": "Hello there"}]
TOOL_CALL = {key: value for key, value in resumable_requests(40)["tool call"].items() if key != "extra_body"}
FLAGS = ["--kernels", "reference", "--dtype", "float32", "--no-verify", "--kv-cache-memory-bytes", "16Mi"]


@contextmanager
def serving(folder):
    with serve_process(folder, *FLAGS, "--served-model-name", "chat", "--api-key", "key") as replica:
        replica.endpoint = Endpoint(replica.target, replica.target, "key")
        try:
            yield replica
        finally:
            replica.process.kill()  # it may be frozen


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_talker(folder)
    return str(folder)


@pytest.fixture(scope="module")
def replica(folder):
    with serving(folder) as replica:
        yield replica


def comparable(reply):
    """Without what differs between any two calls."""
    if isinstance(reply, dict):
        return {k: comparable(v) for k, v in reply.items() if k not in ("id", "created", "cached_tokens")}
    if isinstance(reply, list):
        return [comparable(item) for item in reply]
    return pytest.approx(reply, abs=1e-4) if isinstance(reply, float) else reply


@in_loop
async def test_replies_equal_the_replicas_own(replica):
    chat = {"messages": HELLO, "max_tokens": 12, "seed": 1} | NO_THINKING
    cases = [
        ("/v1/chat/completions", 200, chat | {"n": 3, "logprobs": True, "top_logprobs": 2, "stop": ["e"]}),
        ("/v1/chat/completions", 200, chat | {"response_format": {"type": "json_object"}, "logit_bias": {"9": 5}}),
        ("/v1/chat/completions", 200, TOOL_CALL | NO_THINKING),
        ("/v1/completions", 200, {"prompt": ["héllo", "日本語"], "n": 2, "seed": 2, "echo": True, "logprobs": 1}),
        ("/v1/completions", 200, {"prompt": [5, 6, 7], "max_tokens": 0, "echo": True, "logprobs": 0}),
        ("/tokenize", 200, {"messages": HELLO}),
        ("/detokenize", 200, {"tokens": [40, 50, 60]}),
        ("/v1/completions", 400, {"prompt": [5] * 2000}),
        ("/detokenize", 400, {"tokens": [10**6]}),
        ("/v1/chat/completions", 400, chat | {"logit_bias": {"99999": 1}}),
    ]
    async with (
        gateway_for(chat_model(replica.endpoint)) as front,
        httpx.AsyncClient(base_url=replica.url, headers={"Authorization": "Bearer key"}, timeout=60) as direct,
    ):
        for path, status, body in cases:
            theirs, ours = [await client.post(path, json=body | {"model": "chat"}) for client in (direct, front.http)]
            assert (theirs.status_code, ours.status_code) == (status, status), ours.text
            assert comparable(ours.json()) == comparable(theirs.json())
        assert comparable((await front.http.get("/v1/models")).json()) == comparable(
            (await direct.get("/v1/models")).json()
        )


@in_loop
async def test_keys_share_no_cached_prefix_and_each_keeps_its_own(replica, tmp_path):
    for key in ("first", "second"):
        (tmp_path / key).write_text(key)
    prompt = list(range(100, 150))

    async def over_http(key):
        body = {"model": "chat", "prompt": prompt, "max_tokens": 1}
        reply = await front.http.post("/v1/completions", json=body, headers={"Authorization": f"Bearer {key}"})
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    async def over_grpc(key):
        request = pb.GenerateRequest(model="chat", token_ids=prompt, max_tokens=1)
        events = [event async for event in front.grpc.Generate(request, metadata=[("authorization", f"Bearer {key}")])]
        return events[-1].usage.cached_tokens

    async with gateway_for(chat_model(replica.endpoint), api_keys_dir=str(tmp_path)) as front:
        assert [await over_http("first"), await over_grpc("second")] == [0, 0]
        assert [await over_grpc("first"), await over_http("second")] == [48, 48]
    async with gateway_for(chat_model(replica.endpoint), api_keys_dir=str(tmp_path)) as front:
        assert await over_http("first") == 48, "every gateway pod gives a key the same salt"


@in_loop
async def test_the_sdks_helpers_work(replica):
    class Choice(pydantic.BaseModel):
        city: Literal["Paris", "Rome"]

    async with gateway_for(chat_model(replica.endpoint)) as front:
        chat, request = front.openai.chat.completions, {"model": "chat@team", "messages": HELLO, "seed": 3}
        request["extra_body"] = NO_THINKING
        parsed = await chat.parse(**request, response_format=Choice)
        assert (parsed.model, type(parsed.choices[0].message.parsed)) == ("chat@team", Choice)
        async with chat.stream(**request, response_format=Choice) as stream:
            streamed = await stream.get_final_completion()
        assert streamed.choices[0].message.content == parsed.choices[0].message.content


@in_loop
async def test_answers_survive_a_frozen_replica_and_a_killed_one(folder, replica):
    ruled = NO_THINKING | {"seed": 5, "min_tokens": 120, "bad_words": ["he t"]}
    requests = [(Answer, request) for request in resumable_requests(120).values()]
    requests.append((ResponseStream, {"max_output_tokens": 120, "extra_body": ruled}))
    requests.append((MessageStream, {"max_tokens": 120, "extra_body": ruled}))
    async with AsyncOpenAI(base_url=f"{replica.url}/v1", api_key="key") as direct:
        undisturbed = await asyncio.gather(*(kind().read(direct, "chat", request) for kind, request in requests))

    with serving(folder) as victim:
        for last_signal in (signal.SIGSTOP, signal.SIGKILL):
            victim.process.send_signal(signal.SIGCONT)
            async with gateway_for(chat_model(victim.endpoint), heartbeat_timeout_seconds=3) as front:
                answers = {kind(): request for kind, request in requests}
                reading = asyncio.gather(*(each.read(front.openai, "chat", answers[each]) for each in answers))
                # The victim runs only in short bursts, so it cannot finish before we have looked.
                while not all(answer.under_way for answer in answers) and not reading.done():
                    victim.process.send_signal(signal.SIGCONT)
                    time.sleep(0.01)
                    victim.process.send_signal(signal.SIGSTOP)
                    await asyncio.sleep(0.01)
                victim.process.send_signal(last_signal)
                front.publish([chat_model(victim.endpoint, replica.endpoint)])
                assert await reading == undisturbed
                assert front.metric("resumes_total") == len(requests)


@in_loop
async def test_the_stable_revision_goes_on_from_the_tokens_of_a_canary_with_other_weights(folder, replica):
    class Dying(LocalBackend):
        async def relay(self, request, caller):
            request.request.max_tokens = 4
            async for event in super().relay(request, caller):
                if event.HasField("usage"):
                    raise RankFailure("A rank died.")
                if event.HasField("delta"):
                    event.delta.finish_reason = ""
                yield event

    async def answer(prompt, length):
        request = pb.GenerateRequest(model="chat", token_ids=prompt, max_tokens=length, temperature=0, ignore_eos=True)
        events = [event async for event in front.grpc.Generate(request)]
        return events[0].start.fingerprint, [token for event in events for token in event.delta.token_ids]

    canary = Canary(revision="new", percent=100, started_at="")
    with Engine(folder, quantization="int8", verify=False, kv_cache_memory_bytes=16 << 20) as engine:
        async with (
            replicas(Dying(engine._replica, ["chat"], ChatOptions(), CollectorRegistry())) as [new],
            gateway_for(chat_model(replica.endpoint, replace(new, revision="new"), canary=canary)) as front,
        ):
            begun_by, tokens = await answer([5, 6, 7], 12)
            await front.list(replica.endpoint)
            stable, rest = await answer([5, 6, 7, *tokens[:4]], 8)
            assert begun_by != stable
            assert (tokens[4:], front.metric("resumes_total")) == (rest, 1)


def test_bench_compares_a_url_with_a_model_that_it_starts(folder, replica):
    load = ["--model", "chat", "--api-key", "key", "--num-prompts", "2", "--input-len", "9", "--output-len", "5"]
    command = [sys.executable, "-m", "quantserve", "bench", replica.url, folder, *FLAGS, *load, "--json"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert [(result["input_tokens"], result["output_tokens"]) for result in report["results"]] == [(54, 30)] * 2
    assert report["ratios"]["ttft_p50_ms"] > 0
