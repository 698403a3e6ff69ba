"""A schema is enforced exactly, in an answer and in each format's calls, or it is refused before the first token."""

import datetime
import decimal
import enum
import ipaddress
import json
import math
import random
import uuid
from fractions import Fraction
from typing import Annotated, Literal

import jsonschema
import openai
import pydantic
import pytest

from quantserve.errors import InvalidRequest
from quantserve.text import grammar
from quantserve.text.schema import regexes
from tests.support.grammars import PLACES, allowed, holding, read, small_grammars, write
from tests.support.random_schemas import KEYS, WORDS, random_parameters

TWO_SYNTAXES = ["response_format", "qwen3_coder"]  # the other formats write arguments as an answer is written
INTEGER, STRING, NULL = {"type": "integer"}, {"type": "string"}, {"type": "null"}


@pytest.fixture(scope="module")
def grammars(tmp_path_factory):
    return small_grammars(tmp_path_factory.mktemp("tokenizer"))


def validator(schema):
    kind = jsonschema.validators.validator_for(schema)
    return kind(schema, format_checker=jsonschema.FormatChecker())


def walks(grammars, place, schema, count):
    constraint = grammars.at(place, schema)
    texts = [grammars.walk(constraint, seed, [*WORDS, *KEYS, "9" * 20, "0" * 20]) for seed in range(count)]
    return [read(place, schema, text) for text in texts if text is not None]


def comes_through(grammars, place, schema, constraint, value):
    """Whether a model can give this value, and the client then gets it."""
    text = write(place, value)
    return grammars.accepts(constraint, text) and repr(json.loads(read(place, schema, text))) == repr(value)


@pytest.mark.parametrize("place", PLACES)
def test_every_walk_through_a_random_schema_validates(grammars, place):
    first = 1000 * PLACES.index(place)
    is_own_syntax = place in (*TWO_SYNTAXES, "glm47")  # whose tags no line break sets off
    checked = 0
    for seed in range(first, first + (120 if is_own_syntax else 30)):
        schema = random_parameters(seed)
        try:
            grammars.at(place, schema)
        except InvalidRequest:
            continue
        for answer in walks(grammars, place, schema, 2):  # from here on, nothing may fail
            validator(schema).validate(json.loads(answer))
            checked += 1
    assert checked >= (100 if is_own_syntax else 20)


def objects(count, **more):
    return {"type": "object", "properties": {f"p{index}": INTEGER for index in range(count)}, **more}


def tagged(tag):
    return {"type": "object", "properties": {"tag": {"const": tag}, "n": INTEGER}, "required": ["tag"]}


def integers(low, high):
    return {"type": "integer", "minimum": low, "maximum": high}, [low - 1, low, low + 1, 0, high - 1, high, high + 1]


