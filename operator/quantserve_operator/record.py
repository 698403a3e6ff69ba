"""The base of everything that is read from, or written to, Kubernetes' camelCase JSON.

The CRD is generated from these types (see crd.py). Its limits and rules are for the API server alone: here they are
not enforced, so that an object stored under an older CRD still opens.
"""

from __future__ import annotations

import copy
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from quantserve.kube import Object

ANYTHING = "x-kubernetes-preserve-unknown-fields"


class Record(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)

    def to_json(self) -> Object:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


def about(description: str, default: Any = ..., *, alias: str | None = None, **schema: Any) -> Any:
    """A field of the CRD. `schema` takes OpenAPI's keywords, and these:

    rules   CEL rules, each with its message
    stored  what the API server writes in when the field is left out; True for `default`
    unique  the list is a set
    key     the list is a map, by this field of its items
    """
    schema = with_rules(schema)
    if schema.pop("unique", False):
        schema["x-kubernetes-list-type"] = "set"
    if key := schema.pop("key", None):
        schema |= {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [key]}
    if schema.get("stored") is True:
        schema["stored"] = default
    options: dict[str, Any] = {"description": description, "json_schema_extra": schema}
    if alias:
        options["alias"] = alias
    if isinstance(default, list | dict):
        return Field(default_factory=lambda: copy.copy(default), **options)
    return Field(default, **options)


def with_rules(schema: Object) -> Object:
    """Spells out `rules`, a mapping from a CEL rule to its message."""
    rules = [{"rule": rule, "message": message} for rule, message in schema.get("rules", {}).items()]
    rest = {name: value for name, value in schema.items() if name != "rules"}
    return rest | {"x-kubernetes-validations": rules} if rules else rest


def ruled(rules: dict[str, str]) -> ConfigDict:
    """The `model_config` of a record with rules that span its fields."""
    return ConfigDict(json_schema_extra=with_rules({"rules": rules}))
