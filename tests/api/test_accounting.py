"""Logs and metrics tell what happened to every request, and errors name the field."""

import re
import socket

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from quantserve.errors import GenerationError
from tests.support.scripted import HELLO, eventually, scripted_server

CHAT = "/v1/chat/completions"


def test_a_request_that_reaches_no_route_is_counted(text_folder):
    with scripted_server(text_folder) as server:
        server.http.post("/health")
        with socket.create_connection(("127.0.0.1", server.server.http_port)) as client:
            client.sendall(b"not HTTP\r\n\r\n")
            assert b"400" in client.recv(100)
        with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
            server.channel.unary_unary("/quantserve.v1.Inference/Secret")(b"")
        HealthStub(server.channel).Check(HealthCheckRequest())
        metrics = server.http.get("/metrics").text
    counted = re.findall(
        r'^quantserve_requests_total{protocol="(\w+)",route="other",status="(\d+)"} 1.0', metrics, re.M
    )
    assert sorted(counted) == [("grpc", "404"), ("http", "400"), ("http", "405")]


def test_every_answer_ends_for_one_reason(text_folder):
    def count(name, **labels):
        labels |= {"model_name": "tiny", "engine": "0"}
        return server.server.registry.get_sample_value(f"vllm:{name}", labels)

    with scripted_server(text_folder) as server:
        server.engine.say("XYZ")
        server.http.post(CHAT, json={"messages": HELLO})
        server.http.post(CHAT, json={"messages": HELLO, "max_tokens": 1, "n": 2})
        server.engine.script = [GenerationError("It broke.")]
        server.http.post(CHAT, json={"messages": HELLO, "n": 3})
        server.engine.script = []
        with server.http.stream("POST", CHAT, json={"messages": HELLO, "n": 4, "stream": True}):
            pass
        eventually(lambda: count("request_success_total", finished_reason="abort"))
        reasons = ("stop", "length", "error", "abort")
        assert [count("request_success_total", finished_reason=reason) for reason in reasons] == [1, 2, 3, 4]
        assert [count("request_generation_tokens_bucket", le=bound) for bound in ("1.0", "2.0", "5.0")] == [2, 2, 3]


@pytest.mark.parametrize(
    ("path", "raw", "param"),
    [
        (CHAT, rb'{"messages": [{"role": "user", "content": "a"}, {"content": "\ud83d"}]}', "messages[1].content"),
        (CHAT, b'{"messages": [{"role": "user", "content": "caf\xe9"}]}', "messages[0].content"),
        (CHAT, rb'{"tools": [{"function": {"parameters": {"\udc00": 1}}}]}', "tools[0].function.parameters"),
        (CHAT, b'{"messages": [{"role": "user", "content": [{"type": "text"}]}]}', "messages[0].content[0].text"),
        ("/v1/completions", rb'{"prompt": ["a", "\ud83d"]}', "prompt[1]"),
        ("/v1/responses", rb'{"input": "\ud83d"}', "input"),
    ],
)
def test_broken_text_is_refused_by_its_field(scripted, path, raw, param):
    reply = scripted.http.post(path, content=raw)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
