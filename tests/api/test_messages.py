"""/v1/messages, through Anthropic's SDK."""

import anthropic
import pydantic
import pytest

from quantserve.api.options import ChatOptions
from quantserve.errors import GenerationError
from tests.support.dialects import (
    CALL,
    CHAT_HISTORY,
    CITY,
    EVERY_BLOCK,
    anthropic_client,
    outline_of_message,
    png_base64,
)
from tests.support.scripted import HELLO, scripted_server
from tests.support.tokenizers import TEMPLATES

TOOLS = [{"name": "weather", "description": "Tells.", "input_schema": CITY}]
ASK = {"model": "tiny", "max_tokens": 500, "messages": HELLO}
PARIS = ("tool_use", "weather", {"city": "Paris"})


@pytest.fixture
def messages(seeing):
    with anthropic_client(seeing.url) as client:
        yield client.messages


def whole_and_streamed(messages, **request):
    with messages.stream(**ASK | request) as stream:
        return [stream.get_final_message(), messages.create(**ASK | request)]


def last_prompt(seeing):
    return seeing.tokenizer.decode(seeing.engine.requests[-1].prompt, skip_special_tokens=False)


def test_blocks_come_in_order_whole_and_streamed(seeing, messages):
    seeing.engine.say(EVERY_BLOCK)
    for message in whole_and_streamed(messages, tools=TOOLS):
        thought, text, first, (kind, more), second = outline_of_message(message)
        assert [thought, text, first, second] == [("thinking", "Hm."), ("text", "Let me look."), PARIS, PARIS]
        assert (kind, more.strip(), message.stop_reason) == ("text", "And again.", "tool_use")
        assert message.content[0].signature and message.content[2].id != message.content[4].id
        assert message.usage.input_tokens == len(seeing.engine.requests[-1].prompt)
        assert message.usage.output_tokens == len(seeing.engine.script)


@pytest.mark.parametrize(
    ("said", "fields", "expected"),
    [
        ("one END two", {"stop_sequences": ["two", "END"]}, ([("text", "one ")], "stop_sequence", "END")),
        (
            "<think>a</think>b END",
            {"stop_sequences": ["END"]},
            ([("thinking", "a"), ("text", "b ")], "stop_sequence", "END"),
        ),
        ("one", {"stop_sequences": ["END"]}, ([("text", "one")], "end_turn", None)),
        ("", {}, ([("text", "")], "end_turn", None)),
        ("XYZ", {"max_tokens": 2}, ([("text", "XY")], "max_tokens", None)),
        (
            "<think>a</think>b",
            {"thinking": {"type": "adaptive", "display": "omitted"}},
            ([("text", "b")], "end_turn", None),
        ),
    ],
)
def test_a_message_says_why_it_ended(seeing, messages, said, fields, expected):
    seeing.engine.say(said)
    for message in whole_and_streamed(messages, **fields):
        assert (outline_of_message(message), message.stop_reason, message.stop_sequence) == expected


def test_a_call_that_is_cut_short_has_no_half_argument(seeing, messages):
    seeing.engine.say(CALL.replace("Paris", "XXXXXXXXXX"))
    for message in whole_and_streamed(messages, tools=TOOLS, max_tokens=len(seeing.engine.script) - 8):
        assert (outline_of_message(message), message.stop_reason) == ([("tool_use", "weather", {})], "max_tokens")


@pytest.mark.parametrize("number", ["12", "1.5", "-1e3"])
def test_a_number_that_is_cut_short_is_left_out(seeing, messages, number):
    seeing.engine.say(CALL[: CALL.index("}")] + f', "days": {number}', end="")
    for message in whole_and_streamed(messages, tools=TOOLS, max_tokens=len(seeing.engine.script)):
        assert outline_of_message(message) == [PARIS]


@pytest.mark.parametrize("written", ['{"city": Paris}', '{"days": 12 + 5}', '{"city": "A" "days": 1}'])
def test_invalid_arguments_do_not_pass_for_their_valid_part(seeing, messages, written):
    seeing.engine.say(CALL.replace('{"city": "Paris"}', written) + CALL)
    for message in whole_and_streamed(messages, tools=TOOLS):
        assert outline_of_message(message) == [("tool_use", "weather", {"arguments": written}), PARIS]


