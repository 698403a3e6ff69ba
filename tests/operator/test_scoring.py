"""The gate's texts, and scoring them. e2e/test_guards.py holds a real replica's figure against transformers."""

import asyncio
import math

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from quantserve_operator import scoring
from quantserve_operator.decision.actions import ScoreTexts
from quantserve_operator.model import Key
from quantserve_operator.texts import built_in_texts, read_config_map
from tests.support.gateway import in_loop

CHAT = Key("team", "chat")


def read(**entries):
    return read_config_map("texts", {"data": entries})


@pytest.mark.parametrize("text", ["Some words, and more.\n" * 200, "語" * 2000, "a" + " " * 3000 + "é" * 1500])
def test_passages_are_short_and_hold_the_whole_text(text):
    passages = read(a=text).passages
    assert all(0 < len(passage.encode()) <= 1000 for passage in passages)
    assert "".join("".join(passages).split()) == "".join(text.split())


def test_a_file_as_windows_saves_it_is_the_same_text():
    text = "One line.\nAnother line.\n" * 100
    assert read(b="Last.", a="\ufeff" + text.replace("\n", "\r\n")) == read(a=text, b="Last.") != read(a=text)


@pytest.mark.parametrize(
    "body", [{}, {"data": {"a": "T\0e\0"}}, {"data": {"b": "Words."}, "binaryData": {"a": "//4="}}]
)
def test_what_is_no_text_is_refused(body):
    assert read_config_map("texts", body).reason == "TextsInvalid"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (web.Response(status=400, text="It embeds."), "answers 400: It embeds."),
        (web.json_response({"choices": [{"logprobs": None}]}), "no log-probabilities"),
        (web.json_response({"choices": [{"logprobs": {"token_logprobs": [None, -1, None]}}]}), "not finite"),
    ],
)
@pytest.mark.parametrize("has_bos", [False, True])
@in_loop
async def test_a_failure_is_told_and_outlived_and_a_bos_changes_no_figure(monkeypatch, fault, message, has_bos):
    monkeypatch.setattr(scoring, "_RETRY_SECONDS", 0.001)
    woken, faults = asyncio.Event(), [fault]

    async def complete(request):
        """Each byte is a token of two bits."""
        assert request.headers["Authorization"] == "Bearer key"
        if faults:
            return web.Response(status=fault.status, body=fault.body)
        tokens = len((await request.json())["prompt"].encode()) + has_bos
        return web.json_response(
            {"choices": [{"logprobs": {"token_logprobs": [None] + [-math.log(4)] * (tokens - 1)}}]}
        )

    async def result(kind):
        while not isinstance(found := scorer.results(CHAT).get("r"), kind):
            woken.clear()
            await woken.wait()
        return found

    app = web.Application()
    app.router.add_post("/v1/completions", complete)
    async with TestServer(app) as leader, aiohttp.ClientSession(raise_for_status=True) as http:
        scorer = scoring.Scorer(http, leader.port, lambda key: woken.set())
        scorer.keep(CHAT, [ScoreTexts(revision="r", host="127.0.0.1", api_key="key", texts=built_in_texts())])
        assert message in (await result(scoring.Cause)).message
        faults.clear()
        assert (await result(scoring.Score)).bits_per_byte == "2"
        scorer.keep(CHAT, [])
        assert scorer.results(CHAT) == {}
