"""What agents put in a tool's result reaches the model."""

import base64
import io

import pytest
from PIL import Image

from tests.support.scripted import HELLO, PLACEHOLDER, VISION, scripted_server
from tests.support.tokenizers import TEMPLATES, save_tokenizer

CALLING = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    save_tokenizer(folder, TEMPLATES["hermes"])
    with scripted_server(folder, vision=VISION) as running:
        running.engine.say("ok")
        yield running


def send(server, path="/v1/chat/completions", **result):
    return server.http.post(path, json={"messages": [*HELLO, CALLING, {"role": "tool", "tool_call_id": "1", **result}]})


@pytest.mark.parametrize(
    ("result", "shown"),
    [
        ({"content": {"é": [1, None]}}, '{"é": [1, null]}'),
        ({"content": 0}, "0"),
        ({"content": ["a", "b"]}, '["a", "b"]'),
        ({"content": [{"type": "file", "name": "a.py"}]}, '[{"type": "file", "name": "a.py"}]'),
        ({"content": [{"type": "output_text", "text": "a"}, "b", {"type": ["c"]}]}, 'a\nb\n{"type": ["c"]}'),
        ({"content": {"type": "text", "text": "a"}}, "a"),
        ({"content": "\x1b[31ma\x00", "is_error": True}, "Error:\n\x1b[31ma\x00"),
    ],
)
def test_any_json_is_a_result(server, result, shown):
    reply = send(server, **result)
    assert reply.status_code == 200, reply.text
    assert f"tool\n{shown}\nassistant" in server.tokenizer.decode(server.engine.requests[-1].prompt)


def test_a_picture_is_shown_in_either_form(server):
    file = io.BytesIO()
    Image.new("RGB", (28, 28)).save(file, "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    ours = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    reply = send(server, "/tokenize", content=[ours, {"type": "image", "data": data, "mimeType": "image/png"}])
    assert reply.json()["tokens"].count(PLACEHOLDER) == 2


def test_other_media_are_refused_and_not_shown_as_text(server):
    reply = send(server, content=[{"type": "audio", "data": "AAAA"}])
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "messages[2].content[0]")
