"""A replica fails in the middle of its answers, and no client can tell."""

import asyncio
import os
import signal
from pathlib import Path

import httpx
import pytest
from openai import AsyncOpenAI

from e2e.support.checkpoints import TALKER
from e2e.support.cluster import wait_for
from e2e.support.load import gateway_total
from e2e.support.models import host_pids
from tests.support.answers import Answer, resumable_requests
from tests.support.gateway import until

REQUESTS = list(resumable_requests(200).values())
GROUP = "quantserve.dev/group"


@pytest.fixture(scope="module")
def model(deploy_for_module):
    return deploy_for_module(
        "talker",
        model=TALKER,
        replicas=2,
        parallelism={"tensor": 2, "pods": 2},
        engine={"dtype": "float32", "extraArgs": ["--kernels=reference"]},
        verification={"mode": "Skip"},
    ).await_settled()


@pytest.fixture(scope="module")
def undisturbed(model, release):
    return converse(release, meanwhile=lambda: None)


def converse(release, meanwhile):
    """Two requests through each gateway pod: few enough that all four go to the replica that their prefix prefers."""
    key = release.api_key
    wait_for("both gateways to know both replicas", lambda: gateway_total(release, "talker", "replicas") == 4)
    urls = [f"http://{pod['status']['podIP']}:8000/v1" for pod in release.pods("gateway")] * 2
    answers = [Answer() for _ in REQUESTS]

    async def read(answer, url, request):
        async with AsyncOpenAI(base_url=url, api_key=key, max_retries=0) as client:
            return await answer.read(client, "talker", request)

    async def main():
        reading = asyncio.gather(*map(read, answers, urls, REQUESTS))
        await until(lambda: reading.done() or all(answer.under_way for answer in answers), seconds=120)
        meanwhile()
        return await reading

    return asyncio.run(main())


def main_process(pod):
    return host_pids(pod)[0]


def rank_process(pod):
    [pid] = [pid for pid in host_pids(pod) if Path(f"/proc/{pid}/cmdline").read_text().startswith("ray::RankActor")]
    return pid


@pytest.mark.parametrize(
    ("role", "find", "blow"),
    [
        pytest.param("leader", main_process, signal.SIGKILL, id="leader killed"),
        pytest.param("member", rank_process, signal.SIGKILL, id="rank killed"),
        pytest.param("member", rank_process, signal.SIGSTOP, id="rank frozen"),
    ],
)
def test_every_stream_finishes_as_if_nothing_had_happened(release, model, undisturbed, role, find, blow):
    leaders, pods = model.pods("leader"), model.pods()
    victims = {pod["metadata"]["labels"][GROUP]: find(pod) for pod in model.pods(role)}
    struck = []

    def strike():
        busy = max(leaders, key=in_flight)["metadata"]["labels"][GROUP]
        os.kill(victims[busy], blow)
        struck.extend(pod for pod in pods if pod["metadata"]["labels"][GROUP] == busy)

    resumes = gateway_total(release, "talker", "resumes_total")
    assert converse(release, meanwhile=strike) == undisturbed
    assert gateway_total(release, "talker", "resumes_total") == resumes + len(REQUESTS)
    model.await_replaced(struck)


def in_flight(leader):
    return httpx.get(f"http://{leader['status']['podIP']}:8000/internal/status", timeout=30).json()["in_flight"]
