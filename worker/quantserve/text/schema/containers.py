"""Which subschemas hold for each item of an array, and for each property of an object."""

from __future__ import annotations

from typing import Any

from quantserve.text.lark import ANY_TEXT, GrammarError, all_of
from quantserve.text.schema.keywords import Parts, Schema, names, size_range, values
from quantserve.text.schema.regexes import Regexes

MAX_KEY_CLASSES = 64

_COMBINING = {"allOf", "oneOf", "not", "minProperties", "dependentRequired", "dependentSchemas", "dependencies"}


class Items:
    def __init__(self, parts: Parts) -> None:
        self.fewest, self.most = size_range(parts, "Items")
        self._layouts = [_layout(part) for part in parts]
        self.listed = max((len(prefix) for prefix, _ in self._layouts), default=0)  # those after are all alike

    def schemas(self, index: int) -> list[Any]:
        return [prefix[index] if index < len(prefix) else rest for prefix, rest in self._layouts]


class Properties:
    def __init__(self, parts: Parts, regexes: Regexes) -> None:
        self._parts = parts
        self._regexes = regexes
        self.fewest, self.most = size_range(parts, "Properties")
        self.required = dict.fromkeys(key for part in parts for key in names("required", part.get("required", [])))
        self._described = dict.fromkeys(key for each in values(parts, "properties", dict) for key in each)
        sources = (source for each in values(parts, "patternProperties", dict) for source in each)
        self._patterns = {source: regexes.pattern(source).lexeme for source in sources}
        self.key_schemas = [part["propertyNames"] for part in parts if "propertyNames" in part]

    @property
    def listed(self) -> list[str]:
        return list(self._described | self.required)

    def schemas(self, key: str) -> list[Any]:
        matched = {source for source, lexeme in self._patterns.items() if self._regexes.matches(lexeme, key)}
        return self._schemas(key, matched)

    def unlisted(self) -> list[tuple[list[str], list[Any]]]:
        """Classes of other keys that an answer may have: the lexemes that they match, and their values' subschemas."""
        classes: list[tuple[list[str], set[str]]] = [([], set())]
        for source, lexeme in self._patterns.items():
            inside = [([*conditions, lexeme], {*matched, source}) for conditions, matched in classes]
            outside = [([*conditions, f"~{lexeme}"], matched) for conditions, matched in classes]
            classes = [each for each in inside + outside if not self._regexes.is_empty(all_of([ANY_TEXT, *each[0]]))]
            if len(classes) > MAX_KEY_CLASSES:
                raise GrammarError(f"patternProperties sort keys into over {MAX_KEY_CLASSES} classes. Use fewer.")
        wanted = [(conditions, matched) for conditions, matched in classes if matched or not self._is_closed()]
        return [(conditions, self._schemas(None, matched)) for conditions, matched in wanted]

    def _is_closed(self) -> bool:
        """Whether the schema is silent on unlisted properties. Models invent some, and nobody means to get any."""
        if not self._described or not self.required.keys() <= self._described.keys():
            return False
        if any(part.keys() >= {"anyOf", "properties"} for part in self._parts):
            return False  # a value may have the properties of several options
        return not any("additionalProperties" in part or part.keys() & _COMBINING for part in self._parts)

    def _schemas(self, key: str | None, matched: set[str]) -> list[Any]:
        found = []
        for part in self._parts:
            own = [schema for source, schema in part.get("patternProperties", {}).items() if source in matched]
            if key in part.get("properties", {}):
                own.insert(0, part["properties"][key])
            found += own or [part.get("additionalProperties", True)]
        return found


def _layout(part: Schema) -> tuple[list[Any], Any]:
    """The subschemas of the first items, and of the rest."""
    if isinstance(part.get("items"), list):  # as drafts before 2020 wrote it
        return part["items"], part.get("additionalItems", True)
    prefix = values([part], "prefixItems", list)
    return prefix[0] if prefix else [], part.get("items", True)
