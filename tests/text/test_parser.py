import json
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantserve.api import options
from quantserve.text.parser import AnswerParser, Thinking
from quantserve.text.sandbox import SandboxedTemplate
from quantserve.text.tools import FORMATS, REASONING_PARSERS, TOOL_PARSERS, choose_format
from quantserve.text.tools.prompt import calls_as_text, results_as_text, with_tools_described
from tests.support.tokenizers import END, TEMPLATED, TEMPLATES

seeded = settings(derandomize=True, deadline=None, max_examples=100)
PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "ratio": {"anyOf": [{"type": "number"}, {"type": "null"}]},
    "code": {"$ref": "#/$defs/code"},
    "rows": {"type": "array"},
}
TOOLS = {"f": {"properties": PROPERTIES, "$defs": {"code": {"enum": ["1", "true"]}}}, "g": {}}
STRINGS = st.lists(st.sampled_from(['"', "\\", "}", "{", "\n", " ", "é🦊", "12", "null", "</tool_call>", "<"])).map(
    "".join
)
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "text": STRINGS,
        "count": st.integers(),
        "flag": st.booleans(),
        "ratio": st.none() | st.floats(allow_nan=False, allow_infinity=False),
        "code": st.sampled_from(["1", "true"]),
        "rows": st.lists(st.dictionaries(STRINGS, STRINGS, max_size=2), max_size=2),
    },
)
FRAGMENTS = [
    *(
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "<",
        "<tool",
        "\n",
        " ",
        "Hi",
        ";",
        "{",
        "}",
        '"',
        "\\",
        "1",
    ),
    *('{"name": "f", "arguments": {', '{"name": "g"}', '{"parameters": {}, "name": "f"}', '{"name": "other"}'),
    *("<tool_call>\n<function=f>\n", "<parameter=text>\n", "<parameter=count>", "\n</parameter>\n", "</function>"),
    *("[TOOL_CALLS]", "<|tool_call|>", "[", "]", ",", "f[ARGS]{", "```", "```json\n", "'text': ", "True", "<tools>"),
    *("<tool_call>f", "<arg_key>text</arg_key>", "<arg_value>", "</arg_value>", "<function=g>"),
    *("<minimax:tool_call>", '<invoke name="f">', '<parameter name="rows">', "</invoke>", "</minimax:tool_call>"),
]


def parse(pieces, family, thinking=Thinking.MAYBE):
    parser = AnswerParser(thinking, FORMATS[family], TOOLS)
    reasoning, content, calls = "", "", []
    for parsed in [*map(parser.push, pieces), parser.push("", last=True)]:
        reasoning, content = reasoning + parsed.reasoning, content + parsed.content
        for piece in parsed.calls:
            calls += [[piece.name, ""]] if piece.name else []
            calls[piece.index][1] += piece.arguments
    return reasoning, content, calls


@pytest.mark.parametrize("family", TEMPLATED)
@seeded
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14), st.sampled_from(Thinking), st.integers(2, 9))
def test_the_cut_into_tokens_changes_nothing(family, fragments, thinking, width):
    text = "".join(fragments)
    whole = parse([text], family, thinking)
    for pieces in (fragments, text, [text[start : start + width] for start in range(0, len(text), width)]):
        assert parse(pieces, family, thinking) == whole
    if thinking is Thinking.NO and not whole[2]:
        assert whole[1] == text


@pytest.mark.parametrize("family", ["gemma4", "kimi_k2", "deepseek_v3"])
def test_the_cut_changes_nothing_in_a_damaged_call(family):
    chance = random.Random(0)
    call = FORMATS[family].render_all([("f", {"text": "a", "rows": [1, {"b": None}]}), ("g", {})])
    pieces = re.findall(r"<[^<>]+>|\w+|.|\n", call)
    for _ in range(40):
        text = "".join(piece for piece in pieces if chance.random() < 0.9)
        assert parse(text, family) == parse([text], family), text


