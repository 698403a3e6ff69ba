"""No request or connection can stall the rest, or stay for ever. benchmarks/stalls.py has the timings."""

import asyncio
import base64
import contextlib
import io
import json
import queue
import socket
import threading

import grpc
import httpx
import pytest
from PIL import Image

from quantserve.api import front, limits
from quantserve.api.features import needed_features, own_features
from quantserve.api.http import connection
from quantserve.api.options import ChatOptions
from quantserve.engine.messages import Logprobs, Output
from quantserve.errors import RankFailure
from quantserve.replica.backend import data_urls, images, pixels
from quantserve.text.grammar import _Vocabulary
from quantserve_proto import inference_pb2 as pb
from quantserve_proto.inference_pb2_grpc import InferenceStub
from tests.support.gateway import gateway_thread, listing_of
from tests.support.scripted import HELLO, VISION, eventually, scripted_server

CHAT = "/v1/chat/completions"


def test_padding_ids_have_names_of_their_own(scripted):
    """llguidance takes minutes to index 200,000 equal ones."""
    tokens = _Vocabulary(scripted.tokenizer, 2000, [2]).tokens
    assert len(set(tokens)) == len(tokens)


def test_the_vocabulary_is_indexed_before_the_first_request(scripted):
    assert scripted.engine.grammars._compilers


def test_log_probabilities_have_a_limit_that_an_unset_max_tokens_keeps(scripted):
    scripted.engine.say("")
    body = {"messages": HELLO, "n": 64, "logprobs": True, "top_logprobs": 20}
    assert scripted.http.post(CHAT, json=body | {"max_tokens": 4000}).json()["error"]["param"] == "logprobs"
    assert scripted.http.post(CHAT, json=body).status_code == 200
    assert scripted.engine.requests[-1].sampling.max_tokens == limits.MAX_LOGPROBS // (64 * 21)


class EngineAtOnce:
    """Has said everything by the time that the client reads its first delta."""

    def __init__(self, engine, tokens):
        self.scores = Logprobs(-1.0, tuple(range(20)), (-1.0,) * 20)
        self.tokens = tokens
        engine.submit = self.submit

    def submit(self, request, outbox):
        outputs = [Output(request.id, [token], logprobs=[self.scores]) for token in self.tokens]
        outputs[0].prompt_logprobs = [self.scores] * (len(request.prompt) - 1)
        outputs[-1].finish_reason = "length"
        outbox(outputs[len(request.resumed) :])


@pytest.mark.parametrize("echo", [False, True])
def test_a_client_that_pauses_gets_small_events_whose_text_goes_with_their_tokens(text_folder, echo):
    prompt, said = "Q" * 900, "XYZ" * 300
    with scripted_server(text_folder) as server:
        EngineAtOnce(server.engine, server.tokenizer.encode(said))
        request = pb.GenerateRequest(prompt=prompt, max_tokens=900, logprobs=20, echo=echo)
        events = list(InferenceStub(server.channel).Generate(request))
        deltas = [event.delta for event in events[1:-1]]
        assert max(event.ByteSize() for event in events) < 16_000
        assert "".join(delta.text for delta in deltas) == (prompt + said if echo else said)
        assert [each.text_offset for delta in deltas for each in delta.logprobs] == list(range(1800 if echo else 900))
        text, ids = "", []
        for delta in deltas:
            text += delta.text
            ids += delta.token_ids
            assert not delta.token_ids or text.lstrip("Q") == server.tokenizer.decode(ids)


def test_an_echo_that_breaks_off_is_not_repeated(text_folder):
    with scripted_server(text_folder) as server, gateway_thread(listing_of(server)) as gateway:
        EngineAtOnce(server.engine, server.tokenizer.encode("XYZ"))
        backend = server.server._front.backend

        async def break_off_once(request, caller):
            del backend.relay
            events = backend.relay(request, caller)
            for _ in range(3):
                yield await anext(events)
            await events.aclose()
            raise RankFailure("It died.")

        backend.relay = break_off_once
        body = {"model": "tiny", "prompt": "Q" * 100, "echo": True, "logprobs": 20}
        [choice] = httpx.post(f"{gateway.url}/v1/completions", json=body).json()["choices"]
        assert choice["text"] == "".join(choice["logprobs"]["tokens"]) == "Q" * 100 + "XYZ"
        assert gateway.metric("resumes_total") == 1


