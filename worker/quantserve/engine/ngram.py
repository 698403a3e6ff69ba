"""Drafts from a request's own tokens: prompt lookup."""

from __future__ import annotations

from array import array

_WIDTH = array("i").itemsize


class NgramLookup:
    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens  # the sequence's own list, which grows
        self._text = bytearray()  # the same as bytes, which can be searched at C's speed

    def find(self, *, shortest: int, longest: int) -> int | None:
        """The position after the latest earlier occurrence of the longest ending that has one."""
        self._text += array("i", self._tokens[len(self._text) // _WIDTH :])
        end = self._find_ending(shortest, len(self._tokens) - 1)
        if end is None:
            return None
        # A longer ending can end only where a shorter one does, so no search goes over the same text again.
        for size in range(shortest + 1, longest + 1):
            longer = self._find_ending(size, end)
            if longer is None:
                break
            end = longer
        return end

    def matched(self, end: int, *, most: int) -> int:
        """How many of the last tokens are also those before `end`."""
        length = 0
        while length < min(most, end) and self._tokens[end - 1 - length] == self._tokens[-1 - length]:
            length += 1
        return length

    def _find_ending(self, size: int, latest_end: int) -> int | None:
        """The position after the last occurrence, up to `latest_end`, of the last `size` tokens."""
        ending = self._text[-size * _WIDTH :]
        search_end = latest_end * _WIDTH
        while (found := self._text.rfind(ending, 0, search_end)) >= 0:
            if found % _WIDTH == 0:
                return found // _WIDTH + size
            search_end = found + len(ending) - 1
        return None