@pytest.mark.parametrize("family", TEMPLATED)
def test_calls_round_trip_through_the_familys_template(family):
    template = SandboxedTemplate(TEMPLATES[family])
    assert choose_format("auto", TEMPLATES[family]) == (FORMATS[family], True)

    @settings(seeded, max_examples=50)
    @given(st.lists(ARGUMENTS, min_size=1, max_size=2))
    def round_trips(calls):
        tool_calls = [{"function": {"name": "f", "arguments": arguments}} for arguments in calls]
        turn = template.render({"messages": [{"role": "assistant", "content": "", "tool_calls": tool_calls}]})
        ours = FORMATS[family].render_all([("f", arguments) for arguments in calls])
        for text in (turn.split("assistant\n", 1)[1].split(END)[0], ours):
            _, content, parsed = parse(text, family)
            assert (content, [json.loads(arguments) for _, arguments in parsed]) == ("", calls)

    round_trips()


@pytest.mark.parametrize("family", FORMATS)
def test_arguments_are_passed_on_before_the_call_ends(family):
    text = FORMATS[family].render("f", {"text": "a long text"})
    parsed = AnswerParser(Thinking.NO, FORMATS[family], TOOLS).push(text[: text.index(" text")])
    assert (parsed.calls[0].name, parsed.calls[0].arguments) == ("f", '{"text": "a long')


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("assistant\n", "<think>\nwhy\n</think>\n\nbecause", ("why", "because")),
        ("assistant\n", " no <think> here", ("", " no <think> here")),
        ("assistant\n<think>\n", "why\n</think>\n\nbecause", ("why", "because")),
        ("assistant\n<think>\n", "cut sho", ("cut sho", "")),
        ("<think>\n\n</think>\n\n", "<think>", ("", "<think>")),
    ],
)
def test_reasoning_is_told_from_the_answer(prompt, text, expected):
    assert parse(text, "hermes", Thinking.after(prompt))[:2] == expected


def test_values_that_are_printed_as_python_become_json():
    text = "<tool_call>\n<function=f>\n<parameter=rows>\n[{'a': None}]\n</parameter>\n</function>\n</tool_call>"
    assert parse(text, "qwen3_coder")[2] == [["f", '{"rows": [{"a": null}]}']]


@pytest.mark.parametrize(("ending", "arguments"), [("</function>", "{}"), ("</tool_call>", "{}"), ("<param", "{")])
def test_either_closing_tag_ends_a_call(ending, arguments):
    assert parse(f"<tool_call>\n<function=f>\n{ending}", "qwen3_coder")[2] == [["f", arguments]]


def test_json_that_names_no_tool_is_content():
    text = '{"name": "Ada", "parameters": {}}'
    assert parse(text, "llama3_json") == ("", text, [])


def test_a_template_without_tools_gets_them_as_text():
    tool_format, is_native = choose_format("auto", TEMPLATES["plain"])
    call = {"function": {"name": "f", "arguments": {"count": 1}}}
    messages = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": "", "tool_calls": [call, call]},
        {"role": "tool", "content": "one"},
        {"role": "tool", "content": "two"},
    ]
    described = with_tools_described(messages, [{"function": {"name": "f"}}], tool_format)
    system, _, calling, results = results_as_text(calls_as_text(tool_format, described))
    assert not is_native and '{"name": "f"}' in system["content"]
    assert parse(calling["content"], "hermes")[2] == [["f", '{"count": 1}']] * 2
    assert results["role"] == "user" and "one" in results["content"] and "two" in results["content"]


@pytest.mark.parametrize(
    ("flag", "family", "chosen"),
    [
        ("hermes", "hermes", "hermes"),
        ("hermes", "qwen3_coder", "hermes"),
        ("qwen3_xml", "qwen3_coder", "qwen3_coder"),
        ("llama3_json", "hermes", "llama3_json"),
        ("glm45", "glm47", "glm47"),
        ("glm47", "glm45", "glm45"),
        ("mistral", "mistral_v11", "mistral_v11"),
        ("mistral", "plain", "mistral"),
    ],
)
def test_a_template_presents_tools_only_in_the_format_that_is_parsed(flag, family, chosen):
    assert choose_format(flag, TEMPLATES[family]) == (FORMATS[chosen], chosen == family)


def test_the_flags_take_every_parsers_name():
    assert (tuple(TOOL_PARSERS), tuple(REASONING_PARSERS)) == (options.TOOL_PARSERS, options.REASONING_PARSERS)
