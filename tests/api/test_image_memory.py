"""The images of all requests are bounded in bytes, and nothing keeps them once their request has left."""

import base64
import contextlib
import gc
import io
import json
import re
import socket
import weakref

import grpc
import pytest
from PIL import Image

from quantserve.api.options import ChatOptions
from quantserve.engine.messages import Output
from quantserve.errors import GenerationError
from quantserve.replica.backend import local
from quantserve.replica.backend.completion import Completion
from quantserve.replica.backend.image_memory import ImageLease
from quantserve.replica.backend.images import ImageReader
from quantserve_proto import inference_pb2 as pb
from quantserve_proto.inference_pb2_grpc import InferenceStub
from quantserve_proto.relay_pb2 import RelayRequest
from quantserve_proto.relay_pb2_grpc import RelayStub
from tests.support.scripted import HELLO, VISION, eventually, scripted_server

CHAT = "/v1/chat/completions"
PIXEL_BYTES = 84 * 56 * 3


def photo():
    file = io.BytesIO()
    Image.linear_gradient("L").resize((84, 56)).convert("RGB").save(file, "JPEG")
    return file.getvalue()


PHOTO = photo()


def data_url(file):
    return "data:image/jpeg;base64," + base64.b64encode(file).decode()


def chat(*files):
    parts = [{"type": "image_url", "image_url": data_url(file)} for file in files]
    return {"messages": [{"role": "user", "content": parts}]}


class Watched:
    """A server whose engine holds each request until it is told to end it, and a count of what is alive."""

    def __init__(self, running, monkeypatch):
        self.running = running
        self.held = {}
        self.admitted = 0  # requests that have come to wait for room for their pixels
        self._pictures = []
        self._arrays = []
        running.engine.submit = lambda request, outbox: self.held.update({request.id: (request, outbox)})
        running.engine.cancel = lambda request_id: self.held.pop(request_id, None)
        open_file, decode_image, reserve = Image.open, ImageReader.decode, ImageLease.reserve_pixels

        def watch_picture(*arguments, **keywords):
            picture = open_file(*arguments, **keywords)
            self._pictures.append(weakref.ref(picture))
            return picture

        def watch_array(*arguments, **keywords):
            image = decode_image(*arguments, **keywords)
            self._arrays.append(weakref.ref(image.pixels))
            return image

        async def watch_reserve(*arguments):
            self.admitted += 1
            await reserve(*arguments)

        monkeypatch.setattr(Image, "open", watch_picture)
        monkeypatch.setattr(ImageReader, "decode", watch_array)
        monkeypatch.setattr(ImageLease, "reserve_pixels", watch_reserve)

    @property
    def decoded(self):
        return len(self._arrays)

    @property
    def pixel_bytes(self):
        arrays = [reference() for reference in self._arrays]
        return sum(array.nbytes for array in arrays if array is not None)

    def send(self, body):
        """Returns the connection, on which nobody reads."""
        text, admitted = json.dumps(body), self.admitted
        connection = socket.create_connection(("127.0.0.1", self.running.server.http_port))
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(text)}\r\n\r\n"
        connection.sendall((head + text).encode())
        eventually(lambda: self.admitted > admitted)
        return connection

    def end_oldest(self, **ending):
        request, outbox = self.held.pop(min(self.held))
        outbox([Output(request.id, **ending)])

    def wait_until_empty(self):
        eventually(lambda: not self.running.server.in_flight)
        eventually(lambda: not any(reference() is not None for reference in self._arrays + self._pictures))
        eventually(lambda: not any(type(each) is Completion for each in gc.get_objects(generation=0)))


@pytest.fixture
def watched(text_folder, monkeypatch):
    options = ChatOptions(max_total_pixel_bytes=3 * PIXEL_BYTES, max_total_image_bytes=6 * len(PHOTO))
    with scripted_server(text_folder, options, VISION) as running:
        gc.collect(generation=0)
        gc.disable()  # what only the collector would free counts as kept, and all new objects stay in generation 0
        try:
            yield Watched(running, monkeypatch)
        finally:
            gc.enable()