def test_a_history_makes_the_prompt_that_a_chat_makes_and_is_counted(seeing, messages):
    seeing.engine.say("ok")
    said = [
        {"type": "thinking", "thinking": "Hm.", "signature": "x"},
        {"type": "text", "text": "Let me look."},
        *({"type": "tool_use", "id": city, "name": "weather", "input": {"city": city}} for city in "AB"),
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "A", "content": "Rain", "is_error": False},
        {"type": "tool_result", "tool_use_id": "B", "content": [{"type": "text", "text": "Sun"}]},
        {"type": "text", "text": "Thanks", "cache_control": {"type": "ephemeral"}},
    ]
    history = {
        "model": "tiny",
        "system": [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Be brief.")],
        "messages": [
            {"role": "user", "content": "Weather?"},
            {"role": "assistant", "content": said},
            {"role": "user", "content": results},
        ],
        "tools": TOOLS,
    }
    messages.create(**history, max_tokens=9, metadata={"user_id": "u"})
    expected = seeing.http.post("/tokenize", json=CHAT_HISTORY).json()
    assert seeing.engine.requests[-1].prompt == expected["tokens"]
    assert messages.count_tokens(**history).input_tokens == expected["count"]

    results[0]["is_error"] = True
    messages.create(**history, max_tokens=9)
    assert "Error:\nRain" in last_prompt(seeing)


def test_a_picture_and_a_document_reach_the_engine(seeing, messages):
    seeing.engine.say("Red.")
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": png_base64()}}
    document = {
        "type": "document",
        "title": "Note",
        "source": {"type": "text", "media_type": "text/plain", "data": "Hi"},
    }
    messages.create(**ASK | {"messages": [{"role": "user", "content": [picture, document]}]})
    assert seeing.engine.requests[-1].images[0].pixels[0, 0].tolist() == [255, 0, 0]
    assert "<|image_pad|>Note\nHi" in last_prompt(seeing)


def test_a_final_assistant_message_is_continued(seeing, messages):
    seeing.engine.say(" Paris.")
    message = messages.create(**ASK | {"messages": [*HELLO, {"role": "assistant", "content": "It is"}]})
    assert last_prompt(seeing).endswith("assistant\nIt is") and message.content[0].text == " Paris."


def test_thinking_can_be_turned_off_or_given_a_budget(seeing, messages):
    seeing.engine.say("ok")
    messages.create(**ASK, thinking={"type": "disabled"})
    assert last_prompt(seeing).endswith("</think>\n\n")
    messages.create(**ASK, thinking={"type": "enabled", "budget_tokens": 100})
    assert seeing.engine.requests[-1].rules.budget.tokens == 100


@pytest.mark.parametrize("switch", ["enable_thinking", "thinking"])
def test_thinking_sets_the_switch_that_the_template_reads(text_folder, switch):
    options = ChatOptions(chat_template="{{ " + switch + " }}" + TEMPLATES["plain"])
    with scripted_server(text_folder, options) as server, anthropic_client(server.url) as client:
        server.engine.say("ok")
        for kind, value in [("adaptive", "True"), ("disabled", "False")]:
            client.messages.create(**ASK, thinking={"type": kind})
            assert last_prompt(server).startswith(value)


def test_a_format_and_a_tool_choice_are_enforced(seeing, messages):
    class Place(pydantic.BaseModel):
        town: str

    seeing.engine.say('{"town": "Rome"}')
    assert messages.parse(**ASK, output_format=Place).parsed_output == Place(town="Rome")
    assert "town" in seeing.engine.requests[-1].grammar.lark
    seeing.engine.say(f"{CALL}\n{CALL}")
    for choice, calls in [
        ({"type": "any"}, 2),
        ({"type": "any", "disable_parallel_tool_use": True}, 1),
        ({"type": "tool", "name": "weather"}, 1),
    ]:
        assert outline_of_message(messages.create(**ASK, tools=TOOLS, tool_choice=choice)) == [PARIS] * calls
        assert "city" in seeing.engine.requests[-1].grammar.lark


def test_a_stream_that_fails_says_so(seeing, messages):
    seeing.engine.say("So far", end="")
    seeing.engine.script.append(GenerationError("It broke."))
    with pytest.raises(anthropic.APIStatusError, match="It broke"):
        list(messages.create(**ASK, stream=True))


@pytest.mark.parametrize(
    ("fields", "kind", "words"),
    [
        ({"model": "other"}, "not_found_error", "not served"),
        ({"max_tokens": None}, "invalid_request_error", "max_tokens"),
        ({"max_tokens": 5000}, "invalid_request_error", "input length and `max_tokens` exceed context limit: "),
        ({"system": "X" * 5000}, "invalid_request_error", "tokens > 4095 maximum"),
        ({"system": "X" * 200_000}, "invalid_request_error", "prompt is too long"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "invalid_request_error", "hosted"),
        ({"mcp_servers": [{"name": "a"}]}, "invalid_request_error", "mcp_servers"),
        (
            {"messages": [{"role": "user", "content": [{"type": "thinking", "thinking": "a"}]}]},
            "invalid_request_error",
            "thinking block",
        ),
    ],
)
def test_errors_have_anthropics_shape(seeing, fields, kind, words):
    seeing.engine.say("ok")
    error = anthropic.types.ErrorResponse.model_validate(
        seeing.http.post("/v1/messages", json=ASK | fields).json()
    ).error
    assert error.type == kind and words in error.message


def test_either_header_carries_the_key(text_folder):
    with scripted_server(text_folder, api_key=("key",)) as running:
        for keys in ({"api_key": "key"}, {"auth_token": "key"}):
            assert [model.id for model in anthropic_client(running.url, **keys).models.list()] == ["tiny", "org/alias"]
        assert running.http.get("/version", headers={"authorization": "Bearer unused", "x-api-key": "key"}).is_success
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            anthropic_client(running.url, api_key="wrong").messages.create(**ASK)
    assert refusal.value.body["type"] == "error" and refusal.value.request_id
