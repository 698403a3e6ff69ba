"""Whether a value fits a schema: for sifting constants, and for typing a bare argument."""

from __future__ import annotations

from typing import Any

from quantserve.text.schema.containers import Items, Properties
from quantserve.text.schema.keywords import has_size
from quantserve.text.schema.numbers import Numbers
from quantserve.text.schema.shapes import Document, Shape, identity, kind_of
from quantserve.text.schema.strings import Strings


class Validator:
    """Raises GrammarError where the verdict hangs on a keyword that is invalid or not supported."""

    def __init__(self, document: Document) -> None:
        self._document = document
        # Without these, nested unions would take exponential time. Each holds on to its value, whose id is the key.
        self._verdicts: dict[tuple[int, Shape], tuple[Any, bool]] = {}

    def admits(self, value: Any, *schemas: Any) -> bool:
        return any(self.fits(value, shape) for shape in self._document.shapes(*schemas))

    def fits(self, value: Any, shape: Shape) -> bool:
        if kind_of(value) != shape.kind:
            return False
        if shape.constants is not None and identity(value) not in shape.constants:
            return False
        key = (id(value), shape)
        if key not in self._verdicts:
            verdict = self._fits_parts(value, shape) and not any(self.admits(value, each) for each in shape.rivals)
            self._verdicts[key] = (value, verdict)
        return self._verdicts[key][1]

    def constants(self, shape: Shape) -> list[Any]:
        """Those of a shape's constants that its other keywords let through."""
        candidates = shape.constants or {}
        self._document.spend(len(candidates))
        return [value for value in candidates.values() if self.fits(value, shape)]

    def _fits_parts(self, value: Any, shape: Shape) -> bool:
        shape.check_supported()
        match shape.kind:
            case "number":
                return Numbers(shape.parts).admits(value)
            case "string":
                return Strings(shape.parts, self._document.regexes).admits(value)
            case "array":
                items = Items(shape.parts)
                return has_size(value, shape.parts, "Items") and all(
                    self.admits(item, *items.schemas(index)) for index, item in enumerate(value)
                )
            case "object":
                return self._fits_object(value, shape)
        return True

    def _fits_object(self, value: dict[str, Any], shape: Shape) -> bool:
        properties = Properties(shape.parts, self._document.regexes)
        return (
            has_size(value, shape.parts, "Properties")
            and all(key in value for key in properties.required)
            and all(self.admits(key, *properties.key_schemas) for key in value)
            and all(self.admits(each, *properties.schemas(key)) for key, each in value.items())
        )
