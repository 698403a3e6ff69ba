"""What each parameter means to the engine, and how a bad one is refused."""

import json

import pytest

from quantserve.api.options import ChatOptions
from quantserve.errors import InvalidRequest, OptionError
from quantserve.text.tools import FORMATS
from tests.support.scripted import HELLO, scripted_server
from tests.support.tokenizers import END, TEMPLATES, save_tokenizer

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TOOL = {"type": "function", "function": {"name": "f"}}


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}


def submitted(scripted, path, **body):
    scripted.engine.say("ok")
    reply = scripted.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return scripted.engine.requests[-1]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "user", "content": "x" * 5000}]}, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 10**6}]}, "messages"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 4096}, "messages"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": 2.5}, "temperature"),
        ({"n": 257}, "n"),
        ({"priority": 1.5}, "priority"),
        ({"priority": 2**63}, "priority"),
        ({"top_k": -2}, "top_k"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"logit_bias": {"x": 1}}, "logit_bias"),
        ({"logit_bias": {"400": 1}}, "logit_bias"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"tools": [TOOL, TOOL]}, "tools"),
        (schema_format({"type": "array", "uniqueItems": True}), "response_format"),
        (schema_format({"description": "x" * 600_000}), "response_format"),
        ({"response_format": {"type": "json_object", "schema": {"type": "array"}}}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": {"type": "array"}}}, "response_format"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        *(({name: 2}, name) for name in ("best_of", "prompt_logprobs", "functions", "reasoning_effort", "made_up")),
    ],
)
def test_a_bad_parameter_is_a_400_that_names_it(scripted, fields, param):
    scripted.engine.say("ok")
    reply = scripted.http.post(CHAT, json={"messages": HELLO, "stream": True} | fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param), reply.text


@pytest.mark.parametrize("prompt", ["", [], [[]], ["a", ""], [400], [-1], ["a", 1], None])
def test_a_bad_prompt_is_a_400_and_starts_nothing(scripted, prompt):
    scripted.engine.script = []
    reply = scripted.http.post(COMPLETIONS, json={"prompt": prompt})
    assert reply.status_code == 400 and reply.json()["error"]["param"].startswith("prompt")
    assert not scripted.engine.held


@pytest.mark.parametrize(
    "raw",
    [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}', b'"\\"' * 100_000],
    ids=range(7),
)
def test_malformed_json_is_a_400(scripted, raw):
    reply = scripted.http.post(COMPLETIONS, content=raw)
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")


def test_a_small_request_cannot_ask_for_a_huge_echo(scripted):
    reply = scripted.http.post(COMPLETIONS, json={"prompt": [7] * 1000, "echo": True, "logprobs": 20, "n": 100})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "echo")


def test_unknown_models_and_routes_get_openai_errors(scripted):
    assert scripted.http.get("/v1/models/org/alias").json()["id"] == "org/alias"
    for reply in (
        scripted.http.get("/v1/models/no"),
        scripted.http.post(COMPLETIONS, json={"prompt": "a", "model": "no"}),
    ):
        assert (reply.status_code, reply.json()["error"]["code"]) == (404, "model_not_found")
    assert "/v1/moderations" in scripted.http.post("/v1/moderations").json()["error"]["message"]
    assert scripted.http.get(CHAT).status_code == 405


