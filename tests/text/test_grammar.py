"""Whatever a grammar lets through, the parser and a JSON schema validator accept."""

import json
import random

import jsonschema
import pytest

from quantserve.errors import InvalidRequest
from quantserve.text.grammar import GrammarCompiler, answer_grammar
from quantserve.text.parser import AnswerParser, Thinking
from quantserve.text.stream import TextStream
from quantserve.text.tools import FORMATS
from tests.support.schemas import RECORDS, SCHEMAS
from tests.support.tokenizers import END

VOCABULARY = 400
POINT = {"properties": {"x": {"type": "integer"}}, "required": ["x"]}
TOOLS = {f"tool_{index}": schema for index, schema in enumerate(RECORDS)}


@pytest.fixture(scope="module")
def compile_(tokenizer):
    compiler = GrammarCompiler(tokenizer, VOCABULARY, tokenizer.end_ids)

    def compile_(thinking=Thinking.NO, schema=None, family="hermes", tools=None, must_call=False, one_call=False):
        grammar = answer_grammar(thinking, schema, FORMATS[family], tools or {}, must_call=must_call, one_call=one_call)
        return compiler.compile(grammar, "response_format")

    return compile_


def allowed(constraint):
    mask = int.from_bytes(constraint.allowed(), "little")
    return [token for token in range(VOCABULARY) if mask >> token & 1]


def wander(tokenizer, constraint, seed):
    """The text of a random walk, or None if it did not end."""
    chance, stream, text = random.Random(seed), TextStream(tokenizer, tokenizer.encode("a")), ""
    for _ in range(400):
        token = chance.choice(allowed(constraint))
        constraint.advance(token)
        if token in tokenizer.end_ids:
            return text + stream.finish()
        text += stream.push(token)
    return None


def accepts(tokenizer, constraint, text):
    by_bytes = {tokenizer.token_bytes(token): token for token in range(260)}
    try:
        for token in [*(by_bytes[bytes([byte])] for byte in text.encode()), tokenizer.special[END]]:
            constraint.advance(token)
    except InvalidRequest:
        return False
    return True


@pytest.mark.parametrize("schema", SCHEMAS[:-1])
def test_every_walk_validates(tokenizer, compile_, schema):
    start = compile_(schema=schema)
    texts = [text for seed in range(5) if (text := wander(tokenizer, start.copy(), seed))]
    assert texts
    for text in texts:
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("family", FORMATS)
@pytest.mark.parametrize("name", TOOLS)
def test_every_forced_call_parses_and_validates(tokenizer, compile_, family, name):
    start = compile_(family=family, tools={name: TOOLS[name]}, must_call=True, one_call=True)
    for seed in range(4):
        text = wander(tokenizer, start.copy(), seed)
        parsed = AnswerParser(Thinking.NO, FORMATS[family], TOOLS).push(text, last=True)
        assert (parsed.content, [call.name for call in parsed.calls]) == ("", [name])
        jsonschema.validate(json.loads(parsed.calls[0].arguments), TOOLS[name])


@pytest.mark.parametrize("family", FORMATS)
def test_what_each_tool_choice_allows(tokenizer, compile_, family):
    good, bad = (FORMATS[family].render("tool_0", {"name": "Al", "age": age, "alive": True}) for age in (3, 99))

    def allows(text, **settings):
        return accepts(tokenizer, compile_(family=family, tools=TOOLS, **settings), text)

    assert allows(good, must_call=True) and allows(f"{good}\n{good}", must_call=True)
    assert not allows("Hello", must_call=True) and not allows(f"{good}\n{good}", must_call=True, one_call=True)
    assert allows("Hello") and allows(good) and not allows(bad)
    assert (
        allows(good, schema=RECORDS[-1]) and allows("{}", schema=RECORDS[-1]) and not allows("Hi", schema=RECORDS[-1])
    )


@pytest.mark.parametrize(
    ("more", "may_add"),
    [({}, False), ({"additionalProperties": True}, True), ({"required": ["b"]}, True), ({"allOf": [{}]}, True)],
)
def test_unlisted_properties_come_only_where_the_schema_may_want_them(tokenizer, compile_, more, may_add):
    schema = {"type": "array", "items": {"type": "object", "properties": {"a": {}}} | more}
    assert accepts(tokenizer, compile_(schema=schema), '[{"a": 1, "b": 2}]') == may_add


@pytest.mark.parametrize("family", FORMATS)
@pytest.mark.parametrize("point", [{"allOf": [{"$ref": "#/$defs/point"}]}, POINT])
def test_a_parameter_with_no_type_of_its_own_is_enforced(tokenizer, compile_, family, point):
    tools = {"f": {"type": "object", "properties": {"at": point}, "$defs": {"point": POINT}}}
    for x in 1, "one":
        constraint = compile_(family=family, tools=tools, must_call=True)
        assert accepts(tokenizer, constraint, FORMATS[family].render("f", {"at": {"x": x}})) == (x == 1)


def test_a_schema_that_fails_midway_is_the_requests_fault(tokenizer, compile_):
    endless = {"properties": {"a": {"$ref": "#/$defs/a"}}, "required": ["a"], "$defs": {"a": {"$ref": "#/$defs/a"}}}
    with pytest.raises(InvalidRequest, match="no answer can satisfy it"):
        wander(tokenizer, compile_(schema={"type": "object", **endless}), 0)


def test_keywords_that_forbid_nothing_are_not_refused(tokenizer, compile_):
    properties = {
        "uniqueItems": {"type": "array", "uniqueItems": False},
        "record": {"oneOf": [{"type": "object", "propertyNames": {"type": "string"}}, {"type": "null"}]},
        "file": {"type": "string", "format": "path"},
    }
    answer = '{"uniqueItems": [1, 1], "record": {"a": 1}, "file": "b"}'
    assert accepts(tokenizer, compile_(schema={"type": "object", "properties": properties}), answer)


def test_reasoning_is_free_and_the_answer_after_it_is_not(tokenizer, compile_):
    def allows(thinking, text):
        return accepts(tokenizer, compile_(thinking, {"type": "integer"}), text)

    assert allows(Thinking.MAYBE, "<think>\nany {\n</think>\n\n12") and allows(Thinking.MAYBE, "12")
    assert allows(Thinking.ALREADY, "any</think>\n\n12")
    assert not allows(Thinking.ALREADY, "12") and not allows(Thinking.MAYBE, "<think></think>\n\nno")


def test_rolling_back_restores_the_mask_even_past_the_end(tokenizer, compile_):
    constraint = compile_(schema={"enum": [1, 2]})
    first = allowed(constraint)
    for token in (first[0], tokenizer.special[END]):
        constraint.advance(token)
    constraint.allowed()
    constraint.rollback(2)
    assert allowed(constraint) == first


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "wrong"}, "wrong"),
        ({"$ref": "#/no"}, "/no"),
        ({"type": "string", "pattern": "^(?!a)"}, "look-around"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(compile_, schema, cause):
    with pytest.raises(InvalidRequest, match=cause):
        compile_(schema=schema)
