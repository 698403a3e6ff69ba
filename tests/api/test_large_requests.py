"""A large request gets the answer that a small one would, though the server and the gateway never parse it whole."""

import base64
import io
import random
import signal
from types import SimpleNamespace

import grpc
import httpx
import numpy as np
import pytest
from PIL import Image

from quantserve.api import children, offload
from quantserve.api.errors import ApiError
from quantserve.api.features import PIECES, own_features
from quantserve.api.packed import LARGE_BYTES, Packed
from quantserve.errors import RankFailure
from quantserve.gateway import replica as gateway_replica
from quantserve.gateway.transcript import Transcript
from quantserve.replica.backend import images, local, pixels
from quantserve_proto import inference_pb2 as pb
from quantserve_proto.inference_pb2_grpc import InferenceStub
from quantserve_proto.relay_pb2 import RelayRequest
from tests.support.gateway import gateway_thread, listing_of
from tests.support.scripted import HELLO, VISION, scripted_server

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
LONG = "<é " * (LARGE_BYTES // 3)


def noise(width, height):
    file = io.BytesIO()
    picture = Image.frombytes("RGB", (width, height), random.Random(width).randbytes(3 * width * height))
    picture.save(file, "PNG", compress_level=0)
    return file.getvalue()


PHOTO, ICON = noise(1100, 1000), noise(56, 28)


def chat(*files, **more):
    urls = ["data:image/png;base64," + base64.b64encode(file).decode() for file in files]
    parts = [{"type": "image_url", "image_url": url} for url in urls]
    return {"model": "tiny", "messages": [{"role": "user", "content": parts}], **more}


@pytest.fixture(scope="module")
def fronts(text_folder):
    with (
        scripted_server(text_folder, vision=VISION) as server,
        gateway_thread(listing_of(server)) as gateway,
        httpx.Client(base_url=gateway.url, timeout=60, verify=False) as http,
    ):
        yield SimpleNamespace(server=server, gateway=SimpleNamespace(http=http, target=gateway.target, own=gateway))


@pytest.fixture
def engine(fronts, monkeypatch):
    """Only a child may unpack a large request, or decode a large picture. The patches do not reach it."""
    unpack, decode = Packed.unpack, pixels.decode

    def unpack_small(packed):
        assert not packed.is_large
        return unpack(packed)

    def decode_small(file, max_pixels):
        assert file != PHOTO
        return decode(file, max_pixels)

    monkeypatch.setattr(Packed, "unpack", unpack_small)
    monkeypatch.setattr(pixels, "decode", decode_small)
    fronts.server.engine.say("ok")
    return fronts.server.engine


@pytest.fixture(params=["server", "gateway"])
def front(fronts, engine, request):
    return getattr(fronts, request.param)


def test_large_and_small_pictures_reach_the_engine_in_order(front, engine):
    reply = front.http.post(CHAT, json=chat(ICON, PHOTO, ICON, n=2, logprobs=True)).json()
    assert reply["model"] == "tiny"
    assert [choice["message"]["content"] for choice in reply["choices"]] == ["ok", "ok"]
    assert reply["choices"][1]["logprobs"]["content"]
    for image, file in zip(engine.requests[-1].images, (ICON, PHOTO, ICON), strict=True):
        assert np.array_equal(image.pixels, VISION.images.resize(Image.open(io.BytesIO(file))))
    counted = front.http.post("/tokenize", json=chat(ICON, PHOTO, ICON)).json()
    assert counted["tokens"] == list(engine.requests[-1].prompt)


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        (CHAT, {"messages": [{"role": "user", "content": LONG}] * 2}, "far over the maximum context length"),
        (COMPLETIONS, {"prompt": LONG}, "maximum context length of 4096 tokens"),
        (COMPLETIONS, {"prompt": ["Hi", LONG]}, "maximum context length of 4096 tokens"),
        (COMPLETIONS, {"prompt": [300] * 2**20}, "the prompt has 1048576"),
        ("/tokenize", {"prompt": LONG}, "maximum context length of 262144 tokens"),
        (CHAT, chat(PHOTO[:-999]), "damaged"),
        (CHAT, chat(PHOTO, b""), "must look like"),
    ],
    ids=["messages", "prompt", "second prompt", "token ids", "tokenize", "damaged file", "empty file"],
)
def test_a_refusal_names_its_cause(fronts, engine, route, body, cause):
    reply = fronts.gateway.http.post(route, json={"model": "tiny", **body})
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]


def test_an_unknown_model_is_refused_before_the_prompt_is_measured(front):
    reply = front.http.post(COMPLETIONS, json={"model": "other", "prompt": LONG})
    assert (reply.status_code, reply.json()["error"]["code"]) == (404, "model_not_found")


