"""What a `$ref` points to. Nothing is fetched: the target must be in the same schema."""

from __future__ import annotations

from typing import Any
from urllib.parse import unquote, urljoin

from quantserve.text.lark import GrammarError
from quantserve.text.schema.keywords import Schema

_ROOT = "file:///"  # any address that urljoin takes as a base
_DATA = {"const", "enum", "default", "examples"}
_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}


class References:
    def __init__(self, root: Schema) -> None:
        self._bases: dict[int, str] = {}  # the address that holds in each subschema, by its id()
        self._named: dict[str, Any] = {_ROOT: root}
        draft = str(root.get("$schema"))
        self._id_keyword = "id" if "draft-04" in draft else "$id"
        self._ref_hides_id = "draft-0" in draft  # up to draft 7
        self._index(root, _ROOT)

    def follow(self, schema: Schema) -> Any:
        reference = schema["$ref"]
        address, fragment = _resolve(self._bases.get(id(schema), _ROOT), reference)
        try:
            if fragment and not fragment.startswith("/"):
                return self._named[f"{address}#{fragment}"]
            target = self._named[address]
            for step in fragment.split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key)] if isinstance(target, list) else target[key]
        except (LookupError, TypeError, ValueError):
            raise GrammarError(f"$ref {reference} is not in the schema. Put its target under $defs.") from None
        return target

    def _index(self, schema: Any, base: str) -> None:
        if isinstance(schema, list):
            for each in schema:
                self._index(each, base)
        if not isinstance(schema, dict):
            return
        is_hidden = self._ref_hides_id and "$ref" in schema
        if isinstance(schema.get(self._id_keyword), str) and not is_hidden:
            base, fragment = _resolve(base, schema[self._id_keyword])
            self._named.setdefault(f"{base}#{fragment}" if fragment else base, schema)
        if isinstance(schema.get("$anchor"), str):
            self._named[f"{base}#{schema['$anchor']}"] = schema
        self._bases[id(schema)] = base
        for keyword, value in schema.items():
            if keyword in _BY_NAME and isinstance(value, dict):
                self._index(list(value.values()), base)
            elif keyword not in _DATA:
                self._index(value, base)


def _resolve(base: str, reference: str) -> tuple[str, str]:
    address, _, fragment = reference.partition("#")
    try:
        return urljoin(base, address), unquote(fragment)
    except ValueError:
        raise GrammarError(f"{reference} is not a valid address for $ref or $id.") from None
