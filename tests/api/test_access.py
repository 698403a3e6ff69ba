"""What a key is, what keys share, and which web pages get in."""

import base64
import io

import pytest
from PIL import Image

from quantserve.api.options import ChatOptions, ServerOptions
from quantserve.api.server import Server
from quantserve.errors import OptionError
from quantserve.settings import build
from quantserve_proto import inference_pb2 as pb
from quantserve_proto.inference_pb2_grpc import InferenceStub
from quantserve_proto.relay_pb2 import RelayRequest
from quantserve_proto.relay_pb2_grpc import RelayStub
from tests.support.scripted import VISION, scripted_server

VARIABLES = ["QUANTSERVE_API_KEY", "VLLM_API_KEY"]
SITE = "https://site.example"


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.mark.parametrize("variable", VARIABLES)
def test_the_environment_holds_one_key(text_folder, monkeypatch, variable):
    monkeypatch.setenv(variable, "a long secret, phrase\n")
    with scripted_server(text_folder) as running:
        for key in ("a", "a long secret", "phrase", "?"):
            assert running.http.get("/v1/models", headers=bearer(key)).status_code == 401
        assert running.http.get("/v1/models", headers=bearer("a long secret, phrase")).status_code == 200


@pytest.mark.parametrize("key", ["", " \n", "one\ntwo", "pässword", "\udcff"], ids=ascii)
@pytest.mark.parametrize("source", ["--api-key", *VARIABLES])
def test_a_key_that_no_client_could_send_stops_the_start(monkeypatch, source, key):
    flags = ("good", key) if source == "--api-key" else ()
    if not flags:
        monkeypatch.setenv("VLLM_API_KEY", "good")
        monkeypatch.setenv(source, key)
    with pytest.raises(OptionError, match=source):
        Server(ServerOptions(api_key=flags))


@pytest.mark.parametrize("name", ["host", "ssl_certfile", "ssl_keyfile"])
def test_an_empty_flag_does_not_mean_every_address_or_no_tls(name):
    with pytest.raises(OptionError, match=f"--{name.replace('_', '-')} is empty"):
        ServerOptions(**{name: ""})


def test_a_key_cannot_name_its_way_into_anothers_cache(text_folder):
    with scripted_server(text_folder, api_key=("first", "second")) as running:
        running.engine.say("ok")

        def salt_of(key, claimed=b""):
            request = RelayRequest(request=pb.GenerateRequest(prompt="a"), cache_salt=claimed)
            list(RelayStub(running.channel).Generate(request, metadata=bearer(key).items()))
            return running.engine.requests[-1].cache_salt

        first = salt_of("first")
        assert first == salt_of("first")
        assert first not in (salt_of("second"), salt_of("second", first), salt_of("first", b"a client's"))


