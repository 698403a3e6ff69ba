"""Client keys from a folder, such as a mounted Secret, and their limits from a file. Both are read as they change."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NoReturn

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.alias_generators import to_camel

from quantserve.api.backend import Caller
from quantserve.api.keys import Keys, checked_key
from quantserve.errors import OptionError

log = logging.getLogger(__name__)

RELOAD_SECONDS = 2.0


class Limits(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="forbid", frozen=True)

    max_concurrent: Annotated[int, Field(ge=1)] | None = None
    tokens_per_minute: Annotated[int, Field(ge=1)] | None = None
    priority: Annotated[int, Field(ge=-(2**31), lt=2**31)] = 0

    @property
    def can_refuse(self) -> bool:
        return bool(self.max_concurrent or self.tokens_per_minute)


NO_LIMITS = Limits()
_LIMITS_BY_NAME = TypeAdapter(dict[str, Limits])


class KeyFolder:
    """A KeyCheck. The file NAME holds a key for every model, and NAME.a.b one for the namespaces a and b.

    The scope is in the name so that no reader can ever see a key without it.
    """

    def __init__(self, folder: Path, more_keys: Iterable[str] = (), limits_file: Path | None = None) -> None:
        self.names: set[str] = set()
        self._folder = folder
        self._limits_file = limits_file
        self._more_keys = dict.fromkeys(more_keys, Caller())
        self._faults: set[str] = set()
        self.limits = self._read_limits()  # by name. At the start, a bad file is an error
        try:
            self.reload()
        except OSError as error:
            raise OptionError(f"Cannot read the keys in --api-keys-dir {folder}: {error}") from error

    def __call__(self, key: str) -> Caller | None:
        return self._keys(key)

    def reload(self) -> None:
        faults: set[str] = set()
        try:
            self.limits = self._read_limits()
        except OptionError as error:  # which must not keep a revoked key valid
            faults.add(f"{error} Until then the old limits stay.")
        callers = self._read_callers(faults)
        self._keys = Keys(callers)
        self.names = {caller.key_name for caller in callers.values()}
        faults.update(
            f"There are limits for {name!r}, but no key has that name." for name in self.limits.keys() - self.names
        )
        for fault in sorted(faults - self._faults):
            log.error("%s", fault)
        self._faults = faults

    async def follow(self, on_reload: Callable[[], None]) -> NoReturn:
        while True:
            on_reload()
            await asyncio.sleep(RELOAD_SECONDS)
            try:
                self.reload()
            except OSError as error:
                log.warning("Cannot read the keys again, so the old ones stay: %s", error)

    def _read_callers(self, faults: set[str]) -> dict[str, Caller]:
        callers = dict(self._more_keys)
        for file in sorted(self._folder.iterdir()):
            if file.name.startswith(".") or not file.is_file():
                continue
            try:
                key = checked_key(file.read_text("utf-8-sig", "replace"), f"The key file {file.name!r}")
            except OptionError as error:  # one team's slip must not lock out the others
                faults.add(f"{error} Until then it admits nobody.")
                continue
            name, *namespaces = file.name.split(".")
            priority = self.limits.get(name, NO_LIMITS).priority
            caller = Caller(frozenset(namespaces) or None, key_name=name, priority=priority)
            callers[key] = _either(callers.get(key, caller), caller)
        return callers

    def _read_limits(self) -> dict[str, Limits]:
        if self._limits_file is None:
            return {}
        try:
            return _LIMITS_BY_NAME.validate_json(self._limits_file.read_text("utf-8-sig", "replace"))
        except OSError as error:
            cause = str(error.strerror)
        except ValidationError as error:
            first = error.errors()[0]
            cause = f"{'.'.join(map(str, first['loc']))} {first['msg']}".strip()
        example = '{"search": {"maxConcurrent": 8, "tokensPerMinute": 60000, "priority": 0}}'
        raise OptionError(f"Cannot use --key-limits-file {self._limits_file}: {cause}. Give JSON such as {example}.")


def _either(first: Caller, other: Caller) -> Caller:
    """One key in two files has both scopes, and the first one's name."""
    if first.namespaces is None or other.namespaces is None:
        return replace(first, namespaces=None)
    return replace(first, namespaces=first.namespaces | other.namespaces)
