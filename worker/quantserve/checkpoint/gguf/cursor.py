"""Reads GGUF's numbers, strings and arrays from the start of a file, fetching more of it as they need."""

from __future__ import annotations

import struct
from typing import Any

from quantserve.checkpoint.files import DOWNLOAD_AGAIN, Files
from quantserve.errors import CheckpointError

# A vocabulary of 262,144 tokens, with scores, types and merges, has about 1.3 million values.
MAX_HEADER_BYTES = 100_000_000
MAX_VALUES = 4_000_000

_FIRST_READ = 256 << 10
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}  # by type id
_STRING = 8
_ARRAY = 9
_LENGTH = struct.Struct("<Q")


class Cursor:
    """Nothing gives the header's length, so each read doubles what is held. What makes no sense raises ValueError."""

    def __init__(self, files: Files, file: str, size: int) -> None:
        self.position = 0
        self._files = files
        self._file = file
        self._size = size
        self._held = bytearray(files.read(file, 0, min(size, _FIRST_READ)))
        self._values = 0

    def peek(self, length: int) -> bytes:
        return bytes(self._held[self.position : self.position + length])

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        """`code` is one of the struct module's."""
        start = self._advance(count * struct.calcsize(f"<{code}"))
        return struct.unpack_from(f"<{count}{code}", self._held, start)

    def uint32(self) -> int:
        return self.numbers("I", 1)[0]

    def uint64(self) -> int:
        return self.numbers("Q", 1)[0]

    def string(self, longest: int = MAX_HEADER_BYTES, errors: str = "strict") -> str:
        length = self.uint64()
        if length > longest:
            raise ValueError(f"it claims a string of {length:,} bytes at byte {self.position:,}")
        start = self._advance(length)
        return self._held[start : self.position].decode(errors=errors)

    def value(self, *, is_note: bool) -> Any:
        """A type, and then a number, a string or a list of either. A note's string need not be UTF-8."""
        kind = self.uint32()
        if kind == _STRING and is_note:
            return self.string(errors="replace")
        if kind != _ARRAY:
            return self._elements(kind, 1)[0]
        kind = self.uint32()
        if kind == _ARRAY:
            raise ValueError("it has an array of arrays")
        return self._elements(kind, self.uint64())

    def _elements(self, kind: int, count: int) -> list[Any]:
        if kind != _STRING and kind not in _NUMBERS:
            raise ValueError(f"it has a value of the unknown type {kind}")
        self._values += count
        if self._values > MAX_VALUES:
            raise ValueError(f"its keys claim {self._values:,} values, and the limit is {MAX_VALUES:,}")
        if kind == _STRING:
            return self._strings(count)
        return list(self.numbers(_NUMBERS[kind], count))

    def _strings(self, count: int) -> list[str]:
        """A vocabulary is most of a header, so strings that are already held skip the calls of `string`."""
        strings: list[str] = []
        held = self._held
        while len(strings) < count:
            strings.append(self.string())
            position = self.position
            last = len(held) - _LENGTH.size
            for _ in range(count - len(strings)):
                if position > last:
                    break
                start = position + _LENGTH.size
                end = start + _LENGTH.unpack_from(held, position)[0]
                if end > last:
                    break
                strings.append(held[start:end].decode())
                position = end
            self.position = position
        return strings

    def _advance(self, length: int) -> int:
        """Move past so many bytes, and return where they start."""
        start = self.position
        self.position += length
        held = len(self._held)
        if self.position > held:
            if self.position > MAX_HEADER_BYTES:
                raise ValueError(f"it claims a header of more than {MAX_HEADER_BYTES:,} bytes")
            if self.position > self._size:
                raise truncated(self._file, self._size, self.position)
            end = min(max(self.position, 2 * held), self._size, MAX_HEADER_BYTES)
            self._held += self._files.read(self._file, held, end - held)
        return start


def truncated(file: str, size: int, needed: int) -> CheckpointError:
    message = f"{file} is truncated: it has {size:,} bytes and its header needs at least {needed:,}. {DOWNLOAD_AGAIN}"
    return CheckpointError.of("truncated_file", message)
