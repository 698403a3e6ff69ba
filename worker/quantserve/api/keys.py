"""Who may call."""

from __future__ import annotations

import hashlib
import hmac
from collections.abc import Callable, Mapping

from quantserve.api.backend import Caller

# Given the key that a request carries ("" for none), its caller; None refuses it. It runs on the event loop.
KeyCheck = Callable[[str], Caller | None]


class Keys:
    """A KeyCheck over fixed keys, whose running time tells nothing about them."""

    def __init__(self, callers: Mapping[str, Caller]) -> None:
        self._callers = [(_digest(key), caller) for key, caller in callers.items() if key]

    def __call__(self, key: str) -> Caller | None:
        offered = _digest(key)
        matches = [caller for digest, caller in self._callers if hmac.compare_digest(digest, offered)]
        return matches[0] if matches else None


def admit_anyone(key: str) -> Caller:
    return Caller()


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
