import io
import json
import socket

import httpx
import pytest

from quantserve.cli.chat import chat
from quantserve.errors import OptionError, QuantServeError, RankFailure


def test_a_conversation_keeps_its_history(scripted, capsys, monkeypatch):
    scripted.engine.say("<think>hm</think>Paris")
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n\ntwo\n"))
    chat(url=scripted.url, system_prompt="Be brief")
    assert tuple(capsys.readouterr()) == ("Paris\nParis\n", "hmhm")
    prompt = scripted.tokenizer.decode(scripted.engine.requests[-1].prompt)
    assert prompt == "system\nBe brief\nuser\none\nassistant\nParis\nuser\ntwo\nassistant\n"


def answer_with(monkeypatch, *chunks):
    """Have any request streamed these chunks. Returns the list of requests."""
    requests = []

    def answer(_, request):
        requests.append(request)
        events = [*map(json.dumps, chunks), "[DONE]"]
        return httpx.Response(200, text="".join(f"data: {event}\n\n" for event in events))

    monkeypatch.setattr("httpx.HTTPTransport.handle_request", answer)
    return requests


def delta(**fields):
    return {"choices": [{"delta": fields}]}


def test_control_characters_are_shown_escaped_but_kept_in_the_history(capsys, monkeypatch):
    pieces = ["a\x1b", "[2J\x9b\tb\r", "\nc\r", "d\r"]
    requests = answer_with(monkeypatch, delta(reasoning="\x1b]52;c;aGk=\x07"), *(delta(content=p) for p in pieces))
    monkeypatch.setattr("sys.stdin", io.StringIO("one\ntwo\n"))
    chat(model="m")
    shown = capsys.readouterr()
    assert shown.out == "a\\x1b[2J\\x9b\tb\r\nc\\rd\\r\n" * 2
    assert shown.err == "\\x1b]52;c;aGk=\\x07" * 2
    assert json.loads(requests[-1].content)["messages"][1]["content"] == "".join(pieces)


def test_an_error_in_a_conversation_is_shown_escaped(capsys, monkeypatch):
    answer_with(monkeypatch, {"error": {"message": "no\x1b]0;title\x07"}})
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n"))
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    chat(model="m")
    assert capsys.readouterr().err == "\nno\\x1b]0;title\\x07\n"


def test_a_key_is_sent_whole_and_never_printed(monkeypatch):
    requests = answer_with(monkeypatch)
    chat("Hi", model="m", api_key="a long secret\n")
    assert requests[0].headers["authorization"] == "Bearer a long secret"
    with pytest.raises(OptionError) as refusal:
        chat("Hi", model="m", api_key="two\nsecrets")
    assert "secrets" not in str(refusal.value)


def test_a_server_of_another_kind_is_named_as_such(scripted, monkeypatch):
    monkeypatch.setattr("httpx.Client.get", lambda *_: httpx.Response(200, text="<html>"))
    with pytest.raises(QuantServeError, match="--url"):
        chat("Hi", url=scripted.url)


def test_failures_name_their_cause(scripted):
    scripted.engine.script = [RankFailure("Rank 1 died.")]
    with pytest.raises(QuantServeError, match="Rank 1 died"):
        chat("Hi", url=scripted.url)
    with pytest.raises(QuantServeError, match="not served"):
        chat("Hi", url=scripted.url, model="other")
    with socket.socket() as silent, pytest.raises(QuantServeError, match="quantserve serve"):
        silent.bind(("127.0.0.1", 0))
        chat("Hi", url=f"127.0.0.1:{silent.getsockname()[1]}")
