"""Generates the CRD's schema and its reference page from the types in spec.py and status.py.

Run `python -m quantserve_operator.crd` in a checkout.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

import yaml

from quantserve.kube import Object
from quantserve_operator.record import ANYTHING, Record
from quantserve_operator.spec import Spec
from quantserve_operator.status import Status

_NOTICE = "Generated from operator/quantserve_operator/{spec,status}.py by `python -m quantserve_operator.crd`."
_INTRODUCTION = """\
# QuantModel

`quantserve.dev/v1alpha1`, namespaced, short name `qm`. [operations.md](operations.md) says what the operator does with
one, and [examples/](../examples) has manifests to start from.
"""


def generated_files() -> dict[str, str]:
    """By their paths in the checkout."""
    files = {"docs/quantmodel.md": f"<!-- {_NOTICE} -->\n{_INTRODUCTION}"}
    for name, record in (("spec", Spec), ("status", Status)):
        schema = typed_schema(record)
        text = yaml.safe_dump(_for_kubernetes(schema), sort_keys=False, width=120)
        files[f"charts/quantserve/schema/{name}.yaml"] = f"# {_NOTICE}\n{text}"
        files["docs/quantmodel.md"] += _section(name, schema)
    return files


def typed_schema(record: type[Record]) -> Object:
    """Pydantic's schema, without the references and nullable unions that a CRD may not have."""
    root = record.model_json_schema()
    definitions = root.pop("$defs")

    def flatten(schema: Object) -> Object:
        own = {name: value for name, value in schema.items() if name not in ("$ref", "anyOf", "title")}
        if "anyOf" in schema:
            (present,) = (option for option in schema["anyOf"] if option.get("type") != "null")
            return flatten(present) | own
        if "$ref" in schema:
            return flatten(definitions[schema["$ref"].rpartition("/")[2]]) | own
        if "properties" in own:
            own["properties"] = {name: flatten(field) for name, field in own["properties"].items()}
        if "items" in own:
            own["items"] = flatten(own["items"])
        return own

    return flatten(root)


def fields(schema: Object, path: str = "") -> Iterator[tuple[str, Object, bool]]:
    """Each field's path, its schema, and whether it is required."""
    if "items" in schema:
        schema, path = schema["items"], f"{path}[]"
    for name, field in schema.get("properties", {}).items():
        own_path = f"{path}.{name}".removeprefix(".")
        yield own_path, field, name in schema.get("required", [])
        yield from fields(field, own_path)


def _for_kubernetes(schema: Object) -> Object:
    """Other defaults than the `stored` ones stay the operator's, so that objects hold what their authors wrote."""
    first = {name: schema[name] for name in ("description", "type") if name in schema}
    result = first | {name: value for name, value in schema.items() if name not in ("default", "stored", "properties")}
    if "stored" in schema:
        result["default"] = schema["stored"]
    if "items" in schema:
        result["items"] = _for_kubernetes(schema["items"])
    if "properties" in schema:
        result["properties"] = {name: _for_kubernetes(field) for name, field in schema["properties"].items()}
    return result


def _section(name: str, schema: Object) -> str:
    is_input = name == "spec"
    lines = ["", f"## {name}", "", schema["description"], "", "| Field | Type | Meaning |", "|---|---|---|"]
    for path, field, required in fields(schema):
        notes = _notes(field, required) if is_input else []
        lines.append(f"| `{path}` | {', '.join([_type(field), *notes])} | {field['description']} |")
    return "\n".join(lines) + "\n"


def _type(field: Object) -> str:
    if "enum" in field:
        return " or ".join(f"`{value}`" for value in field["enum"])
    if "type" not in field and field.get(ANYTHING):
        return "number"
    if field["type"] == "array":
        return f"list of {field['items']['type']}s"
    return "time" if field.get("format") == "date-time" else field["type"]


def _notes(field: Object, required: bool) -> list[str]:
    notes = ["required"] if required else []
    if "minimum" in field:
        notes.append(f"{'above' if field.get('exclusiveMinimum') else 'at least'} {field['minimum']}")
    if most := field.get("maximum", field.get("maxItems")):
        notes.append(f"at most {most}")
    if isinstance(default := field.get("default"), str | int):
        notes.append("default `" + json.dumps(default).strip('"') + "`")
    return notes


if __name__ == "__main__":
    for path, text in generated_files().items():
        (Path(__file__).parents[2] / path).write_text(text)
