"""What the gateway adds to every dialect: resuming, and keeping new fields from old replicas."""

import httpx
import pytest

from quantserve.errors import RankFailure
from quantserve.replica.backend import local
from tests.support.dialects import (
    CITY,
    EVERY_BLOCK,
    anthropic_client,
    openai_client,
    outline_of_message,
    outline_of_response,
)
from tests.support.gateway import gateway_thread, listing_of
from tests.support.scripted import HELLO, scripted_server
from tests.support.tokenizers import TEMPLATES, save_tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    save_tokenizer(folder, TEMPLATES["hermes"])
    return folder


def stream_response(url):
    tools = [{"type": "function", "name": "weather", "parameters": CITY}]
    with openai_client(url).responses.stream(model="tiny", input="Hi", tools=tools) as stream:
        said = "".join(event.delta for event in stream if event.type.endswith(".delta"))
        response = stream.get_final_response()
    return said, outline_of_response(response), response.usage


def stream_message(url):
    request = {"messages": HELLO, "tools": [{"name": "weather", "input_schema": CITY}], "stop_sequences": ["END"]}
    with anthropic_client(url).messages.stream(model="tiny", max_tokens=500, **request) as stream:
        message = stream.get_final_message()
    return outline_of_message(message), message.stop_reason, message.usage


@pytest.mark.parametrize("read", [stream_response, stream_message])
def test_a_stream_goes_on_from_inside_a_thought_and_inside_a_call(folder, read):
    with scripted_server(folder) as replica, gateway_thread(listing_of(replica)) as gateway:
        engine = replica.engine
        engine.say(EVERY_BLOCK)
        undisturbed, whole, submit = read(gateway.url), engine.script, engine.submit
        scripts = [[*whole[:4], RankFailure("It died.")], [*whole[:-5], RankFailure("It died.")], whole]

        def submit_with_next_script(request, outbox):
            engine.script = scripts.pop(0)
            submit(request, outbox)

        engine.submit = submit_with_next_script
        assert read(gateway.url) == undisturbed
        assert gateway.metric("resumes_total") == 2


def forget_features(server):
    """Make it answer ListModels as the first release does."""
    backend = server.server._front.backend

    async def list_models(caller):
        models = await local.LocalBackend.list_models(backend, caller)
        for model in models:
            model.ClearField("features")
        return models

    backend.list_models = list_models


def test_an_old_replica_gets_only_what_it_knows(folder):
    plain = {"model": "tiny", "priority": 0, "min_tokens": 0, "skip_special_tokens": True, "bad_words": []}
    newer = [
        ("/v1/chat/completions", "priority", 1),
        ("/v1/chat/completions", "guided_choice", ["ok"]),
        ("/tokenize", "reasoning_effort", "none"),
    ]
    with scripted_server(folder) as old, scripted_server(folder) as new:
        forget_features(old)
        old.engine.say("ok")
        new.engine.say("ok")
        with gateway_thread(listing_of(old)) as gateway, httpx.Client(base_url=gateway.url) as http:
            http.post("/v1/chat/completions", json=plain | {"messages": HELLO}).raise_for_status()
            http.post("/v1/responses", json=plain | {"input": "Hi"}).raise_for_status()
            http.post("/v1/messages", json=plain | {"messages": HELLO, "max_tokens": 9}).raise_for_status()
            for path, name, value in newer:
                error = http.post(path, json={"model": "tiny", "messages": HELLO, name: value}).json()["error"]
                assert (error["param"], error["code"]) == (name, "unsupported_parameter")
        with gateway_thread(listing_of(old, new)) as gateway, httpx.Client(base_url=gateway.url) as http:
            for number, (path, name, value) in enumerate(newer * 8):  # each prompt prefers a replica of its own
                messages = [{"role": "user", "content": str(number)}]
                http.post(path, json={"model": "tiny", "messages": messages, name: value}).raise_for_status()
        assert (len(old.engine.requests), len(new.engine.requests)) == (3, 16)
