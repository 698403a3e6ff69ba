import io
import socket

import httpx
import pytest

from quantserve.cli.chat import chat
from quantserve.errors import QuantServeError, RankFailure


def test_a_conversation_keeps_its_history(scripted, capsys, monkeypatch):
    scripted.engine.say("<think>hm</think>Paris")
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n\ntwo\n"))
    chat(url=scripted.url, system_prompt="Be brief")
    assert tuple(capsys.readouterr()) == ("Paris\nParis\n", "hmhm")
    prompt = scripted.tokenizer.decode(scripted.engine.requests[-1].prompt)
    assert prompt == "system\nBe brief\nuser\none\nassistant\nParis\nuser\ntwo\nassistant\n"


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
