"""Whatever a template passes over reaches the model in another place, or is refused by name."""

import functools
import json
import re

import pytest

from quantserve.errors import InvalidRequest
from quantserve.text.template import ChatTemplate
from quantserve.text.tokenizer import load_tokenizer
from quantserve.text.tools import FORMATS
from quantserve.text.tools.arguments import read_arguments
from tests.support import published
from tests.support.strict_templates import OWN
from tests.support.tokenizers import TEMPLATES, save_tokenizer

REAL = sorted({name for names in published.TEMPLATES_OF.values() for name in names})
MORE = ["gemma", "gemma3", "gemma4_v10", "gptoss", "deepseekv3_v2", "deepseekv3_v3", "phi4_mini", "nemotron_3_nano"]
PARAMETERS = {"type": "object", "properties": {"a_city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "a_forecast", "parameters": PARAMETERS}}]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(id, city):
    return {"id": id, "type": "function", "function": {"name": "weather", "arguments": {"a_city": city}}}


def only(*roles):
    return "{% for m in messages if m.role in " + repr(roles) + " %}[{{ m.role }}: {{ m.content }}]{% endfor %}"


@pytest.fixture(scope="module")
def prompt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    save_tokenizer(folder)
    tokenizer = load_tokenizer(folder)

    template = functools.cache(functools.partial(ChatTemplate, tokenizer))

    def prompt(source, messages, **more):
        return tokenizer.decode(template(source).encode(messages, **more), skip_special_tokens=False)

    return prompt


@pytest.mark.parametrize("name", REAL)
def test_real_templates_lose_nothing(prompt, name):
    messages = [
        said("system", "a_rule"),
        said("developer", "a_second_rule"),
        said("user", "a_question"),
        said("assistant", "an_answer"),
        said("system", "a_late_rule"),
        said("user", "another_question"),
        said("assistant", "a_remark", tool_calls=[call("000000001", "Oslo"), call("000000002", "Lima")]),
        said("tool", "sun_in_lima", tool_call_id="000000002"),
        said("tool", "rain_in_oslo", tool_call_id="000000001"),
    ]
    text = prompt(published.template(name), messages, tools=TOOLS)
    for content in ["Oslo", "Lima", "a_forecast", *(message["content"] for message in messages)]:
        assert text.count(content) == 1, content
    assert text.index("rain_in_oslo") < text.index("sun_in_lima")


@pytest.mark.parametrize(
    "source",
    [
        only("user", "assistant"),
        "{{ raise_exception('No system role.') if messages[0].role == 'system' }}" + only("user", "assistant"),
    ],
)
def test_a_system_text_with_no_place_opens_the_first_user_turn(prompt, source):
    messages = [said("system", "Rule."), said("assistant", "Hello"), said("user", "Hi"), said("user", "Hm")]
    assert prompt(source, messages) == "[assistant: Hello][user: Rule.\n\nHi][user: Hm]"
    assert prompt(source, messages[:1]) == "[user: Rule.]"


def test_a_system_text_opens_a_turn_that_has_a_picture(prompt):
    source = "{% set messages = messages | rejectattr('role', 'eq', 'system') %}" + TEMPLATES["plain"]
    text = prompt(source, [said("system", "Rule."), said("user", [{"type": "image"}, {"type": "text", "text": "Hi"}])])
    assert text.startswith("<|im_start|>user\nRule.\n\n<|image_pad|>Hi")


def test_system_texts_stay_where_they_are_when_the_template_has_a_place(prompt):
    messages = [said("user", "Hi"), said("system", "Rule.")]
    assert prompt(only("user", "system"), messages) == "[user: Hi][system: Rule.]"


@pytest.mark.parametrize(
    ("source", "param"),
    [
        (only("user", "system"), "messages[1].content"),
        ("{{ messages[-1].content }}", "messages[0].content"),
        ("{% for m in messages %}{{ m.content[:8] }}{% endfor %}", "messages[0].content"),
    ],
)
def test_what_has_no_place_at_all_is_named(prompt, source, param):
    with pytest.raises(InvalidRequest, match="--chat-template") as raised:
        prompt(source, [said("user", "A long question"), said("assistant", "Hello"), said("user", "Hm")])
    assert raised.value.param == param


def test_tools_that_a_template_names_but_does_not_show_are_described(prompt):
    source = "{# <tool_call> #}{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}" + only("user")
    text = prompt(source, [said("user", "Hi")], tools=TOOLS)
    assert "a_forecast" in text and "a_city" in text


@pytest.mark.parametrize("roles", [("user", "assistant", "system"), ("assistant",)])
def test_content_is_a_list_for_the_roles_whose_text_a_template_takes_only_so(prompt, roles):
    source = (
        "{% for m in messages %}[{{ m.content | map(attribute='text') | join if m.role in "
        + repr(roles)
        + " else '' + m.content }}]{% endfor %}"
    )
    messages = [said("system", "Rule."), said("user", "Hi"), said("assistant", "Hello"), said("user", "Hm")]
    assert prompt(source, messages) == "[Rule.][Hi][Hello][Hm]"


@pytest.mark.parametrize("shown", ["'' + arguments", "arguments", "arguments | tojson"])
def test_arguments_come_out_as_json_however_a_template_prints_them(prompt, shown):
    source = TEMPLATES["hermes"].replace("call.function.arguments | tojson", shown.replace("arg", "call.function.arg"))
    assert '"arguments": {"a_city": "Łódź"}}' in prompt(source, [USER, calling("Łódź")], tools=TOOLS)


def test_a_templates_own_refusal_quotes_the_request_as_it_came(prompt):
    with pytest.raises(InvalidRequest, match=r"Not <this>\.$"):
        prompt("{{ raise_exception('Not ' ~ messages[0].content ~ '.') }}", [said("user", "<this>")])


def test_a_variable_that_the_template_does_not_read_is_refused_unless_it_is_a_switch(prompt):
    messages, documents = [said("user", "Hi")], {"documents": ["A fact."]}
    assert "A fact." in prompt("{{ documents[0] }}" + only("user"), messages, variables=documents)
    assert prompt(only("user"), messages, variables={"enable_thinking": False}) == "[user: Hi]"
    with pytest.raises(InvalidRequest, match=r"chat_template_kwargs\.documents"):
        prompt(only("user"), messages, variables=documents)
    with pytest.raises(InvalidRequest, match=r"chat_template_kwargs\.m\b"):  # the name of its loop's variable
        prompt(only("user"), messages, variables={"m": "A fact."})


def calling(*cities, content=""):
    return said("assistant", content, tool_calls=[call(f"call_{city}", city) for city in cities])


def result(city, content=None):
    return said("tool", f"sky_over_{city}" if content is None else content, tool_call_id=f"call_{city}")


USER = said("user", "a_question")
HISTORIES = {
    "a user twice": [USER, said("user", "more")],
    "an assistant twice": [
        USER,
        said("assistant", "an_answer"),
        said("assistant", "an_afterthought"),
        said("user", "so"),
    ],
    "a greeting": [said("system", "a_rule"), said("assistant", "a_greeting"), USER],
    "no user": [said("system", "a_rule")],
    "only calls": [calling("Oslo"), result("Oslo")],
    "an empty answer": [USER, said("assistant", "", reasoning_content="cut"), said("user", "go_on")],
    "an empty result": [USER, calling("Oslo"), result("Oslo", "")],
    "a result without its call": [result("Oslo"), said("assistant", "an_answer"), USER],
    "a call without its result": [USER, calling("Oslo"), said("user", "never_mind")],
    "a user after a result": [USER, calling("Oslo"), result("Oslo"), said("user", "and_then")],
    "a reminder after a result": [USER, calling("Oslo"), result("Oslo"), said("system", "a_reminder")],
    "no ids": [
        USER,
        said("assistant", "", tool_calls=[call("", "Oslo"), call("", "Lima")]),
        said("tool", "rain_falls"),
    ],
    "remarks": [
        *(USER, calling("Oslo", content="first_remark"), result("Oslo"), calling("Lima", content="second_remark")),
        *(result("Lima"), said("assistant", "an_answer"), said("user", "thanks_a_lot")),
    ],
}


@pytest.mark.parametrize("name", [*REAL, *OWN, *MORE])
def test_every_template_takes_the_histories_that_clients_send(prompt, name):
    source = OWN.get(name) or published.template(name)
    for case, messages in HISTORIES.items():
        text = prompt(source, messages, tools=TOOLS)
        assert text.count("a_forecast") == 1, case
        assert all(message["content"] in text for message in messages), case
        assert all(
            each["function"]["arguments"]["a_city"] in text for m in messages for each in m.get("tool_calls", ())
        )


@pytest.mark.parametrize("case", ["remarks", "a user after a result", "no ids", "a user twice"])
def test_mistral_keeps_its_own_marks_for_calls_and_results(prompt, case):
    messages = HISTORIES[case]
    text = prompt(OWN["mistral_listed"], messages, tools=TOOLS)
    answered = re.findall(r'"call_id": "(\w{9})"', text)
    assert len(answered) == sum(message["role"] == "tool" for message in messages)
    assert answered == re.findall(r'"id": "(\w{9})"', text)[: len(answered)]
    assert "[AVAILABLE_TOOLS]" in text


def test_only_a_stray_result_becomes_text(prompt):
    text = prompt(OWN["minimax"], [result("Lima"), USER, calling("Oslo"), result("Oslo")], tools=TOOLS)
    assert "<tool_response>\nsky_over_Lima" in text and "<response>sky_over_Oslo" in text


def screenshot(city):
    return result(city, [{"type": "text", "text": f"map_of_{city}"}, {"type": "image"}])


def test_a_picture_stays_in_a_result_where_the_template_shows_it_there(prompt):
    text = prompt(published.template("qwen3_5_think"), [USER, calling("Oslo"), screenshot("Oslo")], tools=TOOLS)
    assert "map_of_Oslo<|vision_start|><|image_pad|><|vision_end|>\n</tool_response>" in text


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_5_think"])
def test_pictures_keep_the_requests_order_when_their_results_are_sorted(prompt, name):
    messages = [USER, calling("Oslo", "Lima"), screenshot("Lima"), screenshot("Oslo")]
    text = prompt(published.template(name), messages, tools=TOOLS)
    assert re.search(r"Oslo\n\(Picture 2 .*Lima\n\(Picture 1 (.*<\|image_pad\|>){2}", text, re.DOTALL)


@pytest.mark.parametrize("shown", ["message.content", "message.content[0].text"])
def test_a_picture_follows_a_result_that_the_template_cannot_show_it_in(prompt, shown):
    as_text = "{% if message.content is string %}{{ message.content }}"
    source = TEMPLATES["hermes"].replace(as_text, as_text + "{% elif message.role == 'tool' %}{{ " + shown + " }}")
    text = prompt(source, [USER, calling("Oslo"), screenshot("Oslo")], tools=TOOLS)
    assert "follows the results.)<|im_end|>\n<|im_start|>user\n<|image_pad|>" in text


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        *((text, {}) for text in ["", " ", "null", "{", "[]"]),
        ('{"a": "Os', {"a": "Os"}),
        ('{"a": "Os\\ud83e\\udd', {"a": "Os"}),
        ('{"a": true, ', {"a": True}),
        ('{"a": [1, {"b": tr', {"a": [1, {"b": None}]}),
        ('{"a": "}\n"}', {"a": "}\n"}),
        ('"{\\"a\\": 1}"', {"a": 1}),
        *((text, {"arguments": text}) for text in ["Oslo", "[1]", '{"a": 1}{"a": 2}', '{"a": "\\ud83e"}']),
    ],
)
def test_any_arguments_can_be_sent_back(text, arguments):
    assert read_arguments(text) == arguments


def test_arguments_stay_an_object_wherever_they_are_cut():
    text = json.dumps({"a": ['é"\\🦊', -1.5e-10, False, {"b": None}], "c": {}})
    assert all(read_arguments(text[:end]).keys() <= {"a", "c", ""} for end in range(len(text)))


@pytest.mark.parametrize(
    ("answered", "order"),
    [(["b"], "Oslo Lima b"), (["x", "a"], "Oslo a Lima x"), (["b", "a"], "Oslo a Lima b"), (["x"], "Oslo x Lima")],
)
def test_split_calls_keep_their_own_results(answered, order):
    calling = said("assistant", "", tool_calls=[call("a", "Oslo"), call("b", "Lima")])
    results = [said("tool", id, tool_call_id=id) for id in answered]
    turns = FORMATS["llama3_json"].prepare_history([calling, *results])
    words = [turn["content"] or turn["tool_calls"][0]["function"]["arguments"]["a_city"] for turn in turns]
    assert words == order.split()