@pytest.mark.parametrize(
    "pieces",
    [
        [],
        [b"POST /v1/completions HTTP/1.1\r\nHost: loc"],
        [b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n", b"\r\n"],
    ],
    ids=["nothing", "half of the headers", "a blank line after a request"],
)
def test_a_silent_connection_is_closed(scripted, monkeypatch, pieces):
    monkeypatch.setattr(connection, "HEADER_SECONDS", 0.2)
    address = "127.0.0.1", scripted.server.http_port
    with socket.create_connection(address, timeout=30) as client, contextlib.suppress(ConnectionError):
        for piece in pieces:
            client.sendall(piece)
            client.recv(4096)
        while client.recv(4096):
            pass


def test_a_client_that_never_reads_is_let_go(text_folder, monkeypatch):
    with scripted_server(text_folder) as server, socket.socket() as client:
        monkeypatch.setattr(connection, "IDLE_SECONDS", 0.05)
        EngineAtOnce(server.engine, [40] * 3000)
        body = json.dumps({"messages": HELLO, "n": 16, "logprobs": True, "top_logprobs": 20, "stream": True}).encode()
        client.connect(("127.0.0.1", server.server.http_port))
        client.sendall(b"POST %b HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (CHAT.encode(), len(body), body))
        eventually(lambda: f'route="{CHAT}",status="499"' in server.http.get("/metrics").text)


def test_a_grpc_call_without_its_message_ends(scripted, monkeypatch):
    monkeypatch.setattr(front, "UPLOAD_SECONDS", 0.05)
    never = queue.SimpleQueue()
    with pytest.raises(grpc.RpcError, match="did not arrive"):
        list(scripted.channel.stream_stream("/quantserve.v1.Inference/Generate")(iter(never.get, None)))
    never.put(None)


@pytest.mark.parametrize("name", sorted(set(own_features()) & set(pb.GenerateRequest.DESCRIPTOR.fields_by_name)))
def test_a_newer_field_is_needed_just_when_protobuf_would_send_it(name):
    field = pb.GenerateRequest.DESCRIPTOR.fields_by_name[name]
    values = ("", "a") if field.type == field.TYPE_STRING else (0, 1)
    for value in values:
        request = pb.GenerateRequest(prompt="Hi", **{name: [value][: bool(value)] if field.is_repeated else value})
        assert needed_features(request) == {sent.name for sent, _ in request.ListFields()} - {"prompt"}


def test_a_data_url_is_decoded_off_the_event_loop(monkeypatch):
    threads, decode = [], data_urls.pybase64.b64decode

    def watched(payload):
        threads.append(threading.current_thread())
        return decode(payload)

    monkeypatch.setattr(data_urls.pybase64, "b64decode", watched)
    file = bytes(range(256))
    part = pb.Part(image_url="data:image/png;base64," + base64.encodebytes(file).decode())  # in lines
    loading = images.ImageReader(VISION, None, ChatOptions()).load([pb.Message(parts=[part])])
    assert asyncio.run(loading) == [file]
    assert len(threads) == 1 and threads[0] is not threading.current_thread()


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_an_image_is_not_copied_just_to_keep_its_mode(mode, monkeypatch):
    file = io.BytesIO()
    Image.new(mode, (90, 60), "red").save(file, "PNG")
    monkeypatch.setattr(Image.Image, "copy", lambda image: pytest.fail("Pillow copies under the interpreter lock"))
    assert VISION.images.resize(pixels.decode(file.getvalue(), 10**6))[0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize("file", [b"abcd", b"abcde"])
@pytest.mark.parametrize("after", ["", "\n", "==", "x", "</img>", "YWJj", "YWJjZA==", "YWJjZGU="])
def test_padding_ends_a_data_url(file, after):
    part = pb.Part(image_url="data:image/png;base64," + base64.b64encode(file).decode() + after)
    loading = images.ImageReader(VISION, None, ChatOptions()).load([pb.Message(parts=[part])])
    assert asyncio.run(loading) == [file]