def test_keys_share_no_encoded_picture(text_folder):
    file = io.BytesIO()
    Image.new("RGB", (4, 4)).save(file, "PNG")
    part = {"type": "image_url", "image_url": "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()}
    body = {"messages": [{"role": "user", "content": [part]}]}
    with scripted_server(text_folder, vision=VISION, api_key=("first", "second")) as running:
        running.engine.say("ok")
        for key in ("first", "first", "second"):
            running.http.post("/v1/chat/completions", json=body, headers=bearer(key))
        first, again, second = (request.images[0].digest for request in running.engine.requests)
    assert first == again != second


def test_the_prompts_of_a_list_share_an_allowance_that_no_other_key_can_name(text_folder):
    with scripted_server(text_folder, api_key=("first", "second")) as running:
        running.engine.say("ok")
        for key, request_id in (("first", "a"), ("first", "b"), ("second", "a")):
            headers = bearer(key) | {"x-request-id": request_id}
            running.http.post("/v1/completions", json={"prompt": ["one", "two"]}, headers=headers)
        groups = [request.group for request in running.engine.requests]
    assert groups[0::2] == groups[1::2]
    assert len(set(groups)) == 3


def statuses(running, **headers):
    """Of a POST that needs no preflight, and of a route that needs no key."""
    running.engine.say("ok")
    headers["content-type"] = "text/plain"
    posted = running.http.post("/v1/completions", content='{"prompt": "a"}', headers=headers)
    return posted.status_code, running.http.get("/metrics", headers=headers).status_code


@pytest.mark.parametrize(
    "headers",
    [
        *({"origin": origin} for origin in (SITE, "null", "", "http://localhost.site.example", "http://[", "file://")),
        *({"origin": origin} for origin in ("http://127.0.0.1.site.example", "http://192.0.2.1:8000")),
        *({"host": host} for host in ("site.example:8000", "localhost.site.example", "notlocalhost", "192.0.2.1", "[")),
        {"host": "site.example:8000", "origin": "http://site.example:8000"},
    ],
    ids=str,
)
def test_without_a_key_a_foreign_page_is_refused(scripted, headers):
    before = len(scripted.engine.requests)
    assert statuses(scripted, **headers) == (403, 403)
    assert "--allowed-origins" in scripted.http.get("/v1/models", headers=headers).json()["error"]["message"]
    assert len(scripted.engine.requests) == before


@pytest.mark.parametrize("host", ["localhost:9999", "LOCALHOST", "127.0.0.2:80", "[::1]:8000", "app.localhost"])
def test_this_machine_is_not_foreign_by_any_name_or_forwarded_port(scripted, host):
    assert statuses(scripted, host=host) == statuses(scripted, origin=f"http://{host}") == (200, 200)
    assert (
        "access-control-allow-origin" not in scripted.http.get("/health", headers={"origin": f"http://{host}"}).headers
    )


def test_on_another_address_any_host_is_taken_but_no_foreign_page(text_folder):
    with scripted_server(text_folder, host="0.0.0.0") as running:
        assert statuses(running, host="models.example") == (200, 200)
        assert statuses(running, host="site.example", origin=SITE) == (403, 403)


def test_a_key_is_guard_enough(text_folder):
    with scripted_server(text_folder, api_key=("key",)) as running:
        assert statuses(running, host="proxy.example", origin=SITE, **bearer("key")) == (200, 200)


@pytest.mark.parametrize("keys", [(), ("key",)])
@pytest.mark.parametrize("allowed", [SITE, "*"])
def test_an_allowed_page_passes_the_preflight_and_may_read(text_folder, keys, allowed):
    asking = {
        "origin": SITE,
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    with scripted_server(text_folder, allowed_origins=(allowed,), api_key=keys) as running:
        preflight = running.http.options("/v1/chat/completions", headers=asking)
        reply = running.http.get("/v1/models", headers={"origin": SITE, "host": "site.example"} | bearer("key"))
        other = running.http.get("/v1/models", headers={"origin": "https://other.example"})
    assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (200, "authorization")
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, allowed)
    assert (other.status_code == 200) == (allowed == "*" and not keys)


@pytest.mark.parametrize("flags", [["HTTPS://Site.example:443/", "app://."], [f'["{SITE}", "app://."]']])
def test_origins_are_taken_as_people_and_vllm_spell_them(flags):
    assert build(ServerOptions, {"allowed_origins": flags}).allowed_origins == (SITE, "app://.")


@pytest.mark.parametrize("flag", ["site.example", f"{SITE}/chat", "", "[oops", "https://*.example"])
def test_what_is_no_origin_is_refused(flag):
    with pytest.raises(OptionError, match="--allowed-origins must be"):
        build(ServerOptions, {"allowed_origins": [flag]})


@pytest.mark.parametrize("keys", [("gateway",), ("gateway", "another")])
def test_only_a_servers_one_key_may_speak_for_tenants(text_folder, keys):
    with scripted_server(text_folder, api_key=keys) as running:
        running.engine.say("ok")
        for client, own_salt in ((b"a", "x"), (b"a", "y"), (b"b", "x")):
            asked = pb.GenerateRequest(prompt="a", cache_salt=own_salt)
            request = RelayRequest(request=asked, cache_salt=client, key_priority=-1)
            list(RelayStub(running.channel).Generate(request, metadata=bearer("gateway").items()))
        first, again, second = ((each.tenant, each.tenant_priority) for each in running.engine.requests)
    assert first == again
    assert (first != second, first[1]) == ((True, -1) if len(keys) == 1 else (False, 0))


def test_a_key_that_fills_the_queue_keeps_only_itself_out(text_folder):
    with scripted_server(text_folder, ChatOptions(max_queued_requests=4), api_key=("busy", "other")) as running:
        stub = InferenceStub(running.channel)
        calls = [stub.Generate(pb.GenerateRequest(prompt="a", n=4), metadata=bearer("busy").items())]
        next(calls[0])
        for _ in range(2):
            calls.append(stub.Generate(pb.GenerateRequest(prompt="a"), metadata=bearer("other").items()))
            assert next(calls[-1]).HasField("start")
        for key in ("busy", "other"):
            assert running.http.post("/v1/completions", json={"prompt": "a"}, headers=bearer(key)).status_code == 429
        for call in calls:
            call.cancel()


def test_every_address_needs_no_ipv6(text_folder, monkeypatch):
    """The chart passes `--host=::` on every cluster."""
    monkeypatch.setattr("socket.has_dualstack_ipv6", lambda: False)
    with scripted_server(text_folder, host="::") as running:
        assert running.http.get("/v1/models").is_success
        assert InferenceStub(running.channel).ListModels(pb.ListModelsRequest()).models
