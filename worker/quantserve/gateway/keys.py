"""Client keys from a folder, such as a mounted Secret, read again as it changes."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

from quantserve.api.backend import Caller
from quantserve.api.keys import Keys, checked_key
from quantserve.errors import OptionError

log = logging.getLogger(__name__)

RELOAD_SECONDS = 2.0


class KeyFolder:
    """A KeyCheck. The file NAME holds a key for every model, and NAME.a.b one for the namespaces a and b.

    The scope is in the name so that no reader can ever see a key without it.
    """

    def __init__(self, folder: Path, more_keys: Iterable[str] = ()) -> None:
        self._folder = folder
        self._more_keys = dict.fromkeys(more_keys, Caller())
        self._faults: set[str] = set()
        try:
            self.reload()
        except OSError as error:
            raise OptionError(f"Cannot read the keys in --api-keys-dir {folder}: {error}") from error

    def __call__(self, key: str) -> Caller | None:
        return self._keys(key)

    def reload(self) -> None:
        callers = dict(self._more_keys)
        faults: set[str] = set()
        for file in self._folder.iterdir():
            if not file.name.startswith(".") and file.is_file():
                try:
                    key = checked_key(file.read_text("utf-8-sig", "replace"), f"The key file {file.name!r}")
                except OptionError as error:  # one team's slip must not lock out the others
                    faults.add(str(error))
                    continue
                caller = Caller(frozenset(file.name.split(".")[1:]) or None)
                callers[key] = _either(callers.get(key, caller), caller)
        self._keys = Keys(callers)
        for fault in sorted(faults - self._faults):
            log.error("%s Until then it admits nobody.", fault)
        self._faults = faults

    async def follow(self) -> NoReturn:
        while True:
            await asyncio.sleep(RELOAD_SECONDS)
            try:
                self.reload()
            except OSError as error:
                log.warning("Cannot read the keys again, so the old ones stay: %s", error)


def _either(one: Caller, other: Caller) -> Caller:
    if one.namespaces is None or other.namespaces is None:
        return Caller()
    return Caller(one.namespaces | other.namespaces)
