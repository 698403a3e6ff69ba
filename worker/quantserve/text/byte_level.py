"""Byte-level vocabularies spell each byte as a printable character."""

from __future__ import annotations

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_MOVED = sorted(set(range(256)) - set(_PRINTABLE))
_TO_CHARACTER = {byte: 256 + index for index, byte in enumerate(_MOVED)}
_TO_BYTE = {character: byte for byte, character in _TO_CHARACTER.items()}


def spell(raw: bytes) -> str:
    return raw.decode("latin-1").translate(_TO_CHARACTER)


def unspell(token: str) -> bytes:
    try:
        return token.translate(_TO_BYTE).encode("latin-1")
    except UnicodeEncodeError:
        return token.encode()