# Each schema, and values on both sides of it. jsonschema says which side.
EXACT = {
    "long constant": ({"enum": [1234567890123456789, 10**40]}, [1234567890123456789, 1234567890123456768, 10**40]),
    "int64": integers(-(2**63), 2**63 - 1),
    "uint64": integers(0, 2**64 - 1),
    "safe integer": integers(1 - 2**53, 2**53 - 1),
    "double": ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 5e-324}, [-1.5e300, 0, 1e-9, 1]),
    "open range": ({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}, [0, 1e-07, 0.5, 1, 1.0]),
    "large multiple": ({"type": "integer", "multipleOf": 1000, "minimum": 2**63}, [10**30, 10**30 + 10, 1000]),
    "odd multiple": ({"type": "integer", "multipleOf": 7, "maximum": 2**63 - 1}, [-14, 7 * 10**17, 15, 7 * 10**19]),
    "quarter": ({"type": "number", "multipleOf": 0.25}, [1, 1.5, -1.75, 1.3]),
    "few multiples": ({"type": "number", "multipleOf": 1.5, "minimum": 0, "maximum": 9}, [3, 3.0, 4.5, 4.0]),
    "zod's two patterns": (
        {"type": "string", "format": "ends_with", "allOf": [{"pattern": "^a"}, {"pattern": "b$"}]},
        ["a b", "a"],
    ),
    "all characters": ({"type": "string", "pattern": r"^[\s\S]+$"}, ["a\n\x85\ufeff", ""]),
    "long string": ({"type": "string", "maxLength": 100_000}, ["", "a <b> é\n", 1]),
    "long pattern": ({"type": "string", "maxLength": 2**31 - 1, "pattern": "b$"}, ["a\nb", "ba"]),
    "anchors": ({"type": "string", "pattern": "^a|b$"}, ["ax", "xb", "xa", "bx"]),
    "group at the end": ({"type": "string", "pattern": "^a(/|$)"}, ["a", "a/b", "ab"]),
    "any character": ({"type": "string", "pattern": r"^[\w\W]{2}[\s\S]$"}, ["é \n", "ab"]),
    "look-ahead": ({"type": "string", "pattern": r"^(?!\.)(?=.*\d)[a-z0-9.]+$"}, ["a.1", ".a1", "ab"]),
    "date": ({"type": "string", "format": "date"}, ["2024-02-29", "2023-02-29", "1900-02-29", "0000-01-01", "Tuesday"]),
    "enum's siblings": ({"type": "string", "enum": ["a", "long", 1], "maxLength": 2}, ["a", "long", 1]),
    "$ref's siblings": ({"$ref": "#/$defs/n", "maximum": 5, "$defs": {"n": INTEGER}}, [5, 6, "a"]),
    "anyOf's siblings": ({"anyOf": [STRING, NULL], "minLength": 10}, [None, "short", "long enough"]),
    "allOf": ({"allOf": [STRING, {"minLength": 2}, {"pattern": "^a"}]}, ["ab", "a", "bb"]),
    "oneOf of constants": ({"oneOf": [{"enum": [1, 2]}, {"enum": [2, 3]}, {"const": 4}]}, [1, 2, 3, 4]),
    "oneOf of references": (
        {"oneOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}], "$defs": {"a": tagged("a"), "b": tagged("b")}},
        [{"tag": "a"}, {"tag": "b", "n": 1}, {"tag": "c"}],
    ),
    "short string or array": (
        {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "array", "items": INTEGER}]},
        ["abcd", "abcde", [1, 2, 3, 4], ["a", "b"]],
    ),
    "closing tag in an array": ({"type": "array"}, [["</parameter>", '\\"</parameter>'], 1]),
    "many optional": (objects(600, additionalProperties=False), [{}, {"p0": 1, "p599": 2}, {"p600": 1}]),
    "many items": ({"type": "array", "items": INTEGER, "maxItems": 10**9}, [[], [1] * 300, [None]]),
    "counted items": ({"type": "array", "minItems": 37, "maxItems": 42}, [[1] * size for size in range(35, 45)]),
    "large enum": ({"enum": [f"v{index}" for index in range(5000)]}, ["v0", "v4999", "v5000"]),
    "deep": (
        json.loads('{"type": "array", "items": ' * 60 + "false" + "}" * 60),
        [json.loads("[" * 60 + "]" * 60), [1]],
    ),
    "x-guidance": ({"type": "array", "items": INTEGER, "x-guidance": {"item_separator": ";"}}, [[1, 2], ["a"]]),
    "impossible branch": (
        {"anyOf": [{"$ref": "#/$defs/never"}, NULL], "$defs": {"never": {"type": "integer", "enum": ["a"]}}},
        [None, "a", 1],
    ),
    "tuple": ({"type": "array", "prefixItems": [INTEGER, STRING], "items": False}, [[1, "a"], [1, "a", 2]]),
    "optional of old zod": ({"anyOf": [{"not": {}}, INTEGER]}, [1, "a"]),
}
SUBSETS = [{f"p{index}": 1 for index in range(5) if bits >> index & 1} for bits in range(32)]
EXACT_OBJECTS = {
    "counted": (objects(5, minProperties=2, maxProperties=3, required=["p3"], additionalProperties=False), SUBSETS),
    "at least": (objects(5, minProperties=3, additionalProperties=False), SUBSETS),
    "counted and open": (objects(3, minProperties=1, maxProperties=2, additionalProperties=True), SUBSETS),
    "dependent": (objects(5, dependentRequired={"p0": ["p4"], "p2": ["p1"]}), SUBSETS),
    "exactly one": (objects(5, oneOf=[{"required": ["p0"]}, {"required": ["p1"]}]), SUBSETS),
    "several options at once": (
        objects(1, anyOf=[{"properties": {"p1": INTEGER}}, {"properties": {"p2": INTEGER}}]),
        [{"p0": 1, "p1": 1, "p2": 1}, {"p0": "a"}],
    ),
    "tags with a default": (
        {"oneOf": [tagged(tag) | {"required": keys} for tag, keys in (("a", ["n"]), ("b", ["n"]), ("c", []))]},
        [{"tag": "a", "n": 1}, {"tag": "b", "n": 1}, {"tag": "c", "n": 1}, {"tag": "c"}, {"n": 1}],
    ),
    "not both": (objects(5) | {"not": {"required": ["p0", "p1"]}}, SUBSETS),
    "patterns": (
        {"patternProperties": {"^a": INTEGER, "b$": {"minimum": 5}}, "additionalProperties": STRING},
        [{"a": 1}, {"a": "x"}, {"ab": 1}, {"ab": 5}, {"c": "1"}, {"c": None}],
    ),
    "names": ({"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": INTEGER}, [{"a": 1}, {"c": 1}]),
    "reference": ({"$ref": "#/$defs/a", "$defs": {"a": tagged("1")}}, [{"tag": "1", "n": 1}, {"n": 1}]),
    "constant": ({"const": {"a": "1", "b": 1}}, [{"a": "1", "b": 1}, {"a": "1"}]),
    "types that hang on a later tag": (
        {
            "anyOf": [
                {"properties": {"n": kind, "tag": {"const": tag}}} for kind, tag in ((INTEGER, "i"), (STRING, "s"))
            ]
        },
        [{"n": 1, "tag": "i"}, {"n": "1", "tag": "s"}, {"n": "a", "tag": "i"}],
    ),
}
CASES = {name: (holding(schema), [{"x": each} for each in values]) for name, (schema, values) in EXACT.items()}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", [*CASES, *EXACT_OBJECTS])
def test_a_value_comes_through_if_and_only_if_it_is_valid(grammars, place, name):
    schema, values = (CASES | EXACT_OBJECTS)[name]
    constraint = grammars.at(place, schema)
    for value in values:
        if validator(schema).is_valid(value):
            text = write(place, value)
            assert grammars.accepts(constraint, text), value
            assert json.loads(read(place, schema, text)) == value
        else:
            assert not comes_through(grammars, place, schema, constraint, value), value


