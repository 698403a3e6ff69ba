"""Whatever a template passes over reaches the model in another place, or is refused by name."""

import pytest

from quantserve.errors import InvalidRequest
from quantserve.text.template import ChatTemplate
from quantserve.text.tokenizer import load_tokenizer
from tests.support import published
from tests.support.tokenizers import TEMPLATES, save_tokenizer

REAL = sorted({name for names in published.TEMPLATES_OF.values() for name in names})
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

    def prompt(source, messages, **more):
        return tokenizer.decode(ChatTemplate(tokenizer, source).encode(messages, **more), skip_special_tokens=False)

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
