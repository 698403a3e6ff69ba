"""Schemas keep their meaning on the way from a request to the grammar and the parser."""

import json

import pytest

from quantserve.text.tools import FORMATS
from tests.support.grammars import Grammars, holding
from tests.support.scripted import HELLO, scripted_server
from tests.support.tokenizers import TEMPLATED, TEMPLATES, save_tokenizer


@pytest.fixture(scope="module", params=TEMPLATED)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def server(family, tmp_path_factory):
    folder = tmp_path_factory.mktemp(family)
    save_tokenizer(folder, TEMPLATES[family].replace("<think>", ""))
    with scripted_server(folder) as running:
        yield running


def ask(server, parameters, **more):
    tools = [{"type": "function", "function": {"name": "f", "strict": True, "parameters": parameters}}]
    return server.http.post("/v1/chat/completions", json={"messages": HELLO, "tools": tools, **more})


def test_a_long_constant_keeps_its_digits(server, family):
    right, rounded = (FORMATS[family].render("f", {"x": x}) for x in (1234567890123456789, 1234567890123456768))
    server.engine.say(right)
    message = ask(server, holding({"enum": [1234567890123456789]})).json()["choices"][0]["message"]
    assert message["tool_calls"][0]["function"]["arguments"] == '{"x": 1234567890123456789}'
    grammars, constraint = Grammars(server.tokenizer), server.engine.grammars.start(server.engine.requests[-1].grammar)
    assert grammars.accepts(constraint, right) and not grammars.accepts(constraint, rounded)


def test_a_tools_own_type_is_not_overwritten(server):
    reply = ask(server, {"type": "array"})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "tools")


def test_a_json_answer_that_looks_like_a_call_is_content(server):
    answer = json.dumps({"name": "f", "parameters": {"x": "<tool_call><function=f></function>"}})
    server.engine.say(answer)
    choice = ask(server, holding({"type": "integer"}), response_format={"type": "json_object"}).json()["choices"][0]
    assert (choice["message"]["content"], choice["finish_reason"]) == (answer, "stop")
