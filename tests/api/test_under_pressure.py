"""`quantserve serve` with random weights, two ranks and speculation, under schemas, fuzzing and crowds."""

import asyncio
import collections
import json
import re
import resource
import subprocess
import sys
from pathlib import Path

import aiohttp
import jsonschema
import pytest

from tests.support.checkpoints import random_llama, write_checkpoint
from tests.support.schemas import SCHEMAS
from tests.support.scripted import HELLO, eventually
from tests.support.serve_process import metric, serve_process
from tests.support.tokenizers import TEMPLATES, save_tokenizer

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
FLAGS = (
    "--no-verify --tensor-parallel-size 2 --distributed-executor-backend mp --max-num-seqs 64 --max-queued-requests 256"
)
SPECULATION = json.dumps({"method": "ngram", "prompt_lookup_min": 1})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, random_llama(vocab_size=352, max_position_embeddings=4096))
    save_tokenizer(folder, TEMPLATES["hermes"])
    with serve_process(folder, *FLAGS.split(), "--speculative-config", SPECULATION) as server:
        yield server
        assert "Traceback" not in server.log()


def all_at_once(server, client, count):
    async def crowd():
        async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session:
            return await asyncio.gather(*(client(session, index) for index in range(count)))

    return asyncio.run(crowd())


def test_200_seeded_generations_validate_or_end_with_length(server):
    async def generate(session, seed):
        schema = SCHEMAS[seed % len(SCHEMAS)]
        body = {"messages": HELLO, "seed": seed, "max_tokens": 64, "chat_template_kwargs": {"enable_thinking": False}}
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        async with session.post(CHAT, json=body) as reply:
            assert reply.status == 200, await reply.text()
            [choice] = (await reply.json())["choices"]
        if choice["finish_reason"] == "stop":
            jsonschema.validate(json.loads(choice["message"]["content"]), schema)
        return choice["finish_reason"]

    endings = collections.Counter(all_at_once(server, generate, 200))
    assert endings["stop"] >= 150 and endings["stop"] + endings["length"] == 200
    assert metric(server, "vllm:spec_decode_num_draft_tokens_total") > 0


def test_500_clients_of_which_a_third_leave(server):
    async def client(session, index):
        leaves = index % 3 == 0
        body = {"prompt": [index % 300, 7], "max_tokens": 4000 if leaves else 16, "ignore_eos": True, "stream": True}
        async with session.post(COMPLETIONS, json=body | {"stream_options": {"include_usage": True}}) as reply:
            if reply.status == 429:
                return f"retry after {reply.headers['retry-after']}"
            if leaves:
                while not (await reply.content.readline()).startswith(b"data: {"):
                    pass
                reply.close()
                return "left"
            *_, usage, done = [line for line in (await reply.text()).split("\n") if line.startswith("data: ")]
        assert (json.loads(usage[6:])["usage"]["completion_tokens"], done) == (16, "data: [DONE]")
        return "whole"

    before = metric(server, "vllm:generation_tokens_total")
    outcomes = collections.Counter(all_at_once(server, client, 500))
    assert set(outcomes) <= {"whole", "left", "retry after 1"} and outcomes["whole"] + outcomes["left"] >= 256
    held = ("vllm:num_requests_running", "vllm:num_requests_waiting", "quantserve_kv_blocks_used")
    eventually(lambda: not any(metric(server, name) for name in held))
    assert server.http.get("/internal/status").json()["in_flight"] == 0
    assert metric(server, "vllm:generation_tokens_total") - before < 16 * 500 + 400 * outcomes["left"]


@pytest.mark.skipif(sys.platform != "linux", reason="capping another process's memory needs prlimit")
def test_huge_and_deep_bodies_are_refused_at_once_under_a_memory_cap(server):
    megabyte, pid = b"x" * 2**20, server.process.pid
    bodies = [
        (413, b'{"prompt": "' + megabyte * 100 + b'"}'),
        (413, (megabyte for _ in range(100))),
        (400, b'{"prompt": "a", "user": ' + b"[" * 10_000 + b"]" * 10_000 + b"}"),
    ]
    endless = {"prompt": [7], "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", COMPLETIONS, json=endless) as other:
        lines = other.iter_lines()
        next(lines)
        used = int(re.search(r"VmData:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024
        limits = resource.prlimit(pid, resource.RLIMIT_DATA)
        resource.prlimit(pid, resource.RLIMIT_DATA, (used + 64 * 2**20, limits[1]))
        try:
            for status, body in bodies:
                reply = server.http.post(COMPLETIONS, content=body)
                assert reply.status_code == status
                assert float(re.search(rf"([\d.]+)s {reply.headers['x-request-id']}", server.log())[1]) < 1
        finally:
            resource.prlimit(pid, resource.RLIMIT_DATA, limits)
        generated = metric(server, "vllm:generation_tokens_total")
        eventually(lambda: metric(server, "vllm:generation_tokens_total") > generated)


def test_schemathesis_finds_no_500(server, tmp_path):
    # A request that names no model gets this server's, so that fuzzing reaches past the 404.
    document = server.http.get("/openapi.json").json()
    for schema in document["components"]["schemas"].values():
        if "model" in schema.get("properties", {}):
            del schema["properties"]["model"]
            schema["additionalProperties"] = False
        if "max_tokens" in schema.get("properties", {}):
            schema["properties"]["max_tokens"] = {"enum": [1, 4]}
            schema["required"] = sorted({*schema["required"], "max_tokens"})
        if "max_completion_tokens" in schema.get("properties", {}):
            schema["properties"]["max_completion_tokens"] = {"enum": [1, 4]}  # it overrides max_tokens
        if "max_output_tokens" in schema.get("properties", {}):
            schema["properties"]["max_output_tokens"] = {"enum": [1, 4]}
            schema["required"].append("max_output_tokens")
    (tmp_path / "openapi.json").write_text(json.dumps(document))
    flags = "--checks not_a_server_error --phases fuzzing --max-examples 25 --seed 1 --suppress-health-check all"
    flags += " --exclude-path /v1/messages/count_tokens"  # its fields are some of /v1/messages', and slow to generate
    flags += " --exclude-path /v2/rerank --exclude-path /rerank"  # other names of /v1/rerank
    command = [sys.executable, "-m", "schemathesis.cli", "run", "openapi.json", "--url", server.url, *flags.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0 and "passed" in result.stdout, result.stdout + result.stderr
