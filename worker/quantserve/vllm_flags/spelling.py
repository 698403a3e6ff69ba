"""The ways to spell a flag. The operator's guard reads them as the commands do."""

from __future__ import annotations

import re
from typing import NamedTuple

from quantserve.vllm_flags.table import SPELLINGS

_FLAG = re.compile(r"(--[A-Za-z][\w-]*|-[A-Za-z]{1,3})(\.[^=\s]+)?(?:=(.*))?", re.DOTALL)
_JOINED = re.compile(r"(-O|-q)([^=.].*)")  # -O3


class Flag(NamedTuple):
    name: str  # with underscores
    keys: tuple[str, ...]  # of a dotted flag, such as --speculative-config.method
    value: str | None  # what followed an equals sign


def read_flag(word: str) -> Flag | None:
    """None if the word is no flag."""
    if joined := _JOINED.fullmatch(word):
        return Flag(SPELLINGS[joined[1]], (), joined[2])
    match = _FLAG.fullmatch(word)
    if match is None:
        return None
    spelling, path, value = match.groups()
    if spelling == "-O" and path:  # which was short for --compilation-config before it was a level
        spelling = "-cc"
    name = SPELLINGS.get(spelling.replace("_", "-"), spelling.removeprefix("--").replace("-", "_"))
    return Flag(name, tuple(path.split(".")[1:]) if path else (), value)
