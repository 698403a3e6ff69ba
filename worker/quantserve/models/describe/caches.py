"""What blocks keep from one step to the next. Layers that keep the same kind of thing share a page table."""

from __future__ import annotations

from typing import NamedTuple

BLOCK_SIZE = 16  # tokens in a page of keys and values


class CacheKind(NamedTuple):
    window: int | None = None  # how many tokens a layer looks back, its own included; None for all
    recurrent: bool = False  # a state of fixed size for each request, in place of pages


FULL = CacheKind()
RECURRENT = CacheKind(recurrent=True)


def blocks_for(tokens: int) -> int:
    return (tokens + BLOCK_SIZE - 1) // BLOCK_SIZE
