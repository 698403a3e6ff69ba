"""Every route of a server and of a gateway needs a key, but for the short list in docs/security.md.

The routes are read from the running applications, so a new one is tested with no change here.
"""

import asyncio
import contextlib
import json
import re
from pathlib import Path

import grpc
import httpx
import pytest
import uvicorn
from fastapi import Request

from quantserve.api.http.exchange import OPEN_PATHS
from quantserve.gateway.discovery import Endpoint
from tests.support.answers import save_talker
from tests.support.gateway import chat_model, gateway_for, in_loop
from tests.support.scripted import scripted_server
from tests.support.serve_process import serve_process

DOCS = (Path(__file__).parents[2] / "docs/security.md").read_text()
LISTED = set(re.findall(r"^\| `(\S+)` \|", DOCS.split("## Open without a key")[1].split("\n#")[0], re.MULTILINE))
KEY = {"authorization": "Bearer key"}
METHODS = ("GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS")


@pytest.fixture
def registered(monkeypatch):
    """The HTTP applications and the gRPC methods of every server that starts in this process."""
    apps, methods = [], set()
    configure, handle = uvicorn.Config, grpc.method_handlers_generic_handler

    def note_app(app, **settings):
        apps.append(app)
        return configure(app, **settings)

    def note_service(service, handlers):
        methods.update((service, name) for name in handlers)
        return handle(service, handlers)

    monkeypatch.setattr(uvicorn, "Config", note_app)
    monkeypatch.setattr(grpc, "method_handlers_generic_handler", note_service)
    return apps, methods


def paths_of(app):
    paths = {route.path for route in app.routes if hasattr(route, "path")}
    paths |= set(app.openapi()["paths"]) if hasattr(app, "openapi") else set()
    return {re.sub(r"{.*?}", "x", path) for path in paths}


def open_paths(port, app):
    others = {"/", "/nowhere", "/health/", "//health", "/internal/x", "/v1/models/../../health"}
    with httpx.Client() as http:
        return {
            path
            for path in paths_of(app) | others
            for method in METHODS
            for target in [{"target": path.encode()}]
            if http.request(method, f"http://127.0.0.1:{port}", extensions=target).status_code != 401
        }


def open_services(port, methods):
    def is_open(service, name):
        call = channel.stream_stream(f"/{service}/{name}")(iter([b""]))
        try:
            next(call, None)
        except grpc.RpcError as error:
            return error.code() != grpc.StatusCode.UNAUTHENTICATED
        call.cancel()
        return True

    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        return {service for service, name in methods if is_open(service, name)}


def test_the_docs_list_the_open_paths():
    assert {name for name in LISTED if name.startswith("/")} == OPEN_PATHS


def test_a_server_needs_a_key_everywhere_else(text_folder, registered):
    apps, methods = registered
    with scripted_server(text_folder, api_key=("key",)) as running:
        [app] = apps

        @app.get("/added/later")
        def added(request: Request):
            return {}

        assert {"/v1/chat/completions", "/added/later", "/metrics"} <= paths_of(app)
        assert ("quantserve.internal.Relay", "Generate") in methods
        assert open_paths(running.server.http_port, app) <= LISTED
        assert open_services(running.server.grpc_port, methods) <= LISTED


@in_loop
async def test_a_gateway_needs_a_key_everywhere_else(tmp_path, registered):
    apps, methods = registered
    (tmp_path / "default").write_text("key")
    async with gateway_for(api_keys_dir=str(tmp_path)) as front:
        server = front.gateway.server
        for port, app in zip((server.http_port, server.internal_port), apps, strict=True):
            assert "/health" in paths_of(app)
            assert await asyncio.to_thread(open_paths, port, app) <= LISTED
        assert await asyncio.to_thread(open_services, server.grpc_port, methods) <= LISTED


def test_a_refused_or_unknown_route_is_counted_without_its_path(text_folder):
    with scripted_server(text_folder) as running:
        running.http.get("/my-secret")
        running.http.get("/v1/completions")
        metrics = running.http.get("/metrics").text
    assert 'route="other",status="404"' in metrics and 'route="/v1/completions",status="405"' in metrics
    assert "my-secret" not in metrics


@in_loop
async def test_no_open_route_shows_a_prompt_an_answer_or_a_verification_text(tmp_path):
    save_talker(tmp_path / "model")
    (tmp_path / "keys").mkdir()
    (tmp_path / "keys/default").write_text("key")
    checks = [
        {"prompt": "private prompt", "contains": "private expectation"},
        {"messages": [{"role": "user", "content": "private question"}], "contains": "private reply"},
    ]
    flags = ["--api-key", "key", "--verify-warn-only", "--verify-checks", json.dumps(checks)]
    with serve_process(tmp_path / "model", *flags, "--kv-cache-memory-bytes", "16Mi") as replica:
        check_answers = re.findall(r"The answer ['\"](.{12})", replica.log())
        assert len(check_answers) == 2 and "private expectation" in replica.log()
        endpoint = Endpoint(replica.target, replica.target, "key")
        async with gateway_for(chat_model(endpoint), api_keys_dir=str(tmp_path / "keys")) as front:
            body = {"model": "chat", "prompt": "private words", "ignore_eos": True, "temperature": 0}
            answer = (await front.http.post("/v1/completions", json=body, headers=KEY)).json()["choices"][0]["text"]
            await front.http.post("/v1/completions", json=body | {"model": "private name"}, headers=KEY)
            await front.http.get("/private/path", headers=KEY)

            server = front.gateway.server
            urls = [replica.url, *(f"http://127.0.0.1:{port}" for port in (server.http_port, server.internal_port))]
            replies = [await front.http.get(url + path) for url in urls for path in OPEN_PATHS]
    assert {reply.url.path for reply in replies if reply.is_success} == OPEN_PATHS
    shown = "".join(map(text_of, replies))
    assert "your check 2: failed" in shown
    for secret in ("private", "The answer", repr(answer)[1:13], *check_answers):
        assert secret not in shown


def text_of(reply):
    with contextlib.suppress(ValueError):
        return repr(reply.json())
    return reply.text