def test_a_range_holds_to_the_last_digit_and_after_rounding(grammars):
    chance = random.Random(0)
    for _ in range(40):
        scale = chance.choice([1, 10, 1000, 10**20])
        low, high = sorted(chance.randint(-(10 ** chance.randint(1, 21)), 10 ** chance.randint(1, 21)) for _ in "lh")
        bounds = [low, high] if scale == 1 else [low / scale, high / scale]
        names = [chance.choice(["minimum", "exclusiveMinimum"]), chance.choice(["maximum", "exclusiveMaximum"])]
        schema = {"type": "number", **dict(zip(names, bounds, strict=True))}
        constraint = grammars.compile(schema=schema)
        for bound in bounds:
            near = [math.nextafter(bound, direction) for direction in (-math.inf, math.inf)]
            for number in [bound, *near, bound / 2, math.floor(bound) - 1, math.ceil(bound) + 1]:
                text = format(decimal.Decimal(repr(number)), "f")
                is_valid = validator(schema).is_valid(json.loads(text))
                if abs(number) < 2**53 or isinstance(number + bound, int):
                    assert grammars.accepts(constraint, text) == is_valid, (schema, text)
                assert is_valid or not grammars.accepts(constraint, text), (schema, text)
    below_one = grammars.compile(schema={"type": "number", "exclusiveMaximum": 1})
    assert not grammars.accepts(below_one, "0." + "9" * 20)


