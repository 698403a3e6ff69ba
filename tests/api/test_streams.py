"""Streams tell the truth, whatever the model says and however the client behaves."""

import json
import socket

import openai
import pytest

from quantserve.api.http import answering
from quantserve.errors import GenerationError, RankFailure
from quantserve.replica.backend import events
from tests.support.scripted import HELLO, events_of, eventually, scripted_server

CHAT = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'


@pytest.fixture
def client(scripted):
    with openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.mark.parametrize(
    ("said", "stop", "expected"),
    [
        ("a 🦊 and a real \ufffd", None, "a 🦊 and a real \ufffd"),
        ("one, two. STOP three", ["STOP"], "one, two. "),
        ("ends in ST", "STOP", "ends in ST"),
        ("a\u2028line\x85break", None, "a\u2028line\x85break"),
    ],
)
def test_joined_deltas_equal_the_whole_answer(scripted, said, stop, expected):
    scripted.engine.say(said)
    body = {"messages": HELLO, "stop": stop}
    whole = scripted.http.post(CHAT, json=body).json()["choices"][0]
    chunks, done = events_of(scripted.http.post(CHAT, json=body | {"stream": True}))
    choices = [chunk["choices"][0] for chunk in chunks]
    assert "".join(choice["delta"].get("content", "") for choice in choices) == whole["message"]["content"] == expected
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + ["stop"]
    assert choices[0]["delta"]["role"] == "assistant" and done
    assert not any("usage" in chunk for chunk in chunks)


def test_a_stop_string_frees_the_request(scripted):
    scripted.engine.say("one STOP and on it goes", end="")
    assert scripted.http.post(CHAT, json={"messages": HELLO, "stop": "STOP"}).status_code == 200
    assert not scripted.engine.held


def test_reasoning_and_calls_stream_as_the_sdk_expects(scripted, client):
    scripted.engine.say(f"<think>\nHm.\n</think>\n\nLet me look.\n{CALL}\n{CALL}")
    whole = client.chat.completions.create(model="tiny", messages=HELLO, tools=TOOLS)
    with client.chat.completions.stream(model="tiny", messages=HELLO) as stream:
        assert stream.get_final_completion().choices[0].message.content.endswith("</tool_call>")
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(model="tiny", messages=HELLO, tools=TOOLS, stream=True):
        state.handle_chunk(chunk)
    for reply in (whole, state.get_final_completion()):
        message = reply.choices[0].message
        assert (message.reasoning, message.content, reply.choices[0].finish_reason) == (
            "Hm.",
            "Let me look.",
            "tool_calls",
        )
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == [{"city": "Paris"}] * 2
        assert len({call.id for call in message.tool_calls}) == 2


def test_without_parallel_calls_the_answer_ends_after_the_first(scripted, client):
    scripted.engine.say(f"{CALL}\n{CALL}", end="")
    reply = client.chat.completions.create(model="tiny", messages=HELLO, tools=TOOLS, parallel_tool_calls=False)
    assert len(reply.choices[0].message.tool_calls) == 1 and reply.choices[0].message.content is None


def test_a_call_that_is_cut_short_ends_with_length(scripted, client):
    scripted.engine.say(CALL)
    limit = len(scripted.engine.script) - 6
    reply = client.chat.completions.create(model="tiny", messages=HELLO, tools=TOOLS, max_tokens=limit)
    assert reply.choices[0].finish_reason == "length"


def test_a_call_that_the_model_breaks_off_is_not_reported_as_made(scripted, client):
    scripted.engine.say(CALL[: CALL.index("}") - 1])
    assert client.chat.completions.create(model="tiny", messages=HELLO, tools=TOOLS).choices[0].finish_reason == "stop"


@pytest.mark.parametrize(("error", "status"), [(RankFailure("Rank 1 died."), 503), (GenerationError("NaN."), 500)])
def test_a_failure_is_never_a_clean_end(scripted, client, error, status):
    scripted.engine.say("Hello", end="")
    scripted.engine.script.append(error)
    assert scripted.http.post(CHAT, json={"messages": HELLO}).status_code == status
    chunks, done = events_of(scripted.http.post(CHAT, json={"messages": HELLO, "stream": True, "n": 2}))
    assert chunks[-1]["error"]["message"] == str(error) and not done
    assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks[:-1])
    with pytest.raises(openai.APIError, match=str(error)):
        list(client.chat.completions.create(model="tiny", messages=HELLO, stream=True))
    assert not scripted.engine.held


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_requests(scripted, stream):
    scripted.engine.say("Hello", end="")
    body = json.dumps({"prompt": ["a", "b"], "n": 2, "stream": stream})
    with socket.create_connection(("127.0.0.1", scripted.server.http_port)) as connection:
        connection.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        eventually(lambda: len(scripted.engine.held) == 4)
    eventually(lambda: not scripted.engine.held and not scripted.server.in_flight)


def test_a_client_that_stalls_holds_up_nobody(scripted):
    scripted.engine.say("x" * 1000)
    body = json.dumps(
        {"messages": HELLO, "n": 16, "stream": True, "logprobs": True, "top_logprobs": 1, "model": "tiny"}
    )
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect(("127.0.0.1", scripted.server.http_port))
        stalled.sendall(
            f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        eventually(lambda: scripted.engine.held)
        eventually(lambda: not scripted.engine.held)
        reply = scripted.http.post(CHAT, json={"messages": HELLO, "max_tokens": 3})
        assert reply.json()["choices"][0]["message"]["content"] == "xxx"


def test_a_waiting_stream_sends_keep_alives(scripted, monkeypatch):
    monkeypatch.setattr(events, "HEARTBEAT_SECONDS", 0.02)
    scripted.engine.script = []
    with scripted.http.stream("POST", CHAT, json={"messages": HELLO, "stream": True}) as reply:
        assert next(reply.iter_lines()) == ": keep-alive"


def test_a_stream_whose_text_is_held_back_sends_keep_alives(scripted, monkeypatch):
    monkeypatch.setattr(answering, "HEARTBEAT_SECONDS", 0)
    scripted.engine.say('<tool_call>{"arguments": {"text": "' + "x" * 300)
    assert ": keep-alive" in scripted.http.post(CHAT, json={"messages": HELLO, "tools": TOOLS, "stream": True}).text


def test_draining_refuses_new_requests_and_ends_late_ones_with_an_error(text_folder):
    with scripted_server(text_folder) as running:
        running.engine.say("Hello", end="")
        with running.http.stream("POST", CHAT, json={"messages": HELLO, "stream": True}) as late:
            running.thread.drain(0.1)
            late.read()
        chunks, done = events_of(late)
        assert chunks[-1]["error"]["code"] == "shutting_down" and not done
        refused = running.http.post(CHAT, json={"messages": HELLO})
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert running.http.get("/health").status_code == 503
        assert not running.engine.held
