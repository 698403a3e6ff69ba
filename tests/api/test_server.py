"""Ports, keys, TLS, limits, logs and metrics."""

import json
import logging
import socket
import subprocess

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from quantserve.api.logs import JsonFormatter
from quantserve.api.options import ChatOptions, ServerOptions
from quantserve.api.server import Server
from quantserve.api.thread import ServerThread
from quantserve.errors import OptionError
from quantserve_proto import inference_pb2 as pb
from quantserve_proto.inference_pb2_grpc import InferenceStub
from quantserve_proto.relay_pb2 import RelayRequest
from quantserve_proto.relay_pb2_grpc import RelayStub
from tests.support.scripted import eventually, scripted_server

COMPLETIONS = "/v1/completions"


def code_of(call):
    try:
        list(call)
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK


@pytest.mark.parametrize("name", ["port", "grpc_port"])
def test_a_busy_port_is_a_clear_error(name):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        server = Server(ServerOptions(**{"port": 0, "grpc_port": 0, name: port}))
        with pytest.raises(OptionError, match=f"{port}: .*in use.*--{name.replace('_', '-')}"), ServerThread(server):
            pass


def test_before_it_has_a_backend_it_answers_503_and_its_internal_routes():
    server = Server(ServerOptions(port=0, grpc_port=0), internal_port=0, internal={"live": lambda: (200, {"a": 1})})
    with (
        ServerThread(server),
        grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel,
        httpx.Client() as http,
    ):
        public, internal = (f"http://127.0.0.1:{port}" for port in (server.http_port, server.internal_port))
        assert "retry-after" in http.get(f"{public}/v1/models").headers
        statuses = {
            "/health": (503, 503),
            "/v1/models": (503, 503),
            "/metrics": (404, 200),
            "/internal/live": (404, 200),
        }
        for path, expected in statuses.items():
            assert (http.get(public + path).status_code, http.get(internal + path).status_code) == expected
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health_pb2.HealthCheckResponse.NOT_SERVING


def test_only_a_replica_takes_resume_state():
    server = Server(ServerOptions(port=0, grpc_port=0))
    with ServerThread(server) as thread, grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        thread.serve(object())
        assert code_of(RelayStub(channel).Generate(RelayRequest())) == grpc.StatusCode.PERMISSION_DENIED


def test_keys_guard_both_protocols_and_nothing_private_is_logged_or_labelled(text_folder, caplog):
    caplog.set_level(logging.DEBUG, "quantserve")
    with scripted_server(text_folder, api_key=("secret-1", "secret-2")) as running:
        running.engine.say("ok")
        request = pb.GenerateRequest(prompt="private")
        for key, admitted in [("", False), ("Bearer secret-3", False), ("secret-1", False), ("bearer secret-2", True)]:
            headers = {"authorization": key, "x-request-id": "trace-1"}
            for path in (COMPLETIONS, "/tokenize"):
                reply = running.http.post(path, json={"prompt": "private"}, headers=headers)
                assert (reply.status_code, reply.headers["x-request-id"]) == (200 if admitted else 401, "trace-1")
            assert running.http.get("/v1/models/private", headers=headers).status_code == (404 if admitted else 401)
            for call in (
                InferenceStub(running.channel).Generate(request, metadata=headers.items()),
                RelayStub(running.channel).Generate(RelayRequest(request=request), metadata=headers.items()),
            ):
                assert code_of(call) == (grpc.StatusCode.OK if admitted else grpc.StatusCode.UNAUTHENTICATED)
        assert running.http.get("/health").status_code == 200
        metrics = running.http.get("/metrics").text
    lines = [JsonFormatter().format(record) for record in caplog.records]
    assert [json.loads(line)["request_id"] for line in lines] == ["trace-1"] * 20
    assert not any(word in text for word in ("private", "secret") for text in (metrics, *lines))


def test_tls_covers_both_protocols(text_folder, tmp_path):
    chain, key = str(tmp_path / "chain.pem"), str(tmp_path / "key.pem")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *names, "-out", chain, "-keyout", key], check=True, capture_output=True)
    with scripted_server(text_folder, ssl_certfile=chain, ssl_keyfile=key) as running:
        assert running.http.get(running.url.replace("http", "https") + "/v1/models").status_code == 200
        credentials = grpc.ssl_channel_credentials((tmp_path / "chain.pem").read_bytes())
        with grpc.secure_channel(running.target, credentials) as channel:
            assert InferenceStub(channel).ListModels(pb.ListModelsRequest()).models
    with pytest.raises(OptionError, match="PEM"), scripted_server(text_folder, ssl_certfile=key, ssl_keyfile=chain):
        pass


def test_past_the_limits_both_protocols_refuse(text_folder):
    with scripted_server(text_folder, ChatOptions(max_queued_requests=2), max_body_bytes=1000) as running:
        stub = InferenceStub(running.channel)
        for content in (b" " * 1001, iter([b" " * 600] * 2)):
            assert running.http.post(COMPLETIONS, content=content).status_code == 413
        assert code_of(stub.Generate(pb.GenerateRequest(prompt="a" * 1001))) == grpc.StatusCode.RESOURCE_EXHAUSTED

        waiting = stub.Generate(pb.GenerateRequest(prompt="a", n=2))
        next(waiting)
        full = running.http.post(COMPLETIONS, json={"prompt": "a", "stream": True})
        assert (full.status_code, full.headers["retry-after"]) == (429, "1")
        assert code_of(stub.Generate(pb.GenerateRequest(prompt="a"))) == grpc.StatusCode.RESOURCE_EXHAUSTED
        waiting.cancel()
        eventually(lambda: not running.engine.held)
        running.engine.say("ok")
        assert running.http.post(COMPLETIONS, json={"prompt": "a"}).status_code == 200


def test_metrics_have_vllms_names_and_meanings(text_folder):
    with scripted_server(text_folder) as running:
        running.engine.script = [7, 8, 9]
        running.engine.stats.used_blocks = 16
        running.http.post(COMPLETIONS, json={"prompt": [5, 6], "max_tokens": 3})
        families = list(text_string_to_metric_families(running.http.get("/metrics").text))
    samples = [sample for family in families for sample in family.samples if sample.value]
    values = {sample.name.removeprefix("vllm:"): sample.value for sample in samples if sample.name.startswith("vllm:")}
    expected = {
        "prompt_tokens_total": 2,
        "generation_tokens_total": 3,
        "kv_cache_usage_perc": 0.25,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_count": 2,
        "e2e_request_latency_seconds_count": 1,
        "request_generation_tokens_sum": 3,
    }
    assert {name: values[name] for name in expected} == expected
    labels = {sample.name: sample.labels for sample in samples}
    assert labels["vllm:request_success_total"] == {"model_name": "tiny", "engine": "0", "finished_reason": "length"}
    assert labels["vllm:cache_config_info"]["num_gpu_blocks"] == "64"