@pytest.mark.parametrize("step", ["0.01", "0.05", "0.3", "1e-08", "2.5", "60", "1024"])
def test_multiples_are_exact_in_decimal(grammars, step):
    schema = holding({"type": "number", "multipleOf": float(step), "minimum": -1e4, "exclusiveMaximum": 1e6})
    for answer in walks(grammars, "response_format", schema, 10):
        number = json.loads(answer, parse_float=Fraction)["x"]
        assert number % Fraction(step) == 0 and -1e4 <= number < 1e6


def test_multiples_with_no_bound_take_little_room(grammars):
    properties = {f"p{index}": INTEGER | {"multipleOf": 5, "minimum": 5 * index} for index in range(20)}
    constraint = grammars.compile(schema={"properties": properties})
    assert grammars.accepts(constraint, '{"p2": 10}') and not grammars.accepts(constraint, '{"p2": 5}')


def test_tools_that_repeat_a_format_have_it_checked_once(grammars, monkeypatch):
    started, start = [], regexes._start
    monkeypatch.setattr(regexes, "_start", lambda text: started.append(text) or start(text))
    grammars.compile(tools={name: holding(STRING | {"format": "uri"}) for name in "fgh"})
    assert started and len(started) == len(set(started))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("date-time", pydantic.AwareDatetime),
        ("time", datetime.time),
        ("uuid4", pydantic.UUID4),
        ("ipvanyaddress", pydantic.IPvAnyAddress),
        ("base64", pydantic.Base64Bytes),
    ],
)
def test_formats_that_jsonschema_cannot_check_parse_with_pydantic(grammars, name, kind):
    answers = walks(grammars, "qwen3_coder", holding({"type": "string", "format": name}), 15)
    assert answers
    for answer in answers:
        pydantic.TypeAdapter(kind).validate_python(json.loads(answer)["x"])


@pytest.mark.parametrize("text", ["12e3", "0.5E-07", "1.5e+300", "0." + "0" * 40 + "1", "9" * 400])
def test_a_number_without_bounds_can_be_spelled_in_any_way(grammars, text):
    assert grammars.accepts(grammars.compile(schema={"type": "number"}), text)


@pytest.mark.parametrize("place", TWO_SYNTAXES)
def test_a_keyword_that_is_null_is_not_there(grammars, place):
    schema = {"type": "object", "properties": {"x": STRING | {"enum": None, "format": None}}, "required": None}
    assert comes_through(grammars, place, schema, grammars.at(place, schema), {"x": "1"})


def test_draft_4_bounds_and_tuples_are_enforced(grammars):
    schema = {"items": [{"type": "integer", "minimum": 0, "exclusiveMinimum": True}], "additionalItems": False}
    constraint = grammars.compile(schema=schema)
    for value in [1], [0], [1, 1]:
        assert grammars.accepts(constraint, json.dumps(value)) == jsonschema.Draft4Validator(schema).is_valid(value)


def test_an_escape_cannot_pass_for_a_listed_key(grammars):
    constraint = grammars.compile(schema={"properties": {"a": INTEGER}, "additionalProperties": STRING})
    assert grammars.accepts(constraint, '{"a": 1, "b": "x"}')
    assert not grammars.accepts(constraint, '{"a": 1, "\\u0061": "x"}')


def test_an_optional_property_that_can_never_end_is_not_begun(grammars):
    endless = {"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "required": ["a"]}
    schema = {"type": "object", "properties": endless["properties"], "$defs": {"a": endless}}
    assert set(walks(grammars, "response_format", schema, 5)) == {"{}"}


def test_a_long_string_goes_on_when_the_lexer_is_full(grammars, monkeypatch):
    monkeypatch.setattr(grammar, "_LEXER_STATES", 300)
    constraint = grammars.compile(schema={"type": "string", "maxLength": 700})
    for token in grammars.spell('"' + "a" * 700):
        assert token in allowed(constraint)
        constraint.advance(token)
    assert grammars.accepts(constraint, '"') and not grammars.accepts(constraint, 'a"')


def chain(length):
    links = {
        str(index): objects(0) | {"properties": {"a": {"$ref": f"#/$defs/{index + 1}"}}} for index in range(length)
    }
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): INTEGER}}


