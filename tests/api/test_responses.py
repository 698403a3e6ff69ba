"""/v1/responses, through OpenAI's SDK."""

import json

import openai
import pydantic
import pytest

from quantserve.errors import GenerationError
from tests.support.dialects import (
    CALL,
    CHAT_HISTORY,
    CITY,
    EVERY_BLOCK,
    openai_client,
    outline_of_response,
    png_base64,
)
from tests.support.scripted import events_of

TOOLS = [{"type": "function", "name": "weather", "description": "Tells.", "parameters": CITY}]
PARIS = ("function_call", "weather", '{"city": "Paris"}')


@pytest.fixture
def responses(seeing):
    with openai_client(seeing.url) as client:
        yield client.responses


def test_items_come_in_order_whole_and_streamed(seeing, responses):
    seeing.engine.say(EVERY_BLOCK)
    request = {"model": "tiny", "input": "Hi", "tools": TOOLS, "metadata": {"a": "b"}, "instructions": "Be brief."}
    whole = responses.create(**request)
    with responses.stream(**request) as stream:
        events = list(stream)
        streamed = stream.get_final_response()

    for response in (whole, streamed):
        outline = [(*rest, text.strip()) for *rest, text in outline_of_response(response)]
        assert outline == [("reasoning", "Hm."), ("message", "Let me look."), PARIS, ("message", "And again."), PARIS]
        assert {response.status, *(item.status for item in response.output)} == {"completed"}
        assert (response.metadata, response.instructions, response.tools[0].parameters) == (
            {"a": "b"},
            "Be brief.",
            CITY,
        )
        usage = response.usage
        assert usage.input_tokens == len(seeing.engine.requests[-1].prompt)
        assert 0 < usage.output_tokens_details.reasoning_tokens < usage.output_tokens == len(seeing.engine.script)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for index, (*_, text) in enumerate(outline_of_response(streamed)):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[-1].type) == ("response.output_item.added", "response.output_item.done")
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == text
        assert own[0].item.id == own[-1].item.id == streamed.output[index].id


def test_a_history_makes_the_prompt_that_a_chat_makes(seeing, responses):
    seeing.engine.say("ok")
    said = [{"type": "output_text", "text": "Let me look.", "annotations": []}]
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]},
        {"type": "reasoning", "id": "rs", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "id": "msg", "role": "assistant", "status": "completed", "content": said},
        *({"type": "function_call", "call_id": c, "name": "weather", "arguments": f'{{"city": "{c}"}}'} for c in "AB"),
        {"type": "function_call_output", "call_id": "B", "output": [{"type": "input_text", "text": "Sun"}]},
        {"type": "function_call_output", "call_id": "A", "output": "Rain"},
        {"role": "user", "content": "Thanks"},
    ]
    as_codex_sends = {"store": False, "include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}}
    responses.create(model="tiny", instructions="Be brief.", input=items, tools=TOOLS, **as_codex_sends)
    assert seeing.engine.requests[-1].prompt == seeing.http.post("/tokenize", json=CHAT_HISTORY).json()["tokens"]


def test_a_picture_reaches_the_engine(seeing, responses):
    seeing.engine.say("Red.")
    picture = {"type": "input_image", "image_url": f"data:image/png;base64,{png_base64()}", "detail": "auto"}
    assert responses.create(model="tiny", input=[{"role": "user", "content": [picture]}]).output_text == "Red."
    assert seeing.engine.requests[-1].images[0].pixels[0, 0].tolist() == [255, 0, 0]


def test_a_format_is_enforced_and_parsed(seeing, responses):
    class Place(pydantic.BaseModel):
        city: str

    seeing.engine.say('{"city": "Rome"}')
    assert responses.parse(model="tiny", input="Hi", text_format=Place).output_parsed == Place(city="Rome")
    assert "city" in seeing.engine.requests[-1].grammar.lark


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "other"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "other"}]},
    ],
)
def test_tool_choice_leaves_only_its_tools(seeing, responses, choice):
    seeing.engine.say("")
    responses.create(
        model="tiny", input="Hi", tools=[*TOOLS, {"type": "function", "name": "other"}], tool_choice=choice
    )
    lark = seeing.engine.requests[-1].grammar.lark
    assert "other" in lark and "weather" not in lark


def test_a_call_that_is_cut_short_is_incomplete(seeing, responses):
    seeing.engine.say(CALL)
    most = len(seeing.engine.script) - 8
    *_, last = responses.create(model="tiny", input="Hi", tools=TOOLS, max_output_tokens=most, stream=True)
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert [(item.type, item.status) for item in last.response.output] == [("function_call", "incomplete")]


def test_a_stream_that_fails_says_so(seeing, responses):
    seeing.engine.say("So far", end="")
    seeing.engine.script.append(GenerationError("It broke."))
    with pytest.raises(openai.APIError, match="It broke"):
        list(responses.create(model="tiny", input="Hi", stream=True))
    events, _ = events_of(seeing.http.post("/v1/responses", json={"input": "Hi", "stream": True}))
    openai.types.responses.ResponseErrorEvent.model_validate(events[-2])
    failed = openai.types.responses.ResponseFailedEvent.model_validate(events[-1]).response
    assert (failed.status, failed.output_text, failed.error.message) == ("failed", "So far", "It broke.")


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "whole conversation"),
        ({"background": True}, "background", "stores no responses"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "hosted"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]", "stores no items"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0]", "input_file"),
        ({"input": [{"type": "function_call", "name": "f", "arguments": ""}]}, "input[0].call_id", "required"),
        ({"input": ""}, "input", "at least 1"),
        ({"include": ["message.output_text.logprobs"]}, "include", "/v1/chat/completions"),
        ({"max_output_tokens": 5000}, "input", "lower max_output_tokens"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort", "reasoning.effort must be"),
        ({"text": {"format": {"type": "json_schema", "schema": {"if": {}, "then": False}}}}, "text.format", "in text."),
    ],
)
def test_a_refusal_names_the_field_as_the_client_did(seeing, fields, param, words):
    seeing.engine.say("ok")
    reply = seeing.http.post("/v1/responses", json={"input": "Hi"} | fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param), reply.text
    assert words in json.dumps(reply.json())


def test_no_response_is_stored(responses):
    with pytest.raises(openai.NotFoundError, match="stores no responses"):
        responses.retrieve("resp_1")
