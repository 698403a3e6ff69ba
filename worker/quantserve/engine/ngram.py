"""Drafts from a request's own tokens: prompt lookup."""

from __future__ import annotations

from array import array


def look_up(tokens: list[int], *, shortest: int, longest: int, count: int) -> list[int]:
    """What followed the latest earlier occurrence of the longest ending that has one."""
    packed = array("i", tokens)
    text = packed.tobytes()  # which can be searched at C's speed
    width = packed.itemsize
    for size in range(min(longest, len(tokens) - 1), shortest - 1, -1):
        ending = text[-size * width :]
        search_end = len(text) - width
        while (found := text.rfind(ending, 0, search_end)) >= 0:
            if found % width == 0:
                following = found // width + size
                return tokens[following : following + count]
            search_end = found + len(ending) - 1
    return []