def test_a_long_chain_of_references_does_not_overflow_the_stack(grammars):
    assert grammars.accepts(grammars.compile(schema=chain(1500)), '{"a": {"a": {}}}')


@pytest.mark.parametrize("place", TWO_SYNTAXES)
@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": ["string", "array"], "contains": INTEGER}, "contains"),
        ({"type": "string", "if": {"minLength": 2}, "then": {"pattern": "a"}}, "if"),
        ({"type": "object", "unevaluatedProperties": False}, "unevaluatedProperties"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf"),
        ({"type": "string", "not": {"const": "a"}}, "not"),
        ({"type": "string", "format": "regex"}, "format regex"),
        ({"type": "string", "pattern": "(?<!a)b"}, "pattern.*look-around"),
        ({"type": "string", "pattern": "a)"}, "pattern"),
        ({"type": "string", "pattern": "a?" * 3000}, "pattern"),
        ({"type": "string", "maxLength": -1}, "maxLength"),
        ({"type": "integer", "multipleOf": 4_000_000_007}, "multipleOf"),
        ({"type": "number", "minimum": "1"}, "minimum"),
        ({"const": [math.inf]}, "no answer can satisfy it"),
        ({"const": "\ud800"}, "surrogate"),
        ({"type": "wrong"}, "wrong"),
        ({"$ref": "#/no"}, "/no"),
        ({"$ref": "\ud800"}, r"\\ud800"),
        ({"$ref": "#/properties/x"}, "leads back to itself"),
        ({"$ref": "#"}, "no answer can satisfy it"),
        ({"type": "integer", "minimum": 0.2, "maximum": 0.8}, "no answer can satisfy it"),
        ({"type": "string", "pattern": "^abc$", "maxLength": 2}, "no answer can satisfy it"),
        ({"allOf": [{"anyOf": [{"minimum": n}, {"maximum": -n}]} for n in range(40)]}, "allOf"),
        (chain(1800), "nest"),
    ],
)
def test_what_cannot_be_enforced_is_refused_at_the_start(grammars, place, schema, cause):
    with pytest.raises(InvalidRequest, match=f"cannot be enforced: .*{cause}") as refused:
        grammars.at(place, holding(schema))
    assert refused.value.param == ("response_format" if place == "response_format" else "tools")


class Colour(enum.Enum):
    RED = "red"
    ONE = "1"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    kittens: list["Cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    weight: float = pydantic.Field(gt=0, le=150.5)


class Record(pydantic.BaseModel):
    id: uuid.UUID
    at: datetime.datetime
    site: pydantic.HttpUrl
    address: ipaddress.IPv6Address
    price: decimal.Decimal
    note: str | None
    colour: Colour = pydantic.Field(description="beside a reference")
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    pair: tuple[int, str]
    counts: dict[Colour, int]
    names: str | list[str]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "schema", [Record.model_json_schema(), openai.pydantic_function_tool(Record)["function"]["parameters"]]
)
def test_what_pydantic_and_the_openai_sdk_write_is_served(grammars, place, schema):
    record = Record(
        id=uuid.UUID(int=7),
        at="2024-02-29T23:59:59.5+01:00",
        site="https://example.com/a%20b?c=d#e",
        address="2001:db8::1",
        price="12.50",
        note="48.85, 2.35",
        colour=Colour.ONE,
        pet=Cat(kind="cat", kittens=[Cat(kind="cat", kittens=[])]),
        pair=(2**70, 'a "b"'),
        counts={Colour.RED: 1},
        names=["a", "b"],
    )
    text = write(place, record.model_dump(mode="json"))
    assert grammars.accepts(grammars.at(place, schema), text)
    assert Record.model_validate_json(read(place, schema, text)) == record
