"""The file that names the adapters that a running replica should serve."""

from __future__ import annotations

import json
import logging
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

_VARIABLE = "QUANTSERVE_ADAPTERS_FILE"
_EXAMPLE = '{"adapters": [{"name": "support", "source": "OWNER/NAME"}]}'


@dataclass(frozen=True, kw_only=True)
class Wanted:
    name: str
    source: str
    id: str | None = None  # a new one asks for a new load
    revision: str | None = None
    version: str | None = None  # as a replica reported it: load this one, or none


class WantedFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._last: bytes | str | None = None  # its contents, or why it could not be read

    @classmethod
    def from_environment(cls) -> WantedFile | None:
        path = os.environ.get(_VARIABLE)
        return cls(Path(path)) if path else None

    def read_if_changed(self) -> list[Wanted] | None:
        """A file that cannot be understood changes nothing, and is logged once."""
        contents = self._contents()
        if contents == self._last:
            return None
        self._last = contents
        try:
            if isinstance(contents, str):
                raise ValueError(contents)
            return _parse(contents)
        except (ValueError, RecursionError) as error:
            log.error("The adapters stay as they are, since %s is not like %s: %s", self._path, _EXAMPLE, error)
            return None

    def _contents(self) -> bytes | str:
        try:
            return self._path.read_bytes()
        except FileNotFoundError:
            return b""
        except OSError as error:
            return str(error)


def _parse(contents: bytes) -> list[Wanted]:
    text = contents.decode(json.detect_encoding(contents))
    if not text.strip():
        return []
    document = json.loads(text)
    entries = document.get("adapters") if isinstance(document, dict) else None
    if not isinstance(entries, list):
        raise ValueError('it has no list of "adapters"')
    wanted = list(map(_entry, entries))
    if len({each.name for each in wanted}) < len(wanted):
        raise ValueError("two adapters have one name")
    return wanted


def _entry(given: Any) -> Wanted:
    if not (isinstance(given, dict) and given.get("name") and given.get("source")):
        raise ValueError('each adapter needs a "name" and a "source"')
    values = {each.name: given[each.name] for each in fields(Wanted) if given.get(each.name) is not None}
    for key, value in values.items():
        if not (isinstance(value, str) and value.isprintable()):
            raise ValueError(f'"{key}" must be printable text')
    return Wanted(**values)
