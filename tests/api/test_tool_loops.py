"""What a family's model writes comes out as calls, and what we returned goes back in as that family writes it."""

import json
import re

import pytest
from transformers import PreTrainedTokenizerFast

from tests.support import published
from tests.support.grammars import allowed
from tests.support.scripted import HELLO, events_of, scripted_server
from tests.support.strict_templates import OWN
from tests.support.tokenizers import END, save_tokenizer

CHAT = "/v1/chat/completions"
SPECIAL = ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<|tool_call|>", "<arg_key>", "<minimax:tool_call>"]
PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
ARGUMENTS = [{"city": "12", "days": 3}, {"city": "Lima"}]
LISTED = json.dumps([{"name": "weather", "arguments": each} for each in ARGUMENTS])
GLM = (
    "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>12</arg_value>\n<arg_key>days</arg_key>\n"
    "<arg_value>3</arg_value>\n</tool_call>\n<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Lima</arg_value>\n"
    "</tool_call>"
)
MINIMAX = (
    '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">12</parameter>\n<parameter name="days">3'
    '</parameter>\n</invoke>\n<invoke name="weather">\n<parameter name="city">Lima</parameter>\n</invoke>\n'
    "</minimax:tool_call>"
)
NAMED = "".join(f"[TOOL_CALLS]weather[ARGS]{json.dumps(each)}" for each in ARGUMENTS)
# By its template: what the model thinks, and its calls.
SAID = {
    "glm4moe": ("\n<think>Hm.</think>\n", GLM),
    "glm4_7": ("Hm.</think>", GLM.replace("\n", "")),
    "minimax": ("Hm.\n</think>\n\n", MINIMAX),
    "granite": ("", f"<|tool_call|>{LISTED}"),
    "mistral_listed": ("", f"[TOOL_CALLS] {LISTED}"),
    "mistral_medium_3_5": ("[THINK]Hm.[/THINK]", NAMED),
}


@pytest.fixture(scope="module", params=SAID)
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    save_tokenizer(folder, OWN.get(request.param) or published.template(request.param), more_special=SPECIAL)
    with scripted_server(folder, max_model_len=8192) as running:
        running.name = request.param
        running.thought, running.calls = SAID[request.param]
        running.reference = PreTrainedTokenizerFast.from_pretrained(folder)
        yield running


def ask(server, messages=HELLO, **body):
    reply = server.http.post(CHAT, json={"messages": messages, "tools": TOOLS, **body})
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]


def with_results(message):
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": "Rain."} for call in message.get("tool_calls", [])
    ]
    return [*HELLO, message, *(results or HELLO)]


def last_prompt(server):
    return server.tokenizer.decode(server.engine.requests[-1].prompt, skip_special_tokens=False)


def test_calls_and_reasoning_come_apart_with_no_flag(server):
    server.engine.say(server.thought + server.calls)
    choice = ask(server)
    message = choice["message"]
    assert [json.loads(call["function"]["arguments"]) for call in message["tool_calls"]] == ARGUMENTS
    assert (choice["finish_reason"], message["content"] or "") == ("tool_calls", "")
    assert message.get("reasoning") == ("Hm." if server.thought else None)

    events, _ = events_of(server.http.post(CHAT, json={"messages": HELLO, "tools": TOOLS, "stream": True}))
    pieces = [call for event in events for call in event["choices"][0]["delta"].get("tool_calls", [])]
    assert "".join(piece["function"]["arguments"] for piece in pieces) == "".join(map(json.dumps, ARGUMENTS))


def test_what_we_returned_renders_as_the_model_wrote_it(server):
    server.engine.say(server.thought + server.calls)
    history = with_results(ask(server)["message"])
    ask(server, history)
    prompt = last_prompt(server)
    assert server.thought + server.calls in re.sub(r', "id": "\w{9}"', "", prompt)

    calling, results = history[1], history[2:]
    calling["content"] = ""
    for call, result, id in zip(
        calling["tool_calls"], results, re.findall(r'"id": "(\w+)"', prompt) or "ab", strict=True
    ):
        call["id"] = result["tool_call_id"] = id
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    if server.name == "granite":  # its template has no place for calls but the content
        calling["content"] = server.calls
    expected = server.reference.apply_chat_template(history, TOOLS, add_generation_prompt=True)["input_ids"]
    assert server.engine.requests[-1].prompt == expected


def test_an_answer_can_be_sent_back_wherever_it_was_cut(server):
    server.engine.say(server.thought + server.calls)
    for tokens in range(1, len(server.engine.script), 7):
        message = ask(server, max_tokens=tokens)["message"]
        ask(server, with_results(message), max_tokens=1)
        assert last_prompt(server).count("Rain.") == len(message.get("tool_calls", []))


@pytest.mark.parametrize("strict", [True, False])
def test_the_familys_own_tokens_pass_the_grammar_and_wrong_arguments_do_not(server, strict):
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": strict}}]
    server.engine.say(server.thought + server.calls)
    assert len(ask(server, tools=tools, tool_choice="auto" if strict else "required")["message"]["tool_calls"]) == 2

    def passes(text):
        constraint = server.engine.grammars.start(server.engine.requests[-1].grammar)
        while text:  # as a model does, it takes the longest token that is allowed
            spelled = {server.tokenizer.token_bytes(token): token for token in allowed(constraint)}
            fitting = [raw for raw in spelled if raw and text.startswith(raw)]
            if not fitting:
                return False
            tokens.append(spelled[max(fitting, key=len)])
            constraint.advance(tokens[-1])
            text = text.removeprefix(max(fitting, key=len))
        return True

    tokens = []
    said = server.thought + server.calls + END
    assert passes(said.encode())
    assert all(tokens.count(server.tokenizer.added[mark]) == said.count(mark) for mark in SPECIAL)
    assert not passes(said.replace("3", "x").encode())
    assert passes(f"{server.thought}Hello{END}".encode()) == strict


def test_a_special_token_is_shown_only_to_a_parser_that_reads_it(server):
    server.engine.say(f"{server.thought}a[TOOL_CALLS]<|tool_call|>b")
    assert ask(server, tool_choice="none")["message"]["content"] == "ab"
