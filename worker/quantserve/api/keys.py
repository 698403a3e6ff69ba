"""Who may call."""

from __future__ import annotations

import dataclasses
import hashlib
import hmac
import os
from collections.abc import Callable, Mapping, Sequence

from quantserve.api.backend import Caller
from quantserve.errors import OptionError

# Given the key that a request carries ("" for none), its caller; None refuses it. It runs on the event loop.
KeyCheck = Callable[[str], Caller | None]

# The second is read so that a deployment that moves here with its environment does not come up open.
_VARIABLES = ("QUANTSERVE_API_KEY", "VLLM_API_KEY")


class Keys:
    """A KeyCheck over fixed keys, whose running time tells nothing about them.

    Each key gets its own cache salt and, if there are several, is a tenant of its own.
    """

    def __init__(self, callers: Mapping[str, Caller]) -> None:
        self._callers = []
        for key, caller in callers.items():
            digest = _digest(key)
            tenant = digest if len(callers) > 1 else b""
            self._callers.append(dataclasses.replace(caller, cache_salt=digest, tenant=tenant))

    def __call__(self, key: str) -> Caller | None:
        offered = _digest(key)
        matches = [caller for caller in self._callers if hmac.compare_digest(caller.cache_salt, offered)]
        return matches[0] if matches else None


def configured_keys(flags: Sequence[str]) -> list[str]:
    """The keys of --api-key, or else the one key in the environment."""
    if flags:
        return [checked_key(key, "--api-key") for key in flags]
    for variable in _VARIABLES:
        if variable in os.environ:
            return [checked_key(os.environ[variable], variable)]
    return []


def checked_key(text: str, source: str) -> str:
    """The key as a client sends it: headers lose the white space around a value, and gRPC's carry only ASCII."""
    key = text.strip()
    if not key:
        raise OptionError(f"{source} is empty. Give a key, or remove it.")
    if not (key.isascii() and key.isprintable()):
        raise OptionError(f"{source} must be one key, on one line of printable ASCII.")
    return key


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
