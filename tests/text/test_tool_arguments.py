"""A tool gets the arguments that the model wrote, and a strict tool only those that its schema admits."""

import json

import jsonschema
import pytest

from quantserve.errors import InvalidRequest
from quantserve.text.parser import AnswerParser, Thinking
from quantserve.text.tools import FORMATS
from quantserve.text.tools.search import Enforced
from tests.support.grammars import holding, read, small_grammars
from tests.support.tokenizers import TEMPLATED

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
OPTIONAL = {"type": ["string", "null"]}
STRICT = {"type": "object", "properties": {"x": {"const": 1}}, "required": ["x"], "additionalProperties": False}
ANY_ARGUMENTS = {"type": "object", "additionalProperties": True}


@pytest.fixture(scope="module")
def grammars(tmp_path_factory):
    return small_grammars(tmp_path_factory.mktemp("tokenizer"))


def bare_call(text):
    return f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        *((OPTIONAL, text, json.dumps(text)) for text in ["48.85, 2.35", "(1, 2)", "{1}", "...", "b'a'", "12", "True"]),
        *((OPTIONAL, text, json.dumps(text)) for text in [" null", "null\n", '"a"', "\n a \n", "[1]", ""]),
        (OPTIONAL, "null", "null"),
        (OPTIONAL, "None", "null"),
        (STRING, "None", '"None"'),
        ({"enum": ["None", None]}, "None", '"None"'),
        ({"enum": ["1", 2]}, "1", '"1"'),
        ({"enum": ["1", 2]}, "2", "2"),
        ({"type": "boolean"}, "True", "true"),
        *(({"type": ["string", "integer"]}, text, f'"{text}"') for text in ["007", "1_000", "0x10", "+1", "1.0", " 1"]),
        ({"anyOf": [STRING, INTEGER | {"minimum": 10}]}, "5", '"5"'),
        ({"anyOf": [STRING, INTEGER | {"minimum": 10}]}, "15", "15"),
        ({"anyOf": [STRING, {"type": "array", "items": INTEGER}]}, '["a"]', '"[\\"a\\"]"'),
        ({"allOf": [{"type": ["string", "integer"]}, STRING]}, "1", '"1"'),
        ({"type": "string", "anyOf": [{"minLength": 1}, {"format": "date"}]}, "1", '"1"'),
        ({"$ref": "#/$defs/a~1b", "$defs": {"a/b": STRING}}, "1", '"1"'),
        ({"enum": [str(number) for number in range(1000)]}, "999", '"999"'),
        (INTEGER, " 123456789012345678901234567890 ", "123456789012345678901234567890"),
        *(({"type": "number"}, text, text) for text in ["0.1234567890123456789012", "1e400", "1.10"]),
        ({"type": "number"}, "-.5", "-0.5"),
        ({"type": "array"}, "[+1, +.5, 1e+5, '.5']", '[1, 0.5, 1e+5, ".5"]'),
        (INTEGER, "1+1", '"1+1"'),
        (STRING | {"$ref": "other.json"}, "12", '"12"'),
        ({"type": "number"}, "NaN", '"NaN"'),
        ({"type": "object"}, '{"a": 1, "a": 2}', '{"a": 1, "a": 2}'),
        ({"type": "object"}, "{'a': (True, 'None'), 'b': 1.10,}", '{"a": [true, "None"], "b": 1.10}'),
        ({"type": "array"}, "48.85, 2.35", "[48.85, 2.35]"),
        ({"type": "array"}, r"['\d\n']", r'["\\d\n"]'),
        (INTEGER, "1, 2", '"1, 2"'),
        ({}, "48.85, 2.35", '"48.85, 2.35"'),
        ({}, '{"a": 1}', '{"a": 1}'),
        ({"type": "wrong"}, "12", "12"),
        ({"type": "array", "uniqueItems": True}, "[1]", "[1]"),
    ],
)
def test_the_schema_decides_a_bare_arguments_type(schema, text, expected):
    assert read("qwen3_coder", holding(schema), bare_call(text), is_enforced=False) == f'{{"x": {expected}}}'


@pytest.mark.parametrize(
    "parameters",
    [
        {"additionalProperties": STRING},
        {"patternProperties": {"^x": STRING}},
        {"$ref": "#/$defs/a", "$defs": {"a": {"properties": {"x": STRING}}}},
        {"allOf": [{"properties": {"y": INTEGER}}, {"properties": {"x": STRING}}]},
        {"type": "dict", "properties": {"x": STRING}},
    ],
)
def test_a_parameters_type_is_found_wherever_it_is_stated(parameters):
    assert read("qwen3_coder", parameters, bare_call("12")) == '{"x": "12"}'