def test_a_long_prompt_that_fits_is_put_back_whole(front, engine, fronts, monkeypatch):
    """This tokenizer, as some do, drops what it takes for padding."""
    tokenizer = fronts.server.tokenizer
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, *more, **named: encode(text.replace("~", ""), *more, **named))
    prompts = ["A" + "~" * LARGE_BYTES + "é", "B"]
    reply = front.http.post(COMPLETIONS, json={"model": "tiny", "prompt": prompts, "echo": True}).json()
    assert [choice["text"] for choice in reply["choices"]] == [prompt + "ok" for prompt in prompts]
    assert [tokenizer.decode(request.prompt) for request in engine.requests[-2:]] == ["Aé", "B"]


def test_grpc_takes_one_large_message(front):
    url = chat(PHOTO)["messages"][0]["content"][0]["image_url"]
    request = pb.GenerateRequest(model="tiny", messages=[{"role": "user", "parts": [{"image_url": url}]}])
    with grpc.insecure_channel(front.target) as channel:
        assert "".join(event.delta.text for event in InferenceStub(channel).Generate(request)) == "ok"


def test_a_large_request_is_resumed_in_pieces(fronts, engine, monkeypatch):
    backend = fronts.server.server._front.backend

    async def break_off_once(request, caller):
        del backend.relay
        events = backend.relay(request, caller)
        for _ in range(2):
            yield await anext(events)
        await events.aclose()
        raise RankFailure("It died.")

    backend.relay = break_off_once
    monkeypatch.setattr(gateway_replica, "send_whole", None)
    engine.script = [token for letter in "XYZ" for token in fronts.server.tokenizer.encode(letter, False)]
    reply = fronts.gateway.http.post(CHAT, json=chat(PHOTO, max_tokens=3)).json()
    assert reply["choices"][0]["message"]["content"] == "XYZ"
    assert fronts.gateway.own.metric("resumes_total") == 1


def test_a_replica_that_lists_no_pieces_is_sent_it_whole(text_folder, monkeypatch):
    monkeypatch.setattr(local, "own_features", lambda: [name for name in own_features() if name != PIECES])
    monkeypatch.setattr(gateway_replica, "send_in_pieces", None)
    with scripted_server(text_folder, vision=VISION) as server, gateway_thread(listing_of(server)) as gateway:
        server.engine.say("ok")
        assert httpx.post(gateway.url + CHAT, json=chat(PHOTO), verify=False).status_code == 200


@pytest.mark.parametrize("route", [CHAT, "/tokenize"])
def test_a_replicas_own_error_comes_back_whenever_it_refuses_the_pieces(fronts, engine, monkeypatch, route):
    replica_front = fronts.server.server._front
    admit = replica_front._admit

    def admit_only_heartbeats(method, *arguments):
        if method != "ListModels":
            raise ApiError(403, "Not here.")
        return admit(method, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(replica_front, "_admit", admit_only_heartbeats)
        assert fronts.gateway.http.post(route, json=chat(PHOTO)).json()["error"]["message"] == "Not here."
    monkeypatch.setattr("quantserve.api.grpc_service.largest_message", lambda options: 1000)
    assert fronts.gateway.http.post(route, json=chat(PHOTO)).json()["error"]["code"] == "request_too_large"


@pytest.mark.parametrize("length", [0, 125, 126, 20_000, 3_000_000])
@pytest.mark.parametrize("adapter", ["", "sql"])
def test_a_relay_request_in_pieces_is_what_protobuf_would_write(length, adapter):
    request = pb.GenerateRequest(model="chat", prompt="a" * length)
    pieces = Transcript(Packed.of(request), b"salt", 7).serialized(adapter, allow_other_weights=True)
    assert request.model == "chat"
    request.model = adapter
    expected = RelayRequest(request=request, cache_salt=b"salt", key_priority=7, allow_other_weights=True)
    assert b"".join(pieces) == expected.SerializeToString()


def die(*call):
    return children.in_child(signal.raise_signal, signal.SIGKILL)


def test_a_parser_or_a_decoder_that_dies_fails_only_its_request(fronts, engine, monkeypatch):
    for module, status, code in ((offload, 503, "parser_failed"), (images, 500, "decoder_failed")):
        with monkeypatch.context() as patch:
            patch.setattr(module, "in_child", die)
            reply = fronts.server.http.post(CHAT, json=chat(PHOTO))
        assert (reply.status_code, reply.json()["error"]["code"]) == (status, code)
    assert fronts.server.http.post(CHAT, json=chat(PHOTO)).status_code == 200


def test_a_child_refuses_what_the_server_would(fronts):
    large = {"messages": HELLO, "metadata": "x" * 300_000}
    assert fronts.server.http.post(CHAT, json=large | {"top_p": 2}).json()["error"]["param"] == "top_p"
    assert fronts.server.http.post(CHAT, json=large | {"user": [[]] * 2**18}).status_code == 413
    with pytest.raises(grpc.RpcError, match="at most 16384 entries"):
        list(InferenceStub(fronts.server.channel).Generate(pb.GenerateRequest(messages=[pb.Message()] * 200_000)))