def test_parameters_reach_the_engine(scripted):
    same = {"seed": 7, "temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "repetition_penalty": 1.2}
    same |= {"presence_penalty": -1, "frequency_penalty": 2}
    more = {"logit_bias": {"9": -100}, "max_completion_tokens": 2, "max_tokens": 9, "ignore_eos": True}
    harmless = {"user": "u", "store": False, "best_of": 1, "suffix": None}
    sampling = submitted(scripted, CHAT, messages=HELLO, stop_token_ids=[8], **same, **more, **harmless).sampling
    assert {name: getattr(sampling, name) for name in same} == same
    assert (sampling.logit_bias, sampling.max_tokens, sampling.stop_token_ids) == ({9: -100}, 2, {8})


@pytest.mark.parametrize(("path", "body"), [(CHAT, {"messages": HELLO}), (COMPLETIONS, {"prompt": "a"})])
def test_priority_reaches_the_engine(scripted, path, body):
    found = [submitted(scripted, path, **body, priority=each).priority for each in (None, 3, -(2**63))]
    assert found == [0, 3, -(2**63)]


def test_vllms_defaults_spelt_out_change_nothing(scripted):
    defaults = {"best_of": None, "use_beam_search": False, "top_k": -1, "length_penalty": 1.0, "stop_token_ids": []}
    defaults |= {"include_stop_str_in_output": False, "min_tokens": 0, "skip_special_tokens": True, "bad_words": []}
    defaults |= {"spaces_between_special_tokens": True, "truncate_prompt_tokens": None, "prompt_logprobs": None}
    defaults |= {"echo": False, "continue_final_message": False, "add_special_tokens": False, "priority": 0}
    defaults |= {"return_tokens_as_token_ids": False, "mm_processor_kwargs": {}, "include_reasoning": True}
    defaults |= {"logprobs": False, "top_logprobs": 0, "tool_choice": "none", "chat_template_kwargs": {}}
    for path, body in ((CHAT, {"messages": HELLO, "seed": 1}), (COMPLETIONS, {"prompt": "a", "seed": 1})):
        plain, spelt = submitted(scripted, path, **body), submitted(scripted, path, **body, **defaults)
        assert (spelt.prompt, spelt.sampling) == (plain.prompt, plain.sampling)


def test_settings_as_other_clients_spell_them(scripted):
    sampling = submitted(scripted, COMPLETIONS, prompt="a", max_completion_tokens=3.0, top_k=40.0, seed=7.0).sampling
    assert (sampling.max_tokens, sampling.top_k, sampling.seed) == (3, 40, 7)

    def prompt(call, result, tool):
        history = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": result}]
        return submitted(scripted, CHAT, messages=[*HELLO, *history], tools=[tool]).prompt

    loose = {"id": None, "type": None, "function": {"name": "f", "arguments": {"a": 1}}}
    exact = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    assert prompt(loose, None, {"function": {"name": "f"}}) == prompt(exact, "", TOOL)


def test_add_special_tokens_means_the_same_for_messages(tmp_path):
    save_tokenizer(tmp_path, sentencepiece=True)
    with scripted_server(tmp_path) as running:
        body = {"messages": HELLO, "add_special_tokens": True, "continue_final_message": False}
        tokens = running.http.post("/tokenize", json=body).json()["tokens"]
        assert tokens == submitted(running, CHAT, **body).prompt
        assert tokens == [running.tokenizer.special["<s>"], *submitted(running, CHAT, messages=HELLO).prompt]


@pytest.mark.parametrize("family", ["hermes", "llama3_json", "qwen3_coder"])
def test_a_strict_tool_does_not_make_the_others_strict(tmp_path, family):
    save_tokenizer(tmp_path)
    properties = {"a": {"type": "array", "uniqueItems": True}, "b": {"type": "string"}}
    tools = [
        {"function": {"name": "f", "strict": True}},
        {"function": {"name": "g", "parameters": {"properties": properties}}},
    ]
    with scripted_server(tmp_path, ChatOptions(tool_call_parser=family)) as running:
        constraint = running.engine.grammars.start(submitted(running, CHAT, messages=HELLO, tools=tools).grammar)
        for token in running.tokenizer.encode(FORMATS[family].render("g", {"b": "first", "a": [1]})):
            constraint.advance(token)
        assert int.from_bytes(constraint.allowed(), "little") >> running.tokenizer.special[END] & 1


def test_llama_gets_its_parallel_calls_back_one_a_turn(tmp_path):
    refusal = "{% for m in messages if m.tool_calls and m.tool_calls[1:] %}{{ raise_exception('One.') }}{% endfor %}"
    save_tokenizer(tmp_path, template=refusal + TEMPLATES["llama3_json"])
    calls = [{"id": key, "function": {"name": "f", "arguments": json.dumps({key: 1})}} for key in "ab"]
    a, b = ({"role": "tool", "tool_call_id": key, "content": f"of {key}"} for key in "ab")
    first, second, both = ({"role": "assistant", "tool_calls": some} for some in (calls[:1], calls[1:], calls))
    with scripted_server(tmp_path) as running:
        together, apart = (
            submitted(running, CHAT, messages=[*HELLO, *history], tools=[TOOL]).prompt
            for history in ([both, b, a], [first, a, second, b])
        )
    assert together == apart


@pytest.mark.parametrize("parameters", [None, {"type": "object", "properties": {}, "required": []}])
def test_a_tool_without_parameters_gets_no_arguments(scripted, parameters):
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    request = submitted(scripted, CHAT, messages=HELLO, tools=tools, tool_choice="required")
    constraint = scripted.engine.grammars.start(request.grammar)
    with pytest.raises(InvalidRequest):
        for token in scripted.tokenizer.encode('<tool_call>\n{"name": "f", "arguments": {"a'):
            constraint.advance(token)


@pytest.mark.parametrize("seed", [None, -1])
def test_unset_limits_and_seeds(scripted, seed):
    first, second = (submitted(scripted, CHAT, messages=HELLO, seed=seed) for _ in range(2))
    assert first.sampling.seed != second.sampling.seed
    assert first.sampling.max_tokens == scripted.engine.max_model_len - len(first.prompt)
    assert submitted(scripted, COMPLETIONS, prompt="a").sampling.max_tokens == 16


def test_tokenize_gives_the_prompt_that_chat_uses(scripted):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    body = {"messages": [{"role": "developer", "content": parts}], "chat_template_kwargs": {"enable_thinking": False}}
    tokens = scripted.http.post("/tokenize", json=body).json()["tokens"]
    assert tokens == submitted(scripted, CHAT, **body).prompt
    text = scripted.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert text == f"<|im_start|>system\none\ntwo{END}\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


@pytest.mark.parametrize(("flag", "expected"), [("auto", 0.6), ("config", 0.6), ("vllm", 1.0), ("{}/other", 0.2)])
def test_defaults_come_from_the_generation_config(tmp_path, flag, expected):
    save_tokenizer(tmp_path)
    for folder, temperature in ((tmp_path, 0.6), (tmp_path / "other", 0.2)):
        folder.mkdir(exist_ok=True)
        (folder / "generation_config.json").write_text(json.dumps({"temperature": temperature}))
    with scripted_server(tmp_path, ChatOptions(generation_config=flag.format(tmp_path))) as running:
        assert submitted(running, CHAT, messages=HELLO).sampling.temperature == expected
        assert submitted(running, CHAT, messages=HELLO, temperature=0).sampling.temperature == 0


def test_a_generation_config_that_is_not_there_is_an_error():
    with pytest.raises(OptionError, match="nowhere"):
        ChatOptions(generation_config="nowhere")


def test_without_a_template_chat_is_a_clear_400_and_completions_work(tmp_path):
    save_tokenizer(tmp_path, template=None)
    with scripted_server(tmp_path) as running:
        reply = running.http.post(CHAT, json={"messages": HELLO})
        assert reply.status_code == 400 and "--chat-template" in reply.json()["error"]["message"]
        assert submitted(running, COMPLETIONS, prompt="a")
    with scripted_server(tmp_path, ChatOptions(chat_template="<{{ messages[0].content }}>")) as running:
        assert running.tokenizer.decode(submitted(running, CHAT, messages=HELLO).prompt) == "<Hello>"


def test_without_a_tokenizer_token_ids_work(tmp_path):
    with scripted_server(tmp_path) as running:
        running.engine.script = [7, 8]
        body = {"prompt": [1, 2], "max_tokens": 2, "logprobs": 0, "return_token_ids": True}
        choice = running.http.post(COMPLETIONS, json=body).json()["choices"][0]
        assert (choice["token_ids"], choice["logprobs"]["tokens"]) == ([7, 8], ["token_id:7", "token_id:8"])
        for fields in ({"prompt": "a"}, {"stop": "a"}, {"response_format": {"type": "json_object"}}):
            assert running.http.post(COMPLETIONS, json=body | fields).json()["error"]["code"] == "no_tokenizer"
