"""Random JSON schemas, made of the keywords and values on which grammars go wrong."""

import random

WORDS = ["", "a", "1", "1.0", "null", "None", "True", "true", " a ", "a\n", "[1]", '"a"', "é/\\", "48.85, 2.35"]
NUMBERS = [0, 1, -1, 7, 100, 0.1, -2.5, 0.999, 1e-7, 1e23, 2**53 + 1, 2**63 - 1, -(2**63), 2**64 - 1, 10**30]
CONSTANTS = [*WORDS, *NUMBERS, None, True, False, [], [1, "</parameter>"], {"a": 1}, {"a": "1", "b": None}]
KEYS = ["a", "b", "ab", "c d", 'é"', "name"]
PATTERNS = ["^a", "b$", "^a|b$", r"^\d+$", r"^\D\W\S$", r"^[^\s\w]{1,2}$", "^(a|1)(/|$)", '^["\\\\\n]+$', "^(?!a).$"]
FORMATS = ["date", "ipv4", "ipv6", "uuid", "email", "json-pointer"]  # those that jsonschema checks by itself
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_parameters(seed):
    chance = random.Random(seed)
    schema = _object(chance, 2) | {"type": "object"}
    if chance.random() < 0.2:
        schema = {"type": "object", chance.choice(["anyOf", "oneOf", "allOf"]): [schema, _object(chance, 1)]}
    return schema | {"$defs": {"a/b": _schema(chance, 0)}}


def _schema(chance, depth):
    makers = [_number, _string, _constants]
    if depth:
        makers += [_array, _object, _combination, _combination]
    schema = chance.choice(makers)(chance, depth - 1)
    if chance.random() < 0.25:  # siblings
        schema = chance.choice(makers)(chance, depth - 1) | schema
    if chance.random() < 0.25:
        schema["type"] = chance.sample(TYPES, chance.randint(2, 4))
    elif chance.random() < 0.1:
        schema.pop("type", None)
    return schema


def _some(chance, share, **keywords):
    return {keyword: value for keyword, value in keywords.items() if chance.random() < share}


def _number(chance, _):
    low, high = sorted(chance.sample(NUMBERS, 2))
    bounds = _some(chance, 0.35, minimum=low, exclusiveMinimum=low, maximum=high, exclusiveMaximum=high)
    # jsonschema divides floats, so only steps that a float holds exactly can be judged.
    step = _some(chance, 0.25, multipleOf=chance.choice([2, 3, 5, 60, 1000, 0.5, 0.25, 1.5]))
    return {"type": chance.choice(["integer", "number"]), **bounds, **step}


def _string(chance, _):
    lengths = _some(chance, 0.35, minLength=chance.randint(0, 5), maxLength=chance.choice([0, 3, 12, 100_000]))
    return {
        "type": "string",
        **lengths,
        **_some(chance, 0.2, pattern=chance.choice(PATTERNS), format=chance.choice(FORMATS)),
    }


def _constants(chance, _):
    return chance.choice([{"const": chance.choice(CONSTANTS)}, {"enum": chance.sample(CONSTANTS, 6)}])


def _array(chance, depth):
    sizes = _some(chance, 0.5, minItems=chance.randint(0, 3), maxItems=chance.randint(0, 5))
    prefix = _some(chance, 0.3, prefixItems=[_schema(chance, depth) for _ in range(2)])
    return {"type": "array", "items": chance.choice([_schema(chance, depth)] * 4 + [False]), **sizes, **prefix}


def _object(chance, depth):
    keys = chance.sample(KEYS, chance.randint(1, 4))
    rare = _some(
        chance,
        0.15,
        minProperties=chance.randint(0, 3),
        maxProperties=chance.randint(1, 3),
        patternProperties={pattern: _schema(chance, 0) for pattern in chance.sample(PATTERNS[:4], 2)},
        dependentRequired={chance.choice(keys): [chance.choice(KEYS)]},
        dependentSchemas={chance.choice(keys): {"properties": {chance.choice(keys): _schema(chance, 0)}}},
        propertyNames=chance.choice([{"maxLength": 2}, {"enum": KEYS[:4]}, {"pattern": "^[a-c]"}]),
    )
    return {
        "type": "object",
        "properties": {key: _schema(chance, depth) for key in keys},
        "required": [key for key in keys if chance.random() < 0.4],
        **_some(chance, 0.5, additionalProperties=chance.choice([False, True, _schema(chance, 0)])),
        **rare,
    }


def _combination(chance, depth):
    keyword = chance.choice(["anyOf", "anyOf", "oneOf", "allOf", "not", "$ref"])
    if keyword == "$ref":
        return {"$ref": chance.choice(["#", "#/$defs/a~1b"])}
    if keyword == "not":
        return {"not": _schema(chance, 0)}
    return {keyword: [_schema(chance, depth) for _ in range(chance.randint(1, 3))]}
