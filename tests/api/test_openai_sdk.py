"""The official SDK against `quantserve serve` with a real model. It validates every reply against its own types."""

import asyncio
import json
from typing import Literal

import openai
import pydantic
import pytest
import torch
import transformers as tf

from tests.support.fixtures import SMOL
from tests.support.serve_process import serve_process

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of /v1/completions

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": "smol", "temperature": 0, "max_tokens": 12}
CLIENT = {"api_key": "key", "max_retries": 0, "_strict_response_validation": True}


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    days: int = pydantic.Field(ge=1, le=7)


@pytest.fixture(scope="module")
def server():
    with serve_process(SMOL, "--served-model-name", "smol", "--api-key", "key", "--no-verify") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", **CLIENT) as client:
        yield client


def test_plain_streamed_and_async_answers_agree(server, client):
    plain = client.chat.completions.create(messages=QUESTION, **GREEDY)
    answer = plain.choices[0].message.content
    assert "Paris" in answer and plain._request_id in server.log()

    with client.chat.completions.stream(messages=QUESTION, stream_options={"include_usage": True}, **GREEDY) as stream:
        streamed = stream.get_final_completion()
    assert streamed.choices[0].message.content == answer
    assert streamed.usage.total_tokens == plain.usage.total_tokens
    assert 0 == plain.usage.prompt_tokens_details.cached_tokens < streamed.usage.prompt_tokens_details.cached_tokens

    async def ask():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", **CLIENT) as client:
            chunks = await client.chat.completions.create(messages=QUESTION, stream=True, **GREEDY)
            return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])

    assert asyncio.run(ask()) == answer


def test_seeded_choices_differ_from_each_other_and_repeat(client):
    def sample():
        reply = client.completions.create(model="smol", prompt="Once", n=3, seed=1, temperature=1.5, max_tokens=4)
        return [choice.text for choice in reply.choices]

    assert len(set(first := sample())) == 3 and sample() == first


def test_a_list_of_prompts_is_answered_in_order(client):
    settings = GREEDY | {"prompt": ["1, 2, 3,", "a, b, c,"], "n": 2, "stop": ","}
    expected = [" 4", " 4", " d", " d"]
    assert [choice.text for choice in client.completions.create(**settings).choices] == expected
    # The SDK's type wants a finish reason in every chunk, which OpenAI does not send either.
    lenient, texts = openai.OpenAI(base_url=client.base_url, api_key="key"), [""] * 4
    for chunk in lenient.completions.create(stream=True, **settings):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected


def test_chat_logprobs_spell_the_answer(client):
    choice = client.chat.completions.create(messages=QUESTION, logprobs=True, top_logprobs=3, **GREEDY).choices[0]
    tokens = choice.logprobs.content
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == choice.message.content
    assert all(len(token.top_logprobs) == 3 and token.top_logprobs[0].token == token.token for token in tokens)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echoed_logprobs_match_transformers(server, max_tokens):
    prompt = "The quick brown fox jumps over the lazy dog."
    body = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    body["logit_bias"] = {260: 100}  # an ordinary word: an end token would not show in the text
    choice = server.http.post("/v1/completions", json=body, headers={"authorization": "Bearer key"}).json()["choices"][
        0
    ]
    ids = tf.AutoTokenizer.from_pretrained(SMOL)(prompt, return_tensors="pt").input_ids
    with torch.no_grad():
        logits = tf.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)(ids).logits[0, :-1]
    expected = logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()
    logprobs = choice["logprobs"]
    assert logprobs["token_logprobs"][: len(expected) + 1] == [
        None,
        *(pytest.approx(each, abs=0.15) for each in expected),
    ]
    assert len(logprobs["tokens"]) == len(expected) + 1 + max_tokens
    assert all(map(choice["text"].startswith, logprobs["tokens"], logprobs["text_offset"]))


def test_parse_gives_a_pydantic_model(client):
    messages = [{"role": "user", "content": "The weather in Rome for 3 days, as JSON."}]
    reply = client.chat.completions.parse(model="smol", messages=messages, response_format=Weather, temperature=0)
    assert reply.choices[0].message.parsed == Weather(city="Rome", days=3)


def test_a_tool_round_trip(client):
    messages = [{"role": "user", "content": "What is the weather in Rome?"}]
    settings = {"model": "smol", "temperature": 0, "tools": [openai.pydantic_function_tool(Weather)]}
    named = {"type": "function", "function": {"name": "Weather"}}
    with client.chat.completions.stream(messages=messages, tool_choice=named, **settings) as stream:
        choice = stream.get_final_completion().choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.parsed_arguments.city) == ("tool_calls", "Rome")

    plain = client.chat.completions.create(
        messages=messages, tool_choice="required", parallel_tool_calls=False, **settings
    )
    assert json.loads(plain.choices[0].message.tool_calls[0].function.arguments) == json.loads(call.function.arguments)

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Rome is sunny today."}]
    reply = client.chat.completions.create(messages=messages, tool_choice="none", max_tokens=24, **settings)
    assert "sunny" in reply.choices[0].message.content


def test_models_and_errors_have_the_sdks_types(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("smol").id]
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="other", messages=QUESTION)
    with pytest.raises(openai.BadRequestError) as raised:
        client.completions.create(model="smol", prompt="word " * 9000)
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "prompt")
