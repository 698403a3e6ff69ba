"""Two keys, through the gateway. One replica serves both, so only the salt keeps their prompts apart."""

import json
import os
import re
import signal
import subprocess

import pytest
from openai import OpenAI

from e2e.support.checkpoints import TALKER
from e2e.support.cluster import SYSTEM, run
from e2e.support.load import gateway_total
from e2e.support.models import host_pids

CACHED = 48  # the whole blocks of a prompt of 50 tokens


@pytest.fixture(scope="module")
def model(deploy_for_module):
    engine = {"dtype": "float32", "extraArgs": ["--kernels=reference"]}
    return deploy_for_module("shared", model=TALKER, engine=engine, verification={"mode": "Skip"}).await_settled()


@pytest.fixture(scope="module")
def second(client, release):
    return client.with_options(api_key=release.key("second"))


def cached_tokens(client, prompt):
    return client.completions.create(
        model="shared", prompt=prompt, max_tokens=1
    ).usage.prompt_tokens_details.cached_tokens


def test_keys_share_no_cached_prefix_and_each_keeps_its_own(model, client, second, release):
    prompt = list(range(100, 150))
    assert [cached_tokens(each, prompt) for each in (client, second)] == [0, 0]
    for pod in release.pods("gateway"):
        for key in ("default", "second"):
            with OpenAI(base_url=f"http://{pod['status']['podIP']}:8000/v1", api_key=release.key(key)) as direct:
                assert cached_tokens(direct, prompt) == CACHED


def test_a_resumed_stream_keeps_its_keys_salt(model, client, second, release):
    prompt, pods = list(range(200, 250)), model.pods()
    leader, resumes = host_pids(pods[0])[0], gateway_total(release, "shared", "resumes_total")
    request = {"model": "shared", "prompt": prompt, "max_tokens": 960, "n": 2, "extra_body": {"ignore_eos": True}}
    stream = client.completions.create(**request, stream=True, stream_options={"include_usage": True})
    next(stream)
    os.kill(leader, signal.SIGKILL)
    *_, last = stream
    assert last.usage.completion_tokens == 2 * 960
    assert gateway_total(release, "shared", "resumes_total") == resumes + 1
    model.await_replaced(pods)
    # The new replica has seen this prompt only in the resumed stream.
    assert [cached_tokens(each, prompt) for each in (second, client)] == [0, CACHED]


def test_curl_through_a_forwarded_port_needs_a_key_and_nothing_else(model, release):
    command = ["kubectl", "-n", SYSTEM, "port-forward", "--address=127.0.0.1", "service/quantserve-gateway", ":8000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as forward:
        try:
            url = "http://" + re.search(r"127\.0\.0\.1:\d+", forward.stdout.readline())[0] + "/v1/models"
            refused = run("curl", "-sS", url).stdout
            listed = run("curl", "-sS", "-H", f"Authorization: Bearer {release.api_key}", url).stdout
        finally:
            forward.terminate()
    assert json.loads(refused)["error"]["code"] == "invalid_api_key"
    assert "shared" in [each["id"] for each in json.loads(listed)["data"]]