@pytest.mark.parametrize("family", ["hermes", "llama3_json"])
@pytest.mark.parametrize("quote", [str, json.dumps])
def test_json_arguments_are_passed_on_as_written_in_any_order(family, quote):
    arguments = '{"a": 0.1234567890123456789012, "b":1e400, "b": "é"}'
    text = f'{FORMATS[family].opener}{{ "arguments" : {quote(arguments)}, "name": "f" }}'
    assert read(family, {}, text) == arguments


@pytest.mark.parametrize("family", FORMATS)
def test_parameters_that_are_no_object_are_refused(grammars, family):
    with pytest.raises(InvalidRequest, match=r'of the tool f .*"type": "object"'):
        grammars.at(family, {"type": "array"})


@pytest.mark.parametrize(
    ("parameters", "cause"), [({"properties": {"a>b": STRING}}, "a>b"), (holding({"const": "</parameter>"}), "const")]
)
def test_what_a_tag_cannot_hold_is_refused(grammars, parameters, cause):
    with pytest.raises(InvalidRequest, match=cause):
        grammars.at("qwen3_coder", parameters)


def wrong_calls(family):
    """Ways to write a call of `f` that the parser reads, and that break its schema."""
    call = FORMATS[family].render("f", {"x": 2})
    opener = FORMATS[family].opener
    bare = '{"name": "f", "arguments": {"x": 2}}'
    loose = [call.removeprefix(opener), f"```json\n{bare}\n```", f"<tool_call>[{bare}]", f"<tools>{bare}</tools>"]
    return [
        call,
        call.replace("\n", ""),
        f'{opener}{{"name": "f"}}',
        f'{opener} {{"parameters": {{}}, "name": "f"}}',
        *loose,
    ]


def parse(family, text, thinking, schema):
    enforced = Enforced({"f": STRICT, "g": ANY_ARGUMENTS}, answer=schema is not None)
    parser = AnswerParser(thinking, FORMATS[family], {"f": STRICT, "g": holding(STRING)}, enforced=enforced)
    return parser.push(text, last=True)


@pytest.mark.parametrize(
    ("family", "schema"),
    [
        *((family, None) for family in [*TEMPLATED, "gemma4"]),
        *((family, {}) for family in ("qwen3_coder", "mistral", "llama3_json")),
    ],
)
def test_no_call_of_a_strict_tool_gets_past_the_grammar(grammars, family, schema):
    right = FORMATS[family].render("f", {"x": 1})
    texts = []
    for wrong in wrong_calls(family):
        closed = f"</arg_value></parameter></function></tool_call>{wrong}"
        if family == "gemma4":
            closed = f'<|"|>}}<tool_call|>{wrong}'
        left_open = f"\n</function>\n</tool_call>\n</invoke>\n{wrong}"
        answers = [wrong, f" {wrong}", f"Hi {wrong}", f"{right}\n{wrong}", f"{right};{wrong}", json.dumps([wrong])]
        answers += [
            FORMATS[family].render("g", {"x": value}) for value in (closed, [closed], left_open, f"</think>{wrong}")
        ]
        texts += [before + answer for before in ("", "<think>a</think>\n\n", " <think></think>") for answer in answers]
        texts += [f"<think>{answer}" for answer in answers]
    texts += [right, f"<think>{wrong}</think>\n\n{right}"]
    calls = 0
    for thinking in Thinking:
        constraint = grammars.compile(thinking, schema, family, {"f": STRICT, "g": ANY_ARGUMENTS})
        walked = [grammars.walk(constraint, seed, [*texts, *["</think>"] * 50]) for seed in range(3)]
        for text in [*(text for text in texts if grammars.accepts(constraint, text)), *filter(None, walked)]:
            for call in parse(family, text, thinking, schema).calls:
                if call.name == "f":
                    jsonschema.validate(json.loads(call.arguments), STRICT)
                    calls += 1
    assert calls >= 3


@pytest.mark.parametrize("family", FORMATS)
@pytest.mark.parametrize(
    "answer", [{"city": "Oslo"}, {"name": "f"}, {"name": "f", "parameters": {"x": 2}}, {"a": "<tool_call><function=f>"}]
)
def test_a_json_answer_beside_tools_stays_an_answer(grammars, family, answer):
    text = json.dumps(answer)
    assert grammars.accepts(grammars.compile(schema={"type": "object"}, family=family, tools={"f": STRICT}), text)
    parsed = parse(family, text, Thinking.NO, {"type": "object"})
    assert (parsed.content, parsed.calls) == (text, [])
