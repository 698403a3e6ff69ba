"""JSON schemas of many kinds. Most are bounded, so that a model with random weights can finish them."""

SHORT = {"type": "string", "maxLength": 6}
DIGIT = {"type": "integer", "minimum": -3, "maximum": 40}


def record(optional=(), **properties):
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


RECORDS = [
    record(name=SHORT, age=DIGIT, alive={"type": "boolean"}),
    record(optional=["note"], unit={"enum": ["°C", "F", 3, None]}, note=SHORT),
    record(rows={"type": "array", "items": record(x=DIGIT), "minItems": 1, "maxItems": 3}),
    record(value={"anyOf": [DIGIT, {"type": "null"}]}, label={"type": ["string", "null"], "maxLength": 3}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}/\\d{3}$"}, word=SHORT | {"minLength": 2}),
    record(first={"$ref": "#/$defs/point"}) | {"$defs": {"point": record(y=DIGIT, kind={"const": "p"})}},
    record(pair={"type": "array", "prefixItems": [SHORT, DIGIT], "items": False, "minItems": 2}),
    record(),
]
SCHEMAS = [
    *RECORDS,
    record(next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    record(day={"type": "string", "format": "date"}, share={"type": "number", "minimum": 0, "maximum": 1}),
    {"oneOf": [record(kind={"const": "a"}, a=DIGIT), record(kind={"const": "b"}, b=SHORT)]},
    {"type": "array", "items": {"type": "integer", "multipleOf": 5, "minimum": 0, "maximum": 99}, "maxItems": 4},
    {"enum": ["yes", "no", "<|im_end|>"]},
    {"type": "object"},
]
