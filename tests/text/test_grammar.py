"""Whatever a grammar lets through, the parser and a JSON schema validator accept."""

import json

import jsonschema
import pytest

from quantserve.text.parser import AnswerParser, Thinking
from quantserve.text.tools import FORMATS, granite
from quantserve.text.tools.search import Enforced
from tests.support.grammars import Grammars, allowed, read
from tests.support.schemas import RECORDS, SCHEMAS
from tests.support.tokenizers import END, TEMPLATED

POINT = {"properties": {"x": {"type": "integer"}}, "required": ["x"]}
TOOLS = {f"tool_{index}": schema for index, schema in enumerate(RECORDS)}


@pytest.fixture(scope="module")
def grammars(tokenizer):
    return Grammars(tokenizer)


@pytest.mark.parametrize("schema", SCHEMAS[:-1])
def test_every_walk_validates(grammars, schema):
    start = grammars.compile(schema=schema)
    texts = [text for seed in range(5) if (text := grammars.walk(start, seed))]
    assert texts
    for text in texts:
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("family", [*TEMPLATED, "kimi_k2"])
@pytest.mark.parametrize("name", TOOLS)
def test_every_forced_call_parses_and_validates(grammars, family, name):
    start = grammars.compile(family=family, tools={name: TOOLS[name]}, must_call=True, one_call=True)
    for seed in range(4):
        text = grammars.walk(start, seed)
        parsed = AnswerParser(Thinking.NO, FORMATS[family], TOOLS, enforced=Enforced(TOOLS)).push(text, last=True)
        assert (parsed.content, [call.name for call in parsed.calls]) == ("", [name])
        jsonschema.validate(json.loads(parsed.calls[0].arguments), TOOLS[name])


@pytest.mark.parametrize("family", FORMATS)
def test_what_each_tool_choice_allows(grammars, family):
    good, bad = (FORMATS[family].render("tool_0", {"name": "Al", "age": age, "alive": True}) for age in (3, 99))
    two = FORMATS[family].render_all([("tool_0", {"name": "Al", "age": 3, "alive": True})] * 2)

    def allows(text, **settings):
        return grammars.accepts(grammars.compile(family=family, tools=TOOLS, **settings), text)

    assert allows(good, must_call=True) and allows(two, must_call=True)
    assert not allows("Hello", must_call=True) and not allows(two, must_call=True, one_call=True)
    assert allows("Hello") and allows(good) and not allows(bad)
    assert (
        allows(good, schema=RECORDS[-1]) and allows("{}", schema=RECORDS[-1]) and not allows("Hi", schema=RECORDS[-1])
    )


@pytest.mark.parametrize(
    ("more", "may_add"),
    [({}, False), ({"additionalProperties": True}, True), ({"required": ["b"]}, True), ({"allOf": [{}]}, True)],
)
def test_unlisted_properties_come_only_where_the_schema_may_want_them(grammars, more, may_add):
    schema = {"type": "array", "items": {"type": "object", "properties": {"a": {}}} | more}
    assert grammars.accepts(grammars.compile(schema=schema), '[{"a": 1, "b": 2}]') == may_add


@pytest.mark.parametrize("family", FORMATS)
@pytest.mark.parametrize("point", [{"allOf": [{"$ref": "#/$defs/point"}]}, POINT])
def test_a_parameter_with_no_type_of_its_own_is_enforced(grammars, family, point):
    tools = {"f": {"type": "object", "properties": {"at": point}, "$defs": {"point": POINT}}}
    for x in 1, "one":
        constraint = grammars.compile(family=family, tools=tools, must_call=True)
        assert grammars.accepts(constraint, FORMATS[family].render("f", {"at": {"x": x}})) == (x == 1)


def test_gemmas_arguments_come_in_the_order_that_its_template_writes(grammars):
    schema = {"type": "object", "properties": {"z": {}, "B": {}, "a:b": {}}, "required": ["B"]}
    call = '<|tool_call>call:f{<|"|>a:b<|"|>:1,B:2,z:3}<tool_call|>'
    assert grammars.accepts(grammars.at("gemma4", schema), call)
    assert json.loads(read("gemma4", schema, call)) == {"z": 3, "B": 2, "a:b": 1}


def test_keywords_that_forbid_nothing_are_not_refused(grammars):
    properties = {
        "uniqueItems": {"type": "array", "uniqueItems": False},
        "record": {"oneOf": [{"type": "object", "propertyNames": {"type": "string"}}, {"type": "null"}]},
        "file": {"type": "string", "format": "path"},
    }
    answer = '{"uniqueItems": [1, 1], "record": {"a": 1}, "file": "b"}'
    assert grammars.accepts(grammars.compile(schema={"type": "object", "properties": properties}), answer)


def test_reasoning_is_free_and_the_answer_after_it_is_not(grammars):
    def allows(thinking, text):
        return grammars.accepts(grammars.compile(thinking, {"type": "integer"}), text)

    assert allows(Thinking.MAYBE, "<think>\nany {\n</think>\n\n12") and allows(Thinking.MAYBE, "12")
    assert allows(Thinking.ALREADY, "any</think>\n\n12")
    assert not allows(Thinking.ALREADY, "12") and not allows(Thinking.MAYBE, "<think></think>\n\nno")


@pytest.mark.parametrize("must_call", [True, False])
def test_a_call_may_end_the_thought(grammars, must_call):
    constraint = grammars.compile(Thinking.ALREADY, tools={"f": POINT}, must_call=must_call)
    assert grammars.accepts(constraint, "Hm.\n" + FORMATS["hermes"].render("f", {"x": 1}))
    assert grammars.accepts(constraint, "Hm.") != must_call


def test_a_thought_that_is_marked_in_words_never_comes_before_json(grammars):
    for schema, is_allowed in (None, True), ({}, False):
        constraint = grammars.compile(Thinking.MAYBE, schema, thought_format=granite.WORDED_THOUGHT)
        assert grammars.accepts(constraint, "Here is my thought process: Here is my response:\n1") == is_allowed


def test_rolling_back_restores_the_mask_even_past_the_end(grammars):
    constraint = grammars.compile(schema={"enum": [1, 2]})
    first = allowed(constraint)
    for token in (first[0], grammars.tokenizer.special[END]):
        constraint.advance(token)
    constraint.allowed()
    constraint.rollback(2)
    assert allowed(constraint) == first
