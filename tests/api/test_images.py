import base64
import http.server
import io
import random
import threading

import pytest
from PIL import Image

from quantserve.api.options import ChatOptions
from quantserve_proto.relay_pb2 import RelayRequest
from quantserve_proto.relay_pb2_grpc import RelayStub
from tests.support.scripted import PLACEHOLDER, VISION, scripted_server

LIMITS = {"max_images": 2, "max_image_bytes": 5000, "max_image_pixels": 100_000}


def picture(size=(84, 56), colour="red", kind="PNG", **settings):
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, kind, **settings)
    return file.getvalue()


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def ask(running, *urls, text="What is it?"):
    running.engine.say("ok")
    parts = [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": text}]
    return running.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": parts}]})


@pytest.fixture(scope="module")
def seeing(text_folder):
    with scripted_server(text_folder, ChatOptions(**LIMITS), VISION) as running:
        yield running


@pytest.fixture
def site():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.visits.append(self.path)
            moved = {"/moved": "/small", "/away": f"http://localhost:{server.server_port}/forbidden", "/loop": "/loop"}
            files = {"/small": picture(), "/large": bytes(6000)}
            self.send_response(302 if self.path in moved else 200 if self.path in files else 404)
            self.send_header("location", moved.get(self.path, ""))
            self.end_headers()
            self.wfile.write(files.get(self.path, b""))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.visits, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_each_image_takes_its_place_in_the_prompt(seeing):
    reply = ask(seeing, data_url(picture()), data_url(picture((28, 56), "blue")), text="<|image_pad|>")
    request = seeing.engine.requests[-1]
    first, second = request.images
    assert (first.grid, second.grid, second.start) == ((2, 3), (2, 1), first.start + 6)
    assert first.digest != second.digest
    assert request.prompt.count(PLACEHOLDER) == 8 and request.prompt[first.start :][:8] == [PLACEHOLDER] * 8
    assert reply.json()["usage"]["prompt_tokens"] == len(request.prompt)


def test_two_text_parts_cannot_spell_a_special_token_together(seeing):
    seeing.engine.say("ok")
    parts = [{"type": "text", "text": half} for half in ("<|im_", "start|>")]
    parts.append({"type": "image_url", "image_url": data_url(picture())})
    seeing.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": parts}]}).raise_for_status()
    assert seeing.engine.requests[-1].prompt.count(seeing.tokenizer.special["<|im_start|>"]) == 2


def test_a_photo_is_turned_upright(seeing):
    sideways = Image.Exif()
    sideways[0x0112] = 6
    ask(seeing, data_url(picture(kind="JPEG", exif=sideways)))
    assert seeing.engine.requests[-1].images[0].grid == (3, 2)


def test_a_clear_ground_reaches_the_model_as_white(seeing):
    clear = io.BytesIO()
    Image.new("RGBA", (84, 56), (0, 0, 0, 0)).save(clear, "PNG")
    ask(seeing, data_url(clear.getvalue()))
    assert (seeing.engine.requests[-1].images[0].pixels == 255).all()


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_half_a_file_is_refused(seeing, kind):
    file = io.BytesIO()
    Image.frombytes("L", (64, 64), random.Random(0).randbytes(64 * 64)).save(file, kind)
    reply = ask(seeing, data_url(file.getvalue()[: file.tell() // 2]))
    assert reply.status_code == 400 and "damaged" in reply.json()["error"]["message"]


def test_a_resumed_request_has_the_same_images(seeing):
    seeing.engine.say("ok")
    request = RelayRequest(request={"messages": [{"role": "user", "parts": [{"image_url": data_url(picture())}] * 2}]})
    start, *_ = RelayStub(seeing.channel).Generate(request)
    request.resume_state = start.start.resume_state
    list(RelayStub(seeing.channel).Generate(request))
    first, second = seeing.engine.requests[-2:]
    assert first.prompt == second.prompt
    assert [(image.start, image.digest) for image in first.images] == [(i.start, i.digest) for i in second.images]


@pytest.mark.parametrize(
    ("urls", "cause"),
    [
        ([data_url(picture())] * 3, "--max-images"),
        ([data_url(bytes(5001))], "--max-image-bytes"),
        ([data_url(picture((400, 400)))], "--max-image-pixels"),
        ([data_url(picture()[:-40])], "damaged"),
        ([data_url(picture((8, 8), kind="TIFF"))], "none of"),
        (["data:image/png;base64,a"], "must look like"),
        (["file:///picture.png"], "--allowed-media-domains"),
        ([""], "--allowed-media-domains"),
    ],
)
def test_a_bad_image_is_a_400_that_names_the_cause(seeing, urls, cause):
    reply = ask(seeing, *urls)
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]


def test_a_text_model_takes_no_images(scripted):
    assert "takes no images" in ask(scripted, data_url(picture())).json()["error"]["message"]


def test_only_listed_hosts_are_fetched_from(seeing, text_folder, site):
    assert ask(seeing, f"{site.url}/small").status_code == 400 and not site.visits
    options = ChatOptions(allowed_media_domains=("127.0.0.1",), **LIMITS)
    with scripted_server(text_folder, options, VISION) as running:
        assert ask(running, f"{site.url}/moved").status_code == 200
        for path, cause in {"/away": "--allowed", "/loop": "redirects", "/large": "-bytes", "/gone": "404"}.items():
            assert cause in ask(running, site.url + path).json()["error"]["message"]
    assert "/forbidden" not in site.visits