def test_requests_wait_for_room_for_their_pixels_in_turn(watched):
    with contextlib.ExitStack() as connections:
        for count in (2, 3, 1):
            connections.enter_context(watched.send(chat(*[PHOTO] * count)))
        decoded = 0
        for count in (2, 3, 1):  # the last would fit beside the first, but could starve the second that way
            decoded += count
            eventually(lambda: watched.held)
            eventually(lambda: watched.pixel_bytes == count * PIXEL_BYTES)  # noqa: B023
            assert watched.decoded == decoded
            watched.end_oldest(finish_reason="length")
        watched.wait_until_empty()


def test_a_resumed_answer_that_waits_for_room_is_kept_alive_and_counted(watched, monkeypatch):
    monkeypatch.setattr(local, "HEARTBEAT_SECONDS", 0.01)
    relay = RelayStub(watched.running.channel)
    request = RelayRequest(request={"messages": [{"role": "user", "parts": [{"image_url": data_url(PHOTO)}] * 2}]})
    begun = relay.Generate(request)
    request.resume_state = next(begun).start.resume_state
    resumed = relay.Generate(request)
    assert next(resumed).WhichOneof("kind") is None
    assert re.search(r"^vllm:num_requests_waiting\S* 1.0$", watched.running.http.get("/metrics").text, re.MULTILINE)
    begun.cancel()
    assert next(filter(lambda event: event.WhichOneof("kind"), resumed)).HasField("start")
    resumed.cancel()
    watched.wait_until_empty()


def test_files_past_their_limit_get_a_429_until_others_leave(watched):
    http = watched.running.http
    with watched.send(chat(*[PHOTO] * 3)), watched.send(chat(*[PHOTO] * 3)):
        for path in (CHAT, "/tokenize"):
            reply = http.post(path, json=chat(PHOTO))
            assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
        with http.stream("POST", CHAT, json={"messages": HELLO, "stream": True}) as text_only:
            assert text_only.status_code == 200
    watched.wait_until_empty()
    assert http.post("/tokenize", json=chat(*[PHOTO] * 6)).status_code == 200
    watched.wait_until_empty()


@pytest.mark.parametrize(("count", "flag"), [(4, "--max-total-pixel-bytes"), (7, "--max-total-image-bytes")])
def test_a_request_that_could_never_fit_is_a_400_before_any_decoding(watched, count, flag):
    reply = watched.running.http.post(CHAT, json=chat(*[PHOTO] * count))
    assert reply.status_code == 400 and flag in reply.json()["error"]["message"]
    assert not watched.decoded


def test_every_way_of_leaving_frees_the_pixels_and_their_room(watched):
    assert watched.running.http.post(CHAT, json=chat(PHOTO, PHOTO, PHOTO[:-60])).status_code == 400
    assert watched.decoded == 2
    watched.wait_until_empty()

    for stream in (False, True):
        with watched.send(chat(*[PHOTO] * 3) | {"stream": stream, "n": 2}):
            eventually(lambda: len(watched.held) == 2)
            watched.end_oldest(error=GenerationError("NaN."))
            watched.wait_until_empty()

    damaged = pb.GenerateRequest(messages=[{"role": "user", "parts": [{"image_url": data_url(PHOTO[:-60])}]}])
    with pytest.raises(grpc.RpcError, match="damaged"):
        list(InferenceStub(watched.running.channel).Generate(damaged))
    watched.wait_until_empty()

    call = InferenceStub(watched.running.channel).Generate(
        pb.GenerateRequest(messages=[{"role": "user", "parts": [{"image_url": data_url(PHOTO)}] * 3}])
    )
    next(call)
    call.cancel()
    watched.wait_until_empty()

    with watched.send(chat(*[PHOTO] * 3)):
        eventually(lambda: watched.pixel_bytes == 3 * PIXEL_BYTES)
    watched.wait_until_empty()
